"""CSV, TSV and other delimited text, once its dialect and names are known."""
