"""Decompositions that PyTorch lacks, in the ops of the importer. Each has ATen's signature."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def addbmm(x: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


def trilinear(*given: Any) -> Tensor:
    factors = []
    for factor, axes in zip(given[:3], given[3:6], strict=True):
        for axis in sorted(axes):
            factor = factor.unsqueeze(axis)
        factors.append(factor)
    letters = "abcdefghijkl"[: factors[0].dim()]
    kept = "".join(letter for axis, letter in enumerate(letters) if axis not in given[6])
    return torch.einsum(f"{letters},{letters},{letters}->{kept}", *factors)


def distances(a: Tensor, b: Tensor, p: float, compute_mode: object = None) -> Tensor:
    differences = a[..., :, None, :] - b[..., None, :, :]
    if not math.isinf(p):
        lengths: Tensor = torch.linalg.vector_norm(differences, p, -1)
        return lengths
    # Each of the largest takes the whole gradient.
    sizes = differences.abs()
    largest = sizes.detach().amax(-1, keepdim=True)
    return largest[..., 0] + (sizes - sizes.detach()).where(sizes == largest, 0).sum(-1)


def distances_of_pairs(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return distances(x[first, None], x[second, None], p)[:, 0, 0]


def kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    lowest = (each.narrow(dim, k - 1, 1) for each in torch.atleast_1d(x).topk(k, dim, False))
    return tuple(each if keepdim and x.dim() else each.squeeze(dim) for each in lowest)


def median_along(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    rows = torch.atleast_1d(x)
    places = kth_value(rows, (rows.shape[dim] + 1) // 2, dim, True)[1]
    places = rows.isnan().float().argmax(dim, True).where(rows.isnan().any(dim, True), places)
    found = rows.gather(dim, places), places
    return tuple(each if keepdim and x.dim() else each.squeeze(dim) for each in found)


def median(x: Tensor, *along: Any, **named: Any) -> Any:
    """Over all elements, those that equal it share its gradient."""
    if along or named:
        return median_along(x, *along, **named)
    middle = median_along(x.detach().flatten(), 0)[0]
    if not x.is_floating_point():
        return middle
    shares = (x == middle) & x.isfinite()
    return middle + (x - x.detach()).where(shares, 0).sum() / shares.sum().clamp(min=1)


def search_sorted(
    bounds: Tensor,
    x: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A binary search of all elements at once."""
    bounds = bounds if sorter is None else bounds.gather(-1, sorter)
    x = x if isinstance(x, Tensor) else torch.full((), x)
    size = int(bounds.shape[-1])
    found = torch.zeros_like(x, dtype=torch.int64)
    for bit in reversed(range(size.bit_length())):
        further = (found + 2**bit).clamp(max=size)
        bound = bounds[further - 1] if bounds.dim() == 1 else bounds.gather(-1, further - 1)
        found = found.where(bound > x if right or side == "right" else bound >= x, further)
    return found.int() if out_int32 else found


def histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    low, high = (x.min(), x.max()) if min == max else (x.new_full((), min), x.new_full((), max))
    low, high = low - 1 * (low == high), high + 1 * (low == high)
    counts = (x >= low) & (x <= high)
    places = ((x - low) * bins / (high - low)).where(counts, 0).long().clamp(max=bins - 1)
    sums = torch.zeros(bins).scatter_add(0, places.flatten(), counts.flatten().float())
    return sums.to(x.dtype)


def runs_of(starts: Tensor, length: int) -> Tensor:
    """For each of so many places, the last run that starts at or before it."""
    marks = torch.zeros(length + 1).scatter_add(0, starts.long(), torch.ones(starts.shape))
    return marks.long().cumsum(0)[:length] - 1


def zero_unless(is_wrong: Tensor) -> Tensor:
    """Or else an index out of range, which is an error when the job runs."""
    return torch.arange(1)[is_wrong.long()]


def repeated_places(counts: Tensor, output_size: int) -> Tensor:
    fits = zero_unless(counts.sum(0, keepdim=True) != output_size)
    return (runs_of(counts.cumsum(0) - counts, output_size) + fits).to(counts.dtype)


