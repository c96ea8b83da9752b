"""What becomes of records between reading and storing. `pipeline.py` lists the stages in order."""
