"""Running the command line in this process."""

import contextlib
import io
import json
from dataclasses import dataclass

from mlindex.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def lines(self):
        """The JSON Lines of a command that succeeded."""
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def mlindex(*words):
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
    return Outcome(status, out.buffer.getvalue().decode(), err.getvalue())
