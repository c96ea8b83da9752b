import itertools
import threading

import pytest

from mlindex.storage import Pool


def test_in_order_keeps_the_order_and_stays_a_little_ahead():
    numbers = itertools.count()
    with Pool(4) as pool:
        results = pool.in_order(lambda number: 1 / (10 - number), numbers)
        assert list(itertools.islice(results, 10)) == [1 / n for n in range(10, 0, -1)]
        with pytest.raises(ZeroDivisionError):
            next(results)
    assert next(numbers) <= 15


def test_leaving_drops_waiting_work_and_does_not_wait_for_the_rest():
    began, release = threading.Event(), threading.Event()
    with Pool(1) as pool:
        running = pool.submit(lambda: began.set() or release.wait())
        waiting = pool.submit(int)
        began.wait()
    assert pool.submit(int).cancelled()
    release.set()
    pool.shutdown(wait=True)
    assert (running.result(), waiting.cancelled()) == (True, True)
