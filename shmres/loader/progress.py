"""How far an epoch has got, and the plain data that saves it."""

import base64
import dataclasses
import zlib
from typing import Any, Self

import numpy as np

from shmres.errors import DataLossError, InvalidArgumentError
from shmres.loader.plan import Plan
from shmres.loader.shares import Ranks
from shmres.values.convert import Array

_FORMAT = 1


@dataclasses.dataclass
class Progress:
    """One rank's. With a fixed order, `delivered` says it all; a pool needs its node's marks."""

    epoch: int
    delivered: int = 0
    marks: Array | None = None
    in_hand: tuple[Array, ...] = ()
    """Positions that are marked, but that `next()` has not returned yet."""
    finished: bool = False

    def to_state(self, ranks: Ranks, seed: int, identity: dict[str, Any]) -> dict[str, Any]:
        # Once this returns, no rank is inside next(), so the marks stand still.
        everyone: list[Progress] = ranks.gather(dataclasses.replace(self, marks=None))
        epoch = min(one.epoch + one.finished for one in everyone)
        is_under_way = all(one.epoch == epoch for one in everyone)
        packed = ""
        if is_under_way and self.marks is not None and ranks.rank == ranks.local.start:
            marks = self.marks.copy()
            for rank in ranks.local:
                for positions in everyone[rank].in_hand:
                    marks[positions] = 0
            packed = base64.b64encode(zlib.compress(np.packbits(marks).tobytes())).decode()
        return identity | {
            "format": _FORMAT,
            "seed": seed,
            "epoch": epoch,
            "delivered": [one.delivered * is_under_way for one in everyone],
            "marks": ranks.gather(packed),
        }

    @classmethod
    def from_state(cls, state: Any, plan: Plan, identity: dict[str, Any]) -> tuple[Self, int]:
        """The progress and the seed."""
        ranks, mark_count = plan.ranks, len(plan.marked_positions)
        try:
            _check_identity(state, identity)
            numbers = [state["seed"], state["epoch"], *state["delivered"]]
            if not all(type(number) is int and 0 <= number < 2**64 for number in numbers):
                raise ValueError(f"{numbers} are not all counts")
            progress = cls(state["epoch"], state["delivered"][ranks.rank])
            if progress.delivered > len(ranks.share(plan.length or 0, plan.remainder)):
                raise ValueError("it counts more samples than an epoch has")
            if packed := state["marks"][ranks.local.start]:
                bits = zlib.decompressobj().decompress(
                    base64.b64decode(packed), mark_count // 8 + 2
                )
                progress.marks = np.unpackbits(np.frombuffer(bits, np.uint8))[:mark_count]
            marked = 0 if progress.marks is None else np.count_nonzero(progress.marks)
            if mark_count and marked != sum(state["delivered"][rank] for rank in ranks.local):
                raise ValueError("its marks do not match its counts")
            if progress.marks is not None and len(progress.marks) != mark_count:
                raise ValueError("its marks are cut short")
        except InvalidArgumentError:
            raise
        except (LookupError, TypeError, ValueError, zlib.error) as error:
            raise DataLossError(
                f"Loader: the state is damaged, or not from state_dict(): {error!r}"
            ) from None
        return progress, state["seed"]


def _check_identity(state: Any, identity: dict[str, Any]) -> None:
    if state["format"] != _FORMAT:
        raise InvalidArgumentError(
            f"Loader: the state has format {state['format']!r}, and this release of shmres reads "
            f"format {_FORMAT}; upgrade shmres"
        )
    for key, ours in identity.items():
        if state[key] != ours:
            raise InvalidArgumentError(
                f"Loader: the state was saved with {key} {state[key]!r}, but this loader has "
                f"{ours!r}; make it the same, or start afresh with set_epoch({state['epoch']})"
            )
