"""The private names of numpy and pandas, without which a pickle would change a value."""

from typing import Any


def fill_value_of(masked: Any) -> Any:
    """None if it is the default, which the public attribute would cast to the dtype."""
    return masked._fill_value


def set_fill_value(masked: Any, fill_value: Any) -> None:
    masked._fill_value = fill_value


def with_its_own_columns(frame: Any) -> Any:
    """`copy()` may give another class, or lose a subclass's state."""
    own = object.__new__(type(frame))
    vars(own).update(vars(frame), _mgr=frame._mgr.copy(deep=True))
    return own
