#!/usr/bin/env python3
"""`mlindex build` as a script. It takes the same flags: see `--help`."""

import sys

from mlindex.cli import main

if __name__ == "__main__":
    sys.exit(main(["build", *sys.argv[1:]]))
