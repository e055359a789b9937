"""A DTensor is saved as its local shard, and a note says how the shards lay."""

import sys
from collections.abc import Iterable
from typing import Any

from shmres.errors import InvalidArgumentError
from shmres.torch.checkpointer import trees
from shmres.torch.groups import has_group

Layouts = dict[str, dict[str, Any]]
"""By the route to each shard, in words."""

RESHARD = "to change how it is split, save and load it with torch.distributed.checkpoint"


def _module() -> Any:
    return sys.modules.get("torch.distributed.tensor")


def is_sharded(value: Any) -> bool:
    return isinstance(value, getattr(_module(), "DTensor", ()))


def as_local(state: Any) -> tuple[Any, Layouts]:
    layouts: Layouts = {}
    meshes: dict[int, Any] = {}

    def local(route: trees.Route, leaf: Any) -> Any:
        if not is_sharded(leaf):
            return leaf
        if (key := id(leaf.device_mesh)) not in meshes:
            meshes[key] = _described(leaf.device_mesh)
        layouts[trees.in_words(route)] = {
            "mesh": meshes[key],
            "placements": list(map(repr, leaf.placements)),
            "shape": list(leaf.shape),
            "stride": list(leaf.stride()),
        }
        return leaf.detach().to_local()

    return trees.mapped(state, local) if _module() and has_group() else state, layouts


def as_distributed(name: str, state: Any, layouts: Layouts, live: Iterable[Any]) -> Any:
    """An optimizer has no state yet, so the meshes come from any of the job's `live` tensors."""
    meshes, placements = {}, dict[str, Any]()
    for tensor in filter(is_sharded, live):
        meshes[id(tensor.device_mesh)] = tensor.device_mesh
        usual = (
            _module().Replicate(),
            _module().Partial(),
            *map(_module().Shard, range(tensor.ndim)),
        )
        placements |= {repr(one): one for one in (*usual, *tensor.placements)}
    known = {repr(_described(mesh)): mesh for mesh in meshes.values()}

    def distributed(route: trees.Route, leaf: Any) -> Any:
        if (layout := layouts.get(trees.in_words(route))) is None:
            return leaf
        mesh, wanted = known.get(repr(layout["mesh"])), layout["placements"]
        if mesh is None or not placements.keys() >= set(wanted):
            raise InvalidArgumentError(
                f"{name}{trees.in_words(route)} was split as {wanted} over the ranks "
                f"{layout['mesh'][0]}, and no tensor here is; {RESHARD}"
            )
        whole = {key: tuple(layout[key]) for key in ("shape", "stride")}
        return _module().DTensor.from_local(leaf, mesh, [placements[p] for p in wanted], **whole)

    return trees.mapped(state, distributed)


def split_of(tensor: Any) -> Any:
    """It is equal for tensors whose shards correspond."""
    return (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else None


def _described(mesh: Any) -> list[Any]:
    return [mesh.mesh.tolist(), list(mesh.mesh_dim_names or ())]
