"""Finding the framework that is calling, since none of them hands a loader its settings."""

import inspect
import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_LIGHTNINGS = "lightning.pytorch", "pytorch_lightning"
_FABRICS = "lightning.fabric", "lightning_fabric"


def fit_loop(method: str) -> Any:
    """The loop of Lightning's `fit`, if this call comes from that method of it. "" is any."""
    return _calling(_LIGHTNINGS, "loops.fit_loop", f"_FitLoop.{method}")


def fabric_wrapper() -> Any:
    """What Fabric has put around a loader, if this call comes from it."""
    return _calling(_FABRICS, "wrappers", "_FabricDataLoader.")


def reader_of_attribute() -> tuple[str, dict[str, Any]]:
    """For a descriptor's `__get__`: the full name and the variables of the function that asks."""
    *_, frame = itertools.islice(_frames(), 2)
    function = frame.f_code.co_qualname.partition(".<locals>")[0]
    name = f"{frame.f_globals.get('__name__')}.{function}"
    return name, dict(frame.f_locals) if name.startswith("accelerate.") else {}


def _calling(packages: tuple[str, ...], module: str, prefix: str) -> Any:
    modules = {f"{package}.{module}" for package in packages} & sys.modules.keys()
    for frame in itertools.islice(_frames(), 32) if modules else ():
        is_method = frame.f_code.co_qualname.startswith(prefix)
        if is_method and frame.f_globals.get("__name__") in modules:
            return frame.f_locals.get("self")
    return None


def _frames() -> Iterator[FrameType]:
    """Outwards, from the first that is not of this file."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        if frame.f_globals is not globals():
            yield frame
