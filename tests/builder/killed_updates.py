"""Run one update again and again, and kill each run one step later than the last.

Usage: killed_updates.py FOLDER OPTIONS_JSON. Run N works on FOLDER/N, a copy of FOLDER/old. The
last run is not killed.
"""

import json
import sys
from functools import partial

import pyarrow as pa

from mlindex import update_index
from tests.builder.killed_builds import run_until_not_killed


def main(folder, options):
    pa.array([0])  # Imports pandas once, where each run would.
    run_until_not_killed(folder, partial(update_index, **json.loads(options)))


if __name__ == "__main__":
    main(*sys.argv[1:])
