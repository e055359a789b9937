"""The description that a segment carries of itself."""

from typing import Any, NamedTuple, Self

import msgpack

from shmres.errors import DataLossError
from shmres.store.handle import ResourceHandle

Settings = dict[str, Any]
"""Plain data, with tuples for sequences, so that it compares equal after a trip through msgpack."""

MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError)
"""What comes of using stored settings that no release would have written."""


class Spec(NamedTuple):
    kind: str
    handle: ResourceHandle
    attributes: Settings
    """What every constructor call for this name must agree on."""
    details: Settings
    """What the creator worked out, for attachers to follow."""

    def pack(self) -> bytes:
        fields = self._asdict() | {"handle": self.handle.serialize()}
        return msgpack.packb(fields, unicode_errors="surrogatepass")

    @classmethod
    def unpack(cls, data: bytes | None, label: str) -> Self:
        try:
            fields = msgpack.unpackb(data or b"", use_list=False, unicode_errors="surrogatepass")
            handle = ResourceHandle.parse(fields["handle"])
            spec = cls(fields["kind"], handle, fields["attributes"], fields["details"])
        except (KeyError, TypeError, ValueError):
            raise damaged(label) from None
        if [type(field) for field in spec] != [str, ResourceHandle, dict, dict]:
            raise damaged(label)
        return spec


def damaged(label: str) -> DataLossError:
    return DataLossError(
        f'{label} is damaged, or was not made by shmres; create it again with if_exists="replace"'
    )
