"""Whether a file's quotes are CSV quoting or text, judged from a tally of its rows.

`Row.vote` makes the tally: first of a sample, and then of the whole file.
"""

from collections import Counter

from mlindex.inputs.base.dialect import SCEPTER_DELIMITER, Dialect


def quoting_in_doubt(dialect: Dialect, tally: Counter[str]) -> bool:
    """Whether a file that was read with CSV quoting should be tried without."""
    quoted = tally["quoted"] - tally["doubtful"]
    support = tally["needed"] + (quoted if _always_quoted(tally) else 0)
    if tally["against"]:
        return support <= tally["against"]
    never_quoted = dialect.delimiter in (SCEPTER_DELIMITER, " ")
    return not support and bool(tally["doubtful"] or (never_quoted and quoted))


def quoting_wins(dialect: Dialect, quoted: Counter[str], plain: Counter[str]) -> bool | None:
    """Judge between a file's two readings. None means that both are sound, and they differ."""
    if not quoting_in_doubt(dialect, quoted) or plain["bad"] > quoted["bad"]:
        return True
    if quoted["doubtful"] and not quoted["against"] and not quoted["bad"]:
        return None
    return plain["bad"] == quoted["bad"] > 0 and quoted["needed"] > 0


def quotes_may_be_text(tally: Counter[str]) -> bool:
    """Whether only some rows had quotes taken off, and no row needed that, as with speech."""
    needed = tally["needed"] or tally["doubtful"]
    return bool(tally["needless"]) and not needed and not _always_quoted(tally)


def _always_quoted(tally: Counter[str]) -> bool:
    """Whether the writer quotes by habit, as R does with all text."""
    quoted, rows = tally["quoted"] - tally["doubtful"], tally["rows"]
    return tally["quoted rows"] >= 0.9 * rows and quoted >= 0.9 * (rows + tally["bad"])
