"""The work folder: the peers' environments, the prepared data, and processes that use them."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import workload
from writers import WRITERS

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


def finish(process: subprocess.Popen[bytes], result: Path) -> None:
    """Wait for a process. One that is stopped in mid-epoch may hang after it gave its result."""
    try:
        while process.poll() is None and not result.exists():
            time.sleep(0.2)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(15)
    finally:
        process.kill()
        process.wait()


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._indexed: set[int] = set()

    def python(self, environment: str) -> Path:
        """The environment's interpreter. It is installed again when its pins change."""
        if environment == "mlindex":
            return Path(sys.executable)
        venv = self.folder / "envs" / environment
        python, stamp = venv / "bin" / "python", venv / "installed"
        installs = [(CHECKOUT / "requirements" / n, flags) for n, *flags in INSTALLS[environment]]
        wanted = "".join(file.read_text() for file, _ in installs)
        if not stamp.exists() or stamp.read_text() != wanted:
            say(f"Installing {venv} (once)")
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
            for file, flags in installs:
                command = [python, "-m", "pip", "install", "--quiet", "--no-compile", *flags]
                subprocess.run([*command, "-r", file], check=True, stdout=sys.stderr)
            stamp.write_text(wanted)
        return python

    def csv(self, records: int) -> Path:
        file = self.folder / "data" / str(records) / "records.csv"
        if not file.exists():
            say(f"Generating {file} (once)")
            file.parent.mkdir(parents=True, exist_ok=True)
            workload.generate(file.with_suffix(".tmp"), records)
            file.with_suffix(".tmp").replace(file)
        return file

    def data(self, writer: str, records: int) -> Path:
        """A contender's stored records. Our own are built in each run, by the code as it is now."""
        folder = self.csv(records).with_name(writer)
        stamp = folder.with_suffix(".done")
        if not stamp.exists() or (writer == "mlindex" and records not in self._indexed):
            say(f"Preparing {folder}")
            stamp.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            self.write(writer, records, folder)
            stamp.touch()
            if writer == "mlindex":
                self._indexed.add(records)
        return folder

    def write(self, writer: str, records: int, folder: Path, **options: Any) -> dict[str, float]:
        paths = {"csv": str(self.csv(records)), "folder": str(folder)}
        return self.measure(writer, "write", writer=writer, records=records, **paths, **options)

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="scratch-", dir=self.folder)

    def measure(self, data: str, name: str, /, **arguments: Any) -> dict[str, float]:
        """Run a function of measure.py. It gets an empty home, and none of the user's settings."""
        python = self.python(WRITERS[data].environment)
        # Not in the work folder: loaders put sockets here, and a socket's path must be short.
        with tempfile.TemporaryDirectory() as home:
            result, log = Path(home, "result.json"), Path(home, "log")
            env = {name: os.environ.get(name, "") for name in ("PATH", "LD_LIBRARY_PATH")}
            with log.open("w") as output:
                process = subprocess.Popen(
                    [python, HERE / "measure.py", name, json.dumps(arguments), result],
                    env={**env, **OFFLINE, "HOME": home, "TMPDIR": home},
                    cwd=home,
                    stdout=output,
                    stderr=output,
                )
            finish(process, result)
            if not result.exists():
                raise MeasurementError(log.read_text()[-3000:] or f"status {process.returncode}")
            return json.loads(result.read_text())
