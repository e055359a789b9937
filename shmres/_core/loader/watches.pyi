from collections.abc import Callable
from typing import Any

class Watch:
    def has_changed(self) -> bool: ...

class Bodies(Watch):
    def __init__(self, objects: tuple[Any, ...], name: str = ...) -> None: ...

class Tensors(Watch):
    def __init__(self, get: Callable[[], Any]) -> None: ...

class Vacancies(Watch):
    def __init__(self, dicts: list[dict[str, Any]]) -> None: ...
