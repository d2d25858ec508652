"""DTensor members. Tokens and heads are independent, so each rank rotates its own shard and communicates nothing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shared_specs._ops.tables import NAMES
from shared_specs._spec import RopeSpec
from torch_rope._ops.rotate.op import Tensors
from torch_rope._runtime import entry as _entry


def among(tensors: Sequence[Any]) -> bool:
    return any(hasattr(tensor, "device_mesh") for tensor in tensors)


def rotate(
    xs: tuple[Any, ...],
    sources: tuple[Any, ...],
    tables: int,
    has_axes: bool,
    key: str,
    layout: str,
    backend: str,
    inplace: bool,
) -> Tensors:
    """`sources` are global: DTensors, or plain tensors that are the same on every rank."""
    from torch.distributed.tensor import DTensor

    if not all(isinstance(x, DTensor) and x.device_mesh == xs[0].device_mesh for x in xs):
        raise TypeError("x and positions mix DTensors with plain tensors or other meshes; put all of x on one mesh")
    mesh = xs[0].device_mesh
    for name, source in zip(NAMES[tables], sources, strict=False):
        if isinstance(source, DTensor) and source.device_mesh != mesh:
            raise ValueError(f"{name} is on {source.device_mesh} and x on {mesh}; put them on one mesh")
        if tables and source.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires grad, and each rank would get only its share; rotate local tensors")
    splits = [[_token_split(placement, layout) for placement in x.placements] for x in xs]
    if any(split != splits[0] for split in splits):
        raise ValueError(
            f"the members of x split their tokens differently, as {[x.placements for x in xs]}; "
            "rotate them in separate calls"
        )
    if inplace and torch.is_grad_enabled() and any(x.requires_grad for x in xs):
        raise ValueError("autograd cannot follow inplace=True on a DTensor; use inplace=False")

    # With rows, every rank needs all of a table.
    table_splits = [None if len(sources) > tables else split for split in splits[0]]
    local = [_local_tokens(table, 1, mesh, table_splits, has_axes) for table in sources[:tables]]
    local += [_local_tokens(positions, 0, mesh, splits[0], has_axes) for positions in sources[tables:]]
    outs = _entry.rotate([x.to_local() for x in xs], local, key, layout, backend, inplace)
    if inplace:
        torch.autograd.graph.increment_version(xs)
        return list(xs)
    return [
        DTensor.from_local(out, mesh, x.placements, run_check=False, shape=x.shape, stride=_strides_like(out, x.shape))
        for x, out in zip(xs, outs, strict=True)
    ]


def on_shards(
    run: Callable[[Tensors, Any], Tensors],
    tensors: Sequence[Any],
    dims: Sequence[str],
    out_dims: Sequence[str],
    positions: Any = None,
    spec: RopeSpec | None = None,
) -> Tensors:
    """`run(tensors, positions)`, on each rank's shards if they are DTensors.

    `dims` and `out_dims` have a letter for each dimension that may be split, and otherwise a dot. A mesh dimension
    splits one letter in every tensor that has it, and the others' gradients are then partial sums.
    """
    if not among((*tensors, positions)):
        return run(tensors, positions)
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not all(isinstance(x, DTensor) and x.device_mesh == tensors[0].device_mesh for x in tensors):
        raise TypeError("the arguments mix DTensors with plain tensors or other meshes; put all on one mesh")
    mesh = tensors[0].device_mesh
    if isinstance(positions, DTensor) and positions.device_mesh != mesh:
        raise ValueError(f"positions is on {positions.device_mesh} and the others on {mesh}; put them on one mesh")
    splits = [_split_letter([x.placements[at] for x in tensors], dims) for at in range(mesh.ndim)]

    def placements(letters: str, lacking: Any = Replicate) -> list[Any]:
        return [
            Replicate() if split is None else Shard(letters.index(split)) if split in letters else lacking()
            for split in splits
        ]

    local = [
        x.redistribute(mesh, placements(letters)).to_local(grad_placements=placements(letters, Partial))
        for x, letters in zip(tensors, dims, strict=True)
    ]
    if spec is not None:
        token_splits = [None if split == "h" else split for split in splits]
        positions = _local_tokens(positions, 0, mesh, token_splits, spec.axes is not None)
    sizes = {
        letter: (whole, part)
        for x, shard, letters in zip(tensors, local, dims, strict=True)
        for letter, whole, part in zip(letters, x.shape, shard.shape, strict=True)
        if letter in splits
    }

    def assembled(out: torch.Tensor, letters: str) -> torch.Tensor:
        # Where a result's size is not its argument's, `require_whole_blocks` has seen to an even split.
        pairs = [(sizes.get(letter, (size, size)), size) for letter, size in zip(letters, out.shape, strict=True)]
        shape = torch.Size([whole if size == part else whole // part * size for (whole, part), size in pairs])
        stride = _strides_like(out, shape)
        return DTensor.from_local(out, mesh, placements(letters), run_check=False, shape=shape, stride=stride)

    return [assembled(out, letters) for out, letters in zip(run(local, positions), out_dims, strict=True)]


def _split_letter(placements: Sequence[Any], dims: Sequence[str]) -> str | None:
    """The first letter that one mesh dimension splits. A tensor that it places otherwise is redistributed."""
    from torch.distributed.tensor import Shard

    pairs = zip(placements, dims, strict=True)
    found = [letters[placement.dim] for placement, letters in pairs if type(placement) is Shard]
    return next((letter for letter in found if letter != "."), None)


def require_whole_blocks(name: str, x: Any, dims: Sequence[int], block: int) -> None:
    for dim in dims if among([x]) else ():
        ranks = math.prod([x.device_mesh.size(at) for at, each in enumerate(x.placements) if each.is_shard(dim)])
        if ranks > 1 and x.shape[dim] % (ranks * block):
            raise ValueError(
                f"{name} has {x.shape[dim]} entries on dimension {dim}, which {ranks} ranks cannot hold in whole "
                f"blocks of {block}; redistribute it"
            )


def _token_split(placement: Any, layout: str) -> str | None:
    """The letter of the token dimension that one mesh dimension splits, if any."""
    from torch.distributed.tensor import Shard

    if placement.is_replicate():
        return None
    letter = next((each for dim, each in enumerate(layout) if placement.is_shard(dim)), None)
    if letter == "h":
        return None
    if letter in (None, "d") or type(placement) is not Shard:
        raise ValueError(
            f"x has placement {placement!r} in layout={layout!r}; "
            "redistribute it so that it is replicated, or sharded on batch, sequence or heads"
        )
    return letter


def _local_tokens(positions: Any, trailing: int, mesh: Any, splits: list[str | None], has_axes: bool) -> torch.Tensor:
    """This rank's share of positions or rows, or of a table, which has one `trailing` dimension more."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    last = positions.ndim - 1 - trailing
    per_batch = last == 1 + has_axes and positions.shape[last - 1] > 1
    dims = [{"s": last, "t": last, "b": last - 1 if per_batch else None, None: None}[split] for split in splits]
    if isinstance(positions, DTensor):
        if not all(placement.is_replicate() for placement in positions.placements):
            return positions.redistribute(mesh, [Replicate() if dim is None else Shard(dim) for dim in dims]).to_local()
        positions = positions.to_local()
    # Cut by hand: `redistribute` gathers when two mesh dimensions split one tensor dimension.
    for mesh_dim, dim in enumerate(dims):
        if dim is not None:
            size = -(-positions.shape[dim] // mesh.size(mesh_dim))
            start = mesh.get_local_rank(mesh_dim) * size
            positions = positions[(slice(None),) * dim + (slice(start, start + size),)]
    return positions


def _strides_like(local: torch.Tensor, shape: torch.Size) -> tuple[int, ...]:
    """Dense strides for `shape`, with the dimensions in the order that they have in `local`."""
    strides = []
    for dim in range(local.ndim):
        stride = 1
        for other in range(local.ndim):
            if local.stride(other) < local.stride(dim) or (local.stride(other) == local.stride(dim) and other > dim):
                stride *= shape[other]
        strides.append(stride)
    return tuple(strides)
