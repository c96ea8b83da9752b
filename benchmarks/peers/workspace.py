"""The work folder: the peers' environments, the prepared data, and processes that use them."""

import contextlib
import hashlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from contender import OWN, Stored

import mlindex

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]

# SCEPTER declares a whole training stack, of which its samplers need little.
INSTALLS = {
    "peers": [("peers.txt",), ("peers-scepter.txt", "--no-deps")],
    "peers-streaming": [("peers-streaming.txt",)],
}
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY": "false",
    "DO_NOT_TRACK": "1",
}
BUILDING = ("builder", "engine", "stages", "inputs", "index")  # What decides an index's content.


class MeasurementError(Exception):
    """A contender's process failed."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def files_in(folder: Path) -> list[Path]:
    return [file for file in folder.rglob("*") if file.is_file()]


def stored_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in files_in(folder))


def warm(files: list[Path]) -> None:
    """Bring files into the page cache, so that nobody pays for who ran before."""
    buffer = bytearray(1 << 20)
    for file in files:
        with file.open("rb", buffering=0) as reader:
            while reader.readinto(buffer):
                pass


def finish(process: psutil.Popen, result: Path, limit: float) -> None:
    """Wait for a process. One that is stopped in mid-epoch may hang after it gave its result."""
    deadline = time.monotonic() + limit
    try:
        while process.poll() is None and not result.exists():
            if time.monotonic() > deadline:
                raise MeasurementError(f"It had no result after {limit:.0f} s.")
            time.sleep(0.1)
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(4)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()
        process.wait()


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        package, code = Path(mlindex.__file__).parent, hashlib.sha256()
        for file in sorted(file for name in BUILDING for file in (package / name).rglob("*.py")):
            code.update(file.read_bytes())
        self._builder = code.hexdigest()

    def python(self, environment: str) -> Path:
        """The environment's interpreter. It is installed again when its pins change."""
        if environment == OWN:
            return Path(sys.executable)
        venv = self.folder / "envs" / environment
        python, stamp = venv / "bin" / "python", venv / "installed"
        installs = [(CHECKOUT / "requirements" / n, flags) for n, *flags in INSTALLS[environment]]
        wanted = "".join(file.read_text() for file, _ in installs)
        if not stamp.exists() or stamp.read_text() != wanted:
            say(f"Installing {venv} (once)")
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
            for file, flags in installs:
                command = [python, "-m", "pip", "install", "--quiet", *flags]
                subprocess.run([*command, "-r", file], check=True, stdout=sys.stderr)
            stamp.write_text(wanted)
        return python

    def version(self, stored: Stored) -> str:
        return self._builder if stored.is_index else ""

    def home(self, workload: str, size: int) -> Path:
        return self.folder / "data" / f"{workload}-{size}"

    def data(self, stored: Stored, size: int) -> Path:
        """The folder of a stored form. It is written the first time that it is needed."""
        folder = self.home(stored.workload, size) / stored.name
        stamp = folder.with_suffix(".done")
        if not stamp.exists() or stamp.read_text() != self.version(stored):
            source = self.data(stored.source, size) if stored.source else size
            say(f"Preparing {folder}")
            stamp.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            self.call(stored, stored.write, source, folder)
            stamp.write_text(self.version(stored))
        return folder

    def call(
        self,
        stored: Stored,
        function: Callable[..., Any],
        *arguments: Any,
        env: Mapping[str, str] | None = None,
        limit: float = 3600,
    ) -> Any:
        """Call `function` in a fresh process of the environment that can read `stored`.

        It starts in an empty home, so it finds no cache and none of the user's settings.
        """
        python = self.python(stored.environment)
        # Not in the work folder: loaders put sockets here, and a socket's path must be short.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
            call, result, log = (Path(home, name) for name in ("call", "result.json", "log"))
            call.write_bytes(pickle.dumps(partial(function, *arguments)))
            paths = {name: os.environ.get(name, "") for name in ("PATH", "LD_LIBRARY_PATH")}
            with log.open("w") as output:
                process = psutil.Popen(
                    [python, HERE / "call.py", call, result],
                    env={**paths, **OFFLINE, **(env or {}), "HOME": home, "TMPDIR": home},
                    cwd=home,
                    stdout=output,
                    stderr=output,
                )
            finish(process, result, limit)
            if not result.exists():
                raise MeasurementError(log.read_text()[-3000:] or f"status {process.returncode}")
            return json.loads(result.read_text())
