"""Training runs on CPU processes that talk over loopback and reach nothing else."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from tests.servers import free_port

REPOSITORY = Path(__file__).parents[2]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


@contextlib.contextmanager
def launched(script, *arguments, processes=None):
    """Run `script`, under torchrun if `processes` is given. All of it gets SIGKILL at the end."""
    port = str(free_port())
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", processes]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", port]
    environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": next(n for _, n in socket.if_nameindex() if n.startswith("lo")),
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    with subprocess.Popen(
        [sys.executable, *map(str, [*(torchrun if processes else []), script, *arguments])],
        env={**os.environ, **OFFLINE, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                launcher = psutil.Process(process.pid)
                family = [launcher, *launcher.children(recursive=True)]
                # All stop first, so that none can react to another's death.
                for action in (psutil.Process.suspend, psutil.Process.kill):
                    for member in family:
                        with contextlib.suppress(psutil.NoSuchProcess):
                            action(member)


def output_of(script, *arguments, processes=None):
    with launched(script, *arguments, processes=processes) as process:
        output, _ = process.communicate()
    assert process.returncode == 0, output
    return output
