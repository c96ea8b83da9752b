"""Time an append of 10 records to a source that has had 100 removals, and then 1,000.

    python benchmarks/appending.py

Every other removal is a list of one key, and the rest are conditions.
"""

import tempfile
import time

from mlindex import build_index, update_index

ROWS = 2000


def records(start: int, stop: int) -> list[dict[str, object]]:
    return [{"id": n, "text": f"record {n}"} for n in range(start, stop)]


def main() -> None:
    with tempfile.TemporaryDirectory() as index:
        build_index(records(0, ROWS), index)
        rows, seconds = ROWS, {}
        for key in range(1000):
            update_index(
                index, **({"exclude": {"id": [key]}} if key % 2 else {"where": f"id != {key}"})
            )
            if key + 1 in (100, 1000):
                times = []
                for _ in range(5):
                    began = time.perf_counter()
                    build_index(
                        [*records(rows, rows + 9), *records(key, key + 1)], index, append=True
                    )
                    times.append(time.perf_counter() - began)
                    rows += 9
                seconds[key + 1] = sorted(times)[2]
                print(f"After {key + 1:,} updates: {seconds[key + 1]:.3f} s")
        print(f"Ratio: {seconds[1000] / seconds[100]:.1f}")


if __name__ == "__main__":
    main()
