"""How large a queue's cells are, and how many it starts with and may have."""

from shmres._core.queue.calls import CELL_LIMIT
from shmres.errors import ResourceExhaustedError
from shmres.store.arguments import MAX_BYTES, check_counts
from shmres.store.spec import Settings
from shmres.values.schema import Schema

_FIRST_BYTES = 64 << 10  # of a queue that grows
_LEAST_CELL, _VALUE_CELL, _SEQUENCE_CELL = 64, 256, 1024


def plan_cells(schema: Schema, attributes: Settings) -> Settings:
    capacity, max_bytes = attributes["capacity"], attributes["max_bytes"] or MAX_BYTES
    cell_bytes = _cell_bytes(schema, max_bytes)
    limit = min(max_bytes // cell_bytes, CELL_LIMIT)
    least = 1 + attributes.get("min_after_dequeue", 0)
    if limit == 0 or (schema.is_fixed and limit < least):
        raise ResourceExhaustedError(
            f"the queue needs {least * cell_bytes:,} bytes before anything can be dequeued, "
            f"but may have only {max_bytes:,}; create it with a larger max_bytes= [{schema.label}]"
        )
    if schema.is_fixed and capacity is not None:
        first = limit = min(limit, capacity)
    else:
        first = min(limit, max(1, _FIRST_BYTES // cell_bytes))
    geometry: Settings = {"cell_bytes": cell_bytes, "cell_limit": limit, "first_cells": first}
    small = _small_cell_bytes(schema)
    if not schema.is_fixed and cell_bytes % small == 0 and cell_bytes > small:
        # The first enqueue chooses between the two sizes, by how long its elements are.
        geometry["small_cells"] = small, min(max_bytes // small, CELL_LIMIT)
    return geometry


def check_cells(schema: Schema, geometry: Settings) -> None:
    """Raise unless the core can work with a stored plan, which another release may have made."""
    sizes = [(geometry["cell_bytes"], geometry["cell_limit"])]
    if "small_cells" in geometry:
        sizes.append(geometry["small_cells"])
    least = max(schema.fixed_bytes, 1) if schema.is_fixed else _LEAST_CELL
    for cell_bytes, limit in sizes:
        check_counts(cell_bytes, limit, geometry["first_cells"])
        if not (least <= cell_bytes and cell_bytes % 8 == 0 and cell_bytes * limit <= MAX_BYTES):
            raise ValueError(f"cells cannot have {cell_bytes:,} bytes")
        if not 1 <= geometry["first_cells"] <= limit <= CELL_LIMIT:
            raise ValueError(f"the limit cannot be {limit:,} cells")


def with_room_to_set_aside(schema: Schema, attributes: Settings, geometry: Settings) -> Settings:
    """Elements that are set aside take cells but no place, so the capacity is no limit to cells."""
    if not schema.is_fixed or attributes["max_deliveries"] is None:
        return geometry
    limit = min((attributes["max_bytes"] or MAX_BYTES) // geometry["cell_bytes"], CELL_LIMIT)
    return geometry | {"cell_limit": limit}


def _cell_bytes(schema: Schema, max_bytes: int) -> int:
    if schema.is_fixed:
        # Whole cache lines, where that wastes under a twentieth.
        alignment = 64 if schema.fixed_bytes > 20 * 64 else 8
        return max(1, -(-schema.fixed_bytes // alignment)) * alignment
    # Large cells copy faster, and small ones waste less on small values.
    holds_sequences = any(part.is_ragged and part.shape for part in schema.components)
    most = _SEQUENCE_CELL if holds_sequences else _VALUE_CELL
    return min(most, max(1, max_bytes // 256 // _LEAST_CELL) * _LEAST_CELL)


def _small_cell_bytes(schema: Schema) -> int:
    # Only for text: elsewhere a short first message may be followed by megabytes, which the least
    # cells would carry at a third of the speed.
    varying = {part.type_name for part in schema.components if part.fixed_bytes is None}
    return _LEAST_CELL if varying == {"str"} else _VALUE_CELL
