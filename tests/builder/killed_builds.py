"""Run one build again and again, and kill each run one step later than the last.

Usage: killed_builds.py INPUT FOLDER OPTIONS_JSON. Run N works on FOLDER/N, a copy of FOLDER/old. A
step is a call that makes a file durable or visible, or removes one. The last run is not killed.
"""

import itertools
import json
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

from mlindex import build_index
from mlindex.engine import tasks


def die_at(fatal):
    steps = itertools.count()

    def counted(function):
        def step(*args, **kwargs):
            if next(steps) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return step

    for name in ("fsync", "link", "replace", "unlink"):
        setattr(os, name, counted(getattr(os, name)))


def run_until_not_killed(folder, change):
    """`change` is called with each run's copy of the index."""
    tasks.TASK_BYTES = 8_000
    for number in itertools.count():
        output = shutil.copytree(Path(folder, "old"), Path(folder, str(number)))
        if not (child := os.fork()):
            die_at(number)
            change(output)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            sys.exit(status)


def main(source, folder, options):
    run_until_not_killed(folder, partial(build_index, source, **json.loads(options)))


if __name__ == "__main__":
    main(*sys.argv[1:])
