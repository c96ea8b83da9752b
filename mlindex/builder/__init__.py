"""Making and changing indexes. A build is a plan, then tasks, then a commit.

Tasks are independent and repeatable, and write only files that are named by their content, so
threads, processes and Ray run the same ones. Records never pass through the driver.
"""
