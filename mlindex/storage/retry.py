"""How often, and for how long, a failed request is tried again."""

import random
import time
from dataclasses import dataclass

from mlindex.storage.faults import FaultKind

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 10.0
_BRIEF_PAUSE = 0.1
_FEW_RETRIES = 2
_BYTES_PER_TIMEOUT = 8 << 20
_JITTER = random.SystemRandom()  # Leaves the caller's seeded `random` alone.


@dataclass(frozen=True)
class RetryPolicy:
    """Try again up to `retries` times, with jittered back-off, for at most `deadline` seconds.

    One attempt may take `timeout` seconds for each 8 MB before it counts as stalled. Over HTTP it
    is also cut off after `silence` seconds without a byte. Local paths get two retries, unless
    `on_disks` is set, as it should be for a network file system.
    """

    retries: int = 10
    timeout: float = 30.0
    deadline: float = 180.0
    silence: float | None = None
    on_disks: bool = False

    def seconds_for(self, size: int) -> float:
        """The time that one attempt has to move `size` bytes."""
        return self.timeout * max(1.0, size / _BYTES_PER_TIMEOUT)

    def retries_after(self, fault: FaultKind, *, local: bool, has_worked: bool) -> int:
        """Passing faults get all the retries. What is more likely a mistake is reported sooner."""
        if fault is FaultKind.LASTING:
            return 0
        if (
            (local and not self.on_disks)
            or fault is FaultKind.FORBIDDEN
            or (fault is FaultKind.DENIED and not has_worked)
        ):
            return min(_FEW_RETRIES, self.retries)
        if fault is FaultKind.UNREACHABLE and not has_worked:
            return (self.retries + 1) // 2
        return self.retries

    def pause(
        self,
        attempts: int,
        began: float,
        fault: FaultKind = FaultKind.PASSING,
        asked: float | None = None,
    ) -> float | None:
        """The seconds to wait after `attempts` failures since `began`, or None to give up.

        A pause that the server has `asked` for may end as late as twice the deadline. By default
        that covers the five minutes over which the Hugging Face Hub counts requests.
        """
        # After bad bytes there is nothing to wait for, as the server is answering.
        longest = _BRIEF_PAUSE if fault is FaultKind.BAD_BYTES else _LONGEST_PAUSE
        ceiling = min(_FIRST_PAUSE * 2.0 ** min(attempts - 1, 32), longest)
        pause = _JITTER.uniform(ceiling / 2, ceiling) + (asked or 0)
        late = time.monotonic() + pause > began + self.deadline * (2 if asked else 1)
        return None if late or attempts > self.retries else pause
