"""Waiting for threads that the test did not start itself."""

import threading
import time


def ends(thread, seconds):
    """Whether it ends in time. A thread is listed a moment before it can be joined."""
    deadline = time.monotonic() + seconds
    while thread in threading.enumerate() and time.monotonic() < deadline:
        time.sleep(0.005)
    return thread not in threading.enumerate()
