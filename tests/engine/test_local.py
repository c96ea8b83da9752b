"""A build that is told to stop."""

import signal
import subprocess
import sys

import psutil
import pytest

from tests import servers

WORKERS = """
import os, time
from mlindex.engine.local import local_engine

def task():
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(200)

with local_engine(2, processes=True) as run:
    list(run([task, task], holds_gil=True))
"""


@pytest.mark.parametrize(
    "ending", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_no_process_outlives_a_killed_build(ending):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", WORKERS], **pipes) as build:
        workers = {int(build.stdout.readline()) for _ in range(2)}
        children = psutil.Process(build.pid).children(recursive=True)
        try:
            assert workers <= {child.pid for child in children} - {build.pid}
            build.send_signal(ending)
            build.communicate(timeout=60)  # The pipe stays open until they have all ended.
        finally:
            build.kill()
            for child in psutil.wait_procs(children, 0)[1]:
                child.kill()


@pytest.mark.slow
def test_ctrl_c_ends_a_build_on_a_stalled_store_promptly(moto):
    with servers.faulty_proxy(moto.endpoint, 0, ["stall"]) as proxy:
        script = f"""
import signal, mlindex
signal.signal(signal.SIGINT, signal.default_int_handler)

def rows():
    yield from ({{"n": n}} for n in range(1000))
    print(flush=True)
    input()

options = {moto.options | {"endpoint_url": proxy.url}}
mlindex.build_index(rows(), "{moto.url}/interrupted", storage_options=options)
"""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen([sys.executable, "-c", script], **pipes) as build:
            try:
                assert build.stdout.readline(), build.stderr.read()
                proxy.rate = 1
                build.stdin.write(b"\n")
                build.stdin.flush()
                assert proxy.stalling.wait(60)
                build.send_signal(signal.SIGINT)
                build.communicate(timeout=25)  # Less than one request's time-out.
            finally:
                build.kill()
    assert build.returncode == -signal.SIGINT
