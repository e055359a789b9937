"""The type of the elements of a resource with `dtypes=None`."""

from collections.abc import Callable
from typing import Any

from shmres.errors import DeadlineExceededError, OutOfRangeError
from shmres.values import pickling
from shmres.values.value_type import ValueType


class AnyValue(ValueType):
    """Whatever pickles. The core stores the simplest values without asking it."""

    reducers: Callable[[], pickling.Reducers] | None = None
    loads = staticmethod(pickling.loads)

    def __init__(self, label: str) -> None:
        super().__init__(label, "object", ())
        self.type_name = "pickle"

    def dumps(self, value: Any) -> tuple[bytes, list[memoryview]]:
        try:
            return pickling.dumps(value, self.reducers)
        except MemoryError:
            raise self.out_of_memory("a pickle of this value") from None
        except Exception as error:  # A class's own __reduce__ may raise anything.
            raise self.refusal(
                f"this {type(value).__name__} cannot be pickled: {error!r}"
            ) from error

    def failure(self, error: BaseException) -> BaseException:
        """What to raise for an error in unpickling, which must not pass for an empty queue."""
        if isinstance(
            error, DeadlineExceededError | OutOfRangeError | StopIteration | GeneratorExit
        ):
            return self.damaged(error)
        error.add_note(f"A value failed to unpickle, and only it was dropped from {self.label}.")
        return error
