"""Grammar for messages."""

_MOST_PIDS_SHOWN = 8


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def naming(words: str, pids: list[int]) -> str:
    """As in "held by pids 7, 9". It is empty if there are none."""
    if not (pids := sorted(set(pids))):
        return ""
    shown = ", ".join(map(str, pids[:_MOST_PIDS_SHOWN]))
    more = f" and {len(pids) - _MOST_PIDS_SHOWN:,} more" if len(pids) > _MOST_PIDS_SHOWN else ""
    return f"{words} pid{'s' * (len(pids) > 1)} {shown}{more}"
