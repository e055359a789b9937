"""The type of the elements of a resource with `dtypes=None`."""

from collections.abc import Callable
from typing import Any

from shmres.errors import DeadlineExceededError, OutOfRangeError
from shmres.store.handle import ResourceHandle
from shmres.store.identity import Identity
from shmres.store.sending import ANYONE, Carrier, Post, undo_all
from shmres.values import pickling, reducers
from shmres.values.value_type import ValueType


class AnyValue(ValueType):
    """Whatever pickles. The core stores the simplest values without asking it."""

    is_read_once = False
    reducer = reducers.Reducer
    loads = staticmethod(pickling.loads)

    def __init__(self, label: str, carrier: ResourceHandle | None = None) -> None:
        """`carrier` is the resource that the values are stored in."""
        super().__init__(label, "object", ())
        self.type_name = "pickle"
        self._receiver = (
            Carrier(Identity(carrier.container, carrier.name).file_name) if carrier else ANYONE
        )

    def dumps(self, value: Any) -> tuple[bytes, list[memoryview], list[Callable[[], object]]]:
        """The last is what to call if it is never stored."""
        post = Post(self._receiver, self.is_read_once)
        try:
            return *self.pickled(value, post), post.undo
        except BaseException:
            undo_all(post.undo)
            raise

    def pickled(self, value: Any, post: Post) -> tuple[bytes, list[memoryview]]:
        try:
            return pickling.dumps(value, self.reducer(post))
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
