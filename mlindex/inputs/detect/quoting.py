"""Whether a file's quotes are CSV quoting or text, judged from a tally of its rows.

`TextRow.vote` makes the tally: first of a sample, and then of the whole file.
"""

from collections import Counter

from mlindex.inputs.base.dialect import SCEPTER_DELIMITER, Dialect


def quoting_in_doubt(dialect: Dialect, tally: Counter[str]) -> bool:
    """Whether a file that was read with CSV quoting should be tried without."""
    if _swallows(dialect, tally) or 0 < tally["against"] >= _support(tally):
        return True
    never_quoted = dialect.delimiter in (SCEPTER_DELIMITER, " ")
    return never_quoted and bool(tally["quoted"]) and not _support(tally)


def quoting_wins(dialect: Dialect, quoted: Counter[str], plain: Counter[str]) -> bool | None:
    """Judge between a file's two readings. None means that the user must."""
    if not quoting_in_doubt(dialect, quoted):
        return True
    breaks_rows = plain["bad"] > quoted["bad"]
    if _swallows(dialect, quoted) and (breaks_rows or not (quoted["against"] or quoted["bad"])):
        return None
    return breaks_rows or (plain["bad"] == quoted["bad"] > 0 and quoted["needed"] > 0)


def quotes_may_be_text(tally: Counter[str]) -> bool:
    """Whether only some rows had quotes taken off, and no row needed that, as with speech."""
    needed = tally["needed"] or tally["doubtful"]
    return bool(tally["needless"]) and not needed and not _always_quoted(tally)


def _swallows(dialect: Dialect, tally: Counter[str]) -> bool:
    """Whether quotes hide too many records for chance. In one column, any line is like a record."""
    support = _support(tally)
    return tally["swallowed"] > support and bool(dialect.delimiter or not support)


def _support(tally: Counter[str]) -> int:
    """How many signs there are that the writer knew CSV's quoting."""
    return tally["needed"] + (tally["quoted"] - tally["doubtful"] if _always_quoted(tally) else 0)


def _always_quoted(tally: Counter[str]) -> bool:
    """Whether the writer quotes by habit, as R does with all text."""
    quoted, rows = tally["quoted"] - tally["doubtful"], tally["rows"]
    return tally["quoted rows"] >= 0.9 * rows and quoted >= 0.9 * (rows + tally["bad"])
