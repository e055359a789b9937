"""A replay buffer's constructor arguments, checked and in the one form that the spec holds."""

import math
import numbers
from typing import Any

from shmres.errors import InvalidArgumentError
from shmres.store import arguments
from shmres.store.spec import Settings
from shmres.values import schema

MAX_CAPACITY = 2**31 - 1
_MAX_RANK = arguments.MAX_RANK - 1  # A window takes one more axis.
_MAX_RATE = 1e12

# The default tolerance lets a learner take several usual batches, and actors as many steps.
_SLACK_IN_SAMPLES, _SLACK_IN_ADDS = 1024.0, 128


def declare(
    label: str,
    capacity: int,
    dtypes: Any,
    shapes: Any,
    names: Any,
    alpha: float,
    min_size: int,
    samples_per_insert: float | None,
    tolerance: float | None,
    seed: int | None,
) -> Settings:
    capacity = arguments.integer(label, "capacity", capacity, 1, MAX_CAPACITY)
    min_size = arguments.integer(label, "min_size", min_size, 1)
    if min_size > capacity:
        raise InvalidArgumentError(
            f"min_size={min_size:,} is above the capacity of {capacity:,}, so no sample could ever "
            f"go; lower it, or raise the capacity [{label}]"
        )
    if seed is not None:
        seed = arguments.integer(label, "seed", seed, -(2**63), 2**64 - 1) % 2**64
    return {
        **_declare_steps(label, capacity, dtypes, shapes, names),
        "capacity": capacity,
        "alpha": real(label, "alpha", alpha),
        "min_size": min_size,
        **_declare_rate(label, samples_per_insert, tolerance),
        "seed": seed,
    }


def real(label: str, name: str, value: Any) -> float:
    try:
        number = (
            float(value) if type(value) is float or isinstance(value, numbers.Real) else math.nan
        )
    except OverflowError:
        number = math.inf
    if not 0 <= number < math.inf:
        raise InvalidArgumentError(
            f"{name} must be a finite number from 0 up, not {value!r} [{label}]"
        )
    return number


def _declare_steps(label: str, capacity: int, dtypes: Any, shapes: Any, names: Any) -> Settings:
    if dtypes is None:
        raise InvalidArgumentError(
            f"steps are arrays and numbers, so dtypes cannot be None; give one for each [{label}]"
        )
    declared = schema.declare(label, dtypes, shapes, names)
    if shapes is None:
        declared["shapes"] = ((),) * len(declared["dtypes"])
    steps = schema.Schema(label, declared)
    for field in steps.components:
        if field.is_blob:
            raise field.refusal(
                f"steps have a fixed size, which {field.type_name} values lack; use a numpy dtype"
            )
        if field.is_ragged or len(field.shape or ()) > _MAX_RANK:
            raise field.refusal(
                f"the shape must be fixed and of rank {_MAX_RANK} at most, not {field.shape}"
            )
    if capacity * steps.fixed_bytes > arguments.MAX_BYTES:
        raise InvalidArgumentError(
            f"{capacity:,} steps of {steps.fixed_bytes:,} bytes are above the limit of "
            f"{arguments.MAX_BYTES:,} bytes; lower the capacity [{label}]"
        )
    return declared


def _declare_rate(label: str, samples_per_insert: Any, tolerance: Any) -> Settings:
    if samples_per_insert is None:
        if tolerance is not None:
            raise InvalidArgumentError(
                f"tolerance={tolerance!r} needs samples_per_insert=; give both or neither [{label}]"
            )
        return {"samples_per_insert": None, "tolerance": None}
    rate = real(label, "samples_per_insert", samples_per_insert)
    if not 0 < rate <= _MAX_RATE:
        raise InvalidArgumentError(
            f"samples_per_insert must be above 0 and at most {_MAX_RATE:g}, not {rate!r}; "
            f"None sets no limit [{label}]"
        )
    if tolerance is None:
        tolerance = max(_SLACK_IN_SAMPLES, _SLACK_IN_ADDS * rate)
    return {"samples_per_insert": rate, "tolerance": real(label, "tolerance", tolerance)}
