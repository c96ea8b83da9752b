"""What becomes of records between reading and storing."""