def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Sequence[Tensor]:
    """Its later results serve only PyTorch's own backward pass."""
    padding = -1 if padding_idx is None else padding_idx % table.shape[0]
    rows = torch.embedding(table, indices, padding, scale_grad_by_freq, sparse)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    count = offsets.shape[0] - int(include_last_offset)
    bags = runs_of(offsets, indices.shape[0]).masked_fill(indices == padding, count)
    if include_last_offset:  # PyTorch demands it, and does not check.
        bags = bags + zero_unless(offsets[-1:] != indices.shape[0])
    bags = bags[:, None].expand_as(rows)
    zeros = rows.new_zeros(count + 1, rows.shape[1])
    if mode == 2:  # The first of equal maxima takes the gradient.
        largest = zeros.scatter_reduce(0, bags, rows.detach(), "amax", include_self=False)
        places = torch.arange(rows.shape[0])[:, None].expand_as(rows)
        places = places.where(rows == largest.gather(0, bags), rows.shape[0])
        firsts = zeros.long().scatter_reduce(0, bags, places, "amin", include_self=False)
        rows = rows.where(places == firsts.gather(0, bags), 0)
    joined = zeros.scatter_reduce(0, bags, rows, "mean" if mode == 1 else "sum", include_self=False)
    return joined[:count], *[offsets.clone()] * 3


def unpool(x: Tensor, places: Tensor, sides: Sequence[int], *_: object) -> Tensor:
    """PyTorch's own flattens the batch, which could then not be split."""
    planes = x.flatten(-len(sides))
    zeros = x.new_zeros(*planes.shape[:-1], math.prod(sides))
    return zeros.scatter(-1, places.flatten(-len(sides)), planes).view(*planes.shape[:-1], *sides)


def put(x: Tensor, places: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put([places.flatten()], values.flatten(), accumulate).view_as(x)


def masked_index(x: Tensor, mask: Tensor, indices: Sequence[Tensor | None], fill: float) -> Tensor:
    inside = [
        i if i is None else i.clamp(-n, n - 1) for i, n in zip(indices, x.shape, strict=False)
    ]
    found: Tensor = torch.ops.aten.index(x, inside)
    return found.masked_fill(~mask, fill)


def hypot(a: Tensor, b: Tensor) -> Tensor:
    scale = torch.maximum(a.abs(), b.abs()).detach()
    scale = scale.where((scale > 0) & scale.isfinite(), 1)
    return ((a / scale) ** 2 + (b / scale) ** 2).sqrt() * scale


def is_signed(x: Tensor) -> Tensor:
    """NaN counts as positive."""
    return (x < 0) | ((x == 0) & (x.reciprocal() < 0))


FORMULAS: dict[str, Callable[..., Any]] = {
    "aten::addbmm": addbmm,
    "aten::_trilinear": trilinear,
    "aten::_cdist_forward": distances,
    "aten::_pdist_forward": distances_of_pairs,
    "aten::kthvalue": kth_value,
    "aten::median": median,
    "aten::median.dim": median,
    "aten::searchsorted.Tensor": search_sorted,
    "aten::searchsorted.Scalar": search_sorted,
    "aten::bucketize.Tensor": lambda x, bounds, **named: search_sorted(bounds, x, **named),
    "aten::histc": histogram,
    "aten::repeat_interleave.Tensor": repeated_places,
    "aten::embedding_bag": embedding_bag,
    "aten::embedding_bag.padding_idx": embedding_bag,
    "aten::_unsafe_masked_index": masked_index,
    "aten::max_unpool2d": unpool,
    "aten::max_unpool3d": unpool,
    "aten::put": put,
    "aten::hypot": hypot,
    "aten::signbit": is_signed,
    "prims::signbit": is_signed,
    "aten::fmax": lambda a, b: a.where((a >= b) | b.isnan(), b),
    "aten::fmin": lambda a, b: a.where((a <= b) | b.isnan(), b),
}
