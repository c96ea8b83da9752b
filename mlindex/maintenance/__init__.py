"""Looking after an index that exists."""
