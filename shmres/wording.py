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


def note_whole_sample(error: Exception, sample: object) -> None:
    """Add a note to an error from a `transform`, which may have been written for one part."""
    if isinstance(sample, tuple | list | dict):
        error.add_note(
            f"transform gets the whole sample, here a {type(sample).__name__} of {len(sample)}, "
            f"and must return the whole; to change only an image, write "
            f"`return augment(sample[0]), sample[1]`."
        )
