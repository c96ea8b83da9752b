"""Numbers as messages and reports spell them."""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def in_bytes(size: int) -> str:
    power = min(4, (len(str(size)) - 1) // 3)
    return f"{size / 1000**power:,.1f} {' kMGT'[power]}B" if power else f"{size} B"
