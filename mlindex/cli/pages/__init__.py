"""The pages that `--html` writes. Each is one file, with no script and no link."""
