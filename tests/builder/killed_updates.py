"""Run one update again and again, and kill each run one step later than the last.

Usage: killed_updates.py FOLDER OPTIONS_JSON. Run N works on FOLDER/N, a copy of FOLDER/old. The
last run is not killed.
"""

import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pyarrow as pa

from mlindex import update_index
from mlindex.engine import tasks
from tests.builder.killed_builds import die_at


def main(folder, options):
    tasks.TASK_BYTES = 8_000
    pa.array([0])  # Imports pandas once, where each run would.
    for number in itertools.count():
        url = shutil.copytree(Path(folder, "old"), Path(folder, str(number)))
        if not (child := os.fork()):
            die_at(number)
            update_index(url, **json.loads(options))
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
