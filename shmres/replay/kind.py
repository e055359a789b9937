"""Replay buffers as the store, checkpoints and the command line see them."""

from shmres._core.base.transfer import Sink, Source
from shmres.replay.buffer import ReplayBuffer
from shmres.replay.declaration import declare
from shmres.store import arguments
from shmres.store.kind import Kind
from shmres.store.line import NOTABLE_WAIT, Line, Reading
from shmres.store.spec import Settings


class ReplayKind(Kind[ReplayBuffer]):
    type_name = "shmres.ReplayBuffer"
    type_hash = 0x91C4E7035AD82B6F
    required = (
        *("dtypes", "shapes", "names", "capacity"),
        *("alpha", "min_size", "samples_per_insert", "tolerance", "seed"),
    )
    holds_data = True

    def check_spec(
        self, resource: ReplayBuffer, attributes: Settings, details: Settings
    ) -> Settings:
        return self.check_saved(resource, attributes, details)[0]

    def save(self, resource: ReplayBuffer, sink: Sink, timeout: float | None) -> Settings:
        return resource._core.save(sink, timeout) | resource._spec.details

    def check_saved(
        self, resource: ReplayBuffer, attributes: Settings, state: Settings
    ) -> tuple[Settings, Settings]:
        label, seed = resource._label, state["seed"]
        arguments.check_counts(seed)
        return arguments.call_with(declare, attributes | {"label": label}), {"seed": seed}

    def load(self, resource: ReplayBuffer, source: Source, state: Settings) -> None:
        resource._core.load(source, state)

    def line(self, reading: Reading) -> Line:
        size, capacity = reading.stats["size"], reading.stats["capacity"]
        return Line(
            fill=f"{size:,}/{capacity:,}",
            gauge=size / capacity,
            in_per_second=reading.rate("added"),
            out_per_second=reading.rate("sampled"),
            bottleneck=_bottleneck(reading) if reading.earlier else None,
        )


def _bottleneck(reading: Reading) -> str:
    """The side that the other waits for. Each side's waits are summed over its processes."""
    added, sampled, actors_wait, learners_wait = (
        reading.rate(key) or 0
        for key in ("added", "sampled", "add_wait_seconds", "sample_wait_seconds")
    )
    if max(actors_wait, learners_wait) > NOTABLE_WAIT:
        return "learners" if actors_wait > learners_wait else "actors"
    if added or sampled:
        return "neither"
    return "closed" if reading.stats["closed"] else "idle"


ReplayKind.define(ReplayBuffer)
