"""DTensor operands. Each rank runs the op on its own shards, and the op's labels say which those are."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_rope._runtime.op import Op, Tensors, by_name, flatten, is_tracked, overwritten, owners, with_tensors
from torch_rope._runtime.sources import Sources

_Splits = list[str | None]  # for each mesh dimension, the letter that it splits


def among(tensors: Sequence[Any]) -> bool:
    return any(hasattr(tensor, "device_mesh") for tensor in tensors)


def replicated(x: torch.Tensor, like: Any) -> torch.Tensor:
    """If `like` is a DTensor and `x` is not, `x` is taken to be alike on every rank."""
    if among([x]) or not among([like]):
        return x
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(x, like.device_mesh, run_check=False)


def on_shards(op: Op[Any], given: Any, run: Callable[[Any], Tensors]) -> Tensors:
    """`run` of this rank's operands. Any `sources` come last and are global: DTensors, or alike on every rank.

    A mesh dimension splits one letter in every tensor that has it, and the others' gradients are then partial sums.
    A linear op moves nothing: its tensors must agree, but on a dimension labelled `*`. No op moves what it overwrites.
    """
    from torch.distributed.tensor import DTensor, Partial

    (labels, out_labels), sources = op.labels(given), getattr(given, "sources", Sources())
    names = [name for name in owners(given) if name != "sources"]
    tensors, targets = flatten(given)[: len(names)], overwritten(op, given)
    each_label = {name: itertools.cycle(flatten(label)) for name, label in labels.items()}
    dims = [next(each_label[name]) if name in labels else "." * x.ndim for name, x in zip(names, tensors, strict=True)]
    mesh = _common_mesh(tensors, sources)
    if op.linear and is_tracked(targets):
        raise ValueError("autograd cannot follow inplace=True on a DTensor; use inplace=False")

    if op.linear:
        splits, local = _own_splits(tensors, dims), [x.to_local() for x in tensors]
    else:
        splits = [_first_split([x.placements[at] for x in tensors], dims) for at in range(mesh.ndim)]
        for name, x, letters in zip(names, tensors[: len(targets)], dims, strict=False):
            if list(x.placements) != (wanted := _placements(letters, splits)):
                raise ValueError(
                    f"{name} is overwritten and has placements {x.placements}; redistribute it to {wanted}"
                )
        local = [
            x.redistribute(mesh, _placements(each, splits)).to_local(grad_placements=_placements(each, splits, Partial))
            for x, each in zip(tensors, dims, strict=True)
        ]
    pairs = zip(flatten(sources), labels.get("sources", ()), strict=True)
    outs = run(with_tensors(given, [*local, *[_share(source, letters, mesh, splits) for source, letters in pairs]]))
    if targets:
        torch.autograd.graph.increment_version(targets)

    def assembled(out: torch.Tensor, placements: Any, shape: Sequence[int]) -> torch.Tensor:
        stride = _strides_like(out, shape)
        return DTensor.from_local(out, mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride)

    if op.linear:
        return [assembled(out, x.placements, x.shape) for out, x in zip(outs, tensors, strict=False)]
    sizes = {
        letter: (whole, part)
        for x, shard, letters in zip(tensors, local, dims, strict=True)
        for letter, whole, part in zip(letters, x.shape, shard.shape, strict=True)
        if letter in splits
    }

    def whole_shape(out: torch.Tensor, letters: str) -> list[int]:
        # Where a result's size is not its operand's, `require_whole_blocks` has seen to an even split.
        pairs = [(sizes.get(letter, (size, size)), size) for letter, size in zip(letters, out.shape, strict=True)]
        return [whole if size == part else whole // part * size for (whole, part), size in pairs]

    results = zip(outs, out_labels, strict=False)  # Residuals that have no labels stay on their ranks.
    return [assembled(out, _placements(letters, splits), whole_shape(out, letters)) for out, letters in results]


def _mesh_dims(x: Any, dim: int) -> set[int]:
    """Those that split this dimension of `x`."""
    return {at for at, each in enumerate(x.placements) if each.is_shard(dim)} if among([x]) else set()


def are_split_alike(tensors: Sequence[Any], dim: int) -> bool:
    return all(_mesh_dims(x, dim) == _mesh_dims(tensors[0], dim) for x in tensors)


def require_whole_blocks(name: str, x: Any, dims: Sequence[int], block: int, beside: Sequence[Any] = ()) -> None:
    """`on_shards` also splits `x` wherever a tensor `beside` it, with the same label, is split."""
    for dim in dims if among([x]) else ():
        mesh_dims = {at for each in (x, *beside) for at in _mesh_dims(each, dim)}
        ranks = math.prod([x.device_mesh.size(at) for at in mesh_dims])
        if ranks > 1 and x.shape[dim] % (ranks * block):
            raise ValueError(
                f"{name} has {x.shape[dim]} entries on dimension {dim}, which {ranks} ranks cannot hold in whole "
                f"blocks of {block}; redistribute it"
            )


def _common_mesh(tensors: Sequence[Any], sources: Sources) -> Any:
    if not all(among([x]) and x.device_mesh == tensors[0].device_mesh for x in tensors):
        raise TypeError("the arguments mix DTensors with plain tensors or other meshes; put all on one mesh")
    mesh = tensors[0].device_mesh
    for name, source in by_name(sources).items():
        if among([source]) and source.device_mesh != mesh:
            raise ValueError(f"{name} is on {source.device_mesh} and the others on {mesh}; put them on one mesh")
        if is_tracked([source]):
            raise ValueError(f"{name} requires grad, and each rank would get only its share; rotate local tensors")
    return mesh


def _placements(letters: str, splits: _Splits, lacking: Any = None) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    return [
        Replicate() if split is None else Shard(letters.index(split)) if split in letters else (lacking or Replicate)()
        for split in splits
    ]


def _first_split(placements: Sequence[Any], dims: Sequence[str]) -> str | None:
    """The first letter that one mesh dimension splits. A tensor that it places otherwise is redistributed."""
    from torch.distributed.tensor import Shard

    pairs = zip(placements, dims, strict=True)
    found = [letters[placement.dim] for placement, letters in pairs if type(placement) is Shard]
    return next((letter for letter in found if letter != "."), None)


def _own_splits(tensors: Sequence[Any], dims: Sequence[str]) -> _Splits:
    """The splits of tensors that stay where they are."""
    from torch.distributed.tensor import Shard

    def split(placement: Any, letters: str) -> str | None:
        letter = next((each for dim, each in enumerate(letters) if placement.is_shard(dim)), ".")
        if placement.is_replicate() or letter == "*":
            return None
        if letter == "." or type(placement) is not Shard:
            raise ValueError(
                f"x has placement {placement!r}; "
                "redistribute it so that it is replicated, or sharded on batch, sequence or heads"
            )
        return letter

    first, *others = [[split(each, letters) for each in x.placements] for x, letters in zip(tensors, dims, strict=True)]
    if any(other != first for other in others):
        raise ValueError(
            f"the members of x split their tokens differently, as {[x.placements for x in tensors]}; "
            "rotate them in separate calls"
        )
    return first


def _share(source: Any, letters: str, mesh: Any, splits: _Splits) -> torch.Tensor:
    """This rank's part of a global tensor."""
    if among([source]):
        if not all(placement.is_replicate() for placement in source.placements):
            return source.redistribute(mesh, _placements(letters, splits)).to_local()
        source = source.to_local()
    # Cut by hand: `redistribute` gathers when two mesh dimensions split one tensor dimension.
    for mesh_dim, split in enumerate(splits):
        if split is not None and split in letters:
            dim = letters.index(split)
            size = -(-source.shape[dim] // mesh.size(mesh_dim))
            start = mesh.get_local_rank(mesh_dim) * size
            source = source[(slice(None),) * dim + (slice(start, start + size),)]
    return source


def _strides_like(local: torch.Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """Dense strides for `shape`, with the dimensions in the order that they have in `local`."""
    strides = []
    for dim in range(local.ndim):
        stride = 1
        for other in range(local.ndim):
            if local.stride(other) < local.stride(dim) or (local.stride(other) == local.stride(dim) and other > dim):
                stride *= shape[other]
        strides.append(stride)
    return tuple(strides)
