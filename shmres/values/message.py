"""Values that are read once, as those of a queue are."""

import functools
import os
from multiprocessing import resource_sharer
from typing import Any

from shmres.store.sending import Post
from shmres.values import reducers, tensors
from shmres.values.any_value import AnyValue


class Element(AnyValue):
    is_read_once = True


class MessageReducer(reducers.Lasting):
    """It notes the descriptors that it duplicates, to close them if the value is never sent."""

    shares_tensors = True

    def __init__(self, post: Post) -> None:
        super().__init__(post)
        self._descriptors: set[Any] = set()

    def __call__(self, value: Any) -> Any:
        if isinstance(value, resource_sharer.DupFd) and value not in self._descriptors:
            self._descriptors.add(value)
            self.post.undo.append(functools.partial(_close, value))
        return super().__call__(value)

    def _suits(self, reduce: Any, value: Any) -> bool:
        only_wraps = type(value).__name__ == "TypedStorage"  # one that is asked about next
        return only_wraps or tensors.is_shared(value) or super()._suits(reduce, value)


class Message(Element):
    """Whatever `multiprocessing` can send: connections, sockets and shared tensors too."""

    reducer = MessageReducer


def _close(descriptor: resource_sharer.DupFd) -> None:
    os.close(descriptor.detach())
