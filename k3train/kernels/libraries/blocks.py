"""`block_attention` and its backward pass through a library's attention over sequences of varying lengths.

A block's mask is at most two calls. The queries that lie among the block's keys attend causally, each document as a
sequence. Those beyond the keys belong to the block's last document, or see nothing, so they need no mask.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.kernels.documents import Documents
from k3train.kernels.libraries.attention import Attend, Layout
from k3train.kernels.triton.attention import first_keys_of
from k3train.kernels.triton.attention.largest import raise_peak

# Takes q, k, v, the output, its gradient and the log-sum-exp [H, tokens]. Returns the gradients of q, k and v.
Differentiate = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Layout], tuple[Tensor, Tensor, Tensor]]


class _Call(NamedTuple):
    queries: slice
    keys: slice
    layout: Layout


@torch.no_grad()
def attend_to_block(
    attend: Attend, q: Tensor, k: Tensor, v: Tensor, documents: Documents, shift: int
) -> tuple[Tensor, Tensor, Tensor]:
    """See `reference.attention.block_attention`."""
    count, heads, _ = q.shape
    outputs = []
    log_sum_exp = q.new_full((heads, count), -torch.inf, dtype=torch.float32)
    for queries, keys, layout in _calls(documents, shift, len(k)):
        output, log_sum_exp[:, queries] = attend(q[queries], k[keys], v[keys], layout)
        outputs.append((queries, output))
    largest = log_sum_exp.new_full((heads,), -torch.inf)
    raise_peak(largest, q[None], k[None], first_keys_of(documents.device_offsets, shift), shift, log_sum_exp[None])
    return _placed(outputs, v, count), log_sum_exp, largest


@torch.no_grad()
def differentiate_block(
    differentiate: Differentiate,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Documents,
    shift: int,
    d_output: Tensor,
    log_sum_exp: Tensor,
    delta: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """See `reference.attention.block_attention_backward`. Where `d_output` is zero, `delta` must be too."""
    output = _output_for(delta, d_output)
    d_q = []
    d_k = []
    d_v = []
    for queries, keys, layout in _calls(documents, shift, len(k)):
        by_query = output[queries], d_output[queries], log_sum_exp[:, queries].contiguous()
        gradients = differentiate(q[queries], k[keys], v[keys], *by_query, layout)
        d_q.append((queries, gradients[0]))
        d_k.append((keys, gradients[1]))
        d_v.append((keys, gradients[2]))
    return _placed(d_q, q, len(q)), _placed(d_k, k, len(k)), _placed(d_v, v, len(v))


def _output_for(delta: Tensor, d_output: Tensor) -> Tensor:
    """Returns a multiple of `d_output` whose dot product with it is `delta`.

    A library takes the output instead of `delta`, but uses it only for that product.
    """
    # Dividing by the largest value first keeps the squares of tiny gradients from underflowing.
    largest = d_output.abs().amax(-1, keepdim=True).float().clamp_(min=torch.finfo(torch.float32).tiny)
    direction = d_output / largest
    squares = direction.square().sum(-1, keepdim=True).clamp_(min=1)
    return direction.mul_(delta.T[..., None] / largest / squares).to(d_output.dtype).contiguous()


def _calls(documents: Documents, shift: int, key_count: int) -> Iterator[_Call]:
    """Yields the causal call and the unmasked one, each only if it has queries."""
    offsets = documents.offsets[0]
    first_keys = (torch.arange(shift, shift + len(offsets)) - offsets).clamp_(min=0)
    # The queries from `low` to `middle` lie among the keys. Those from there to `high` lie beyond them, and see some.
    low, middle = (min(max(position - shift, 0), len(offsets)) for position in (0, key_count))
    high = int(torch.searchsorted(first_keys, key_count))

    def call(queries: slice, keys: slice, starts: Tensor, *, causal: bool) -> _Call:
        """`starts` are the queries that begin the second and later sequences."""
        edges = torch.stack(
            [
                F.pad(F.pad(places - part.start, (1, 0)), (0, 1), value=part.stop - part.start)
                for places, part in ((starts, queries), (starts + shift, keys))
            ]
        )
        # Each is a tensor of its own, since a library may need their addresses aligned.
        query_edges, key_edges = (each.int().to(documents.device, non_blocking=True) for each in edges)
        most_queries, most_keys = edges.diff().amax(1).tolist()
        return _Call(queries, keys, Layout(query_edges, key_edges, most_queries, most_keys, causal))

    if low < middle:
        starts = (offsets[low + 1 : middle] == 0).nonzero()[:, 0] + low + 1
        yield call(slice(low, middle), slice(int(first_keys[low]), middle + shift), starts, causal=True)
    if middle < high:
        yield call(slice(middle, high), slice(int(first_keys[middle]), key_count), offsets[:0], causal=False)


def _placed(parts: list[tuple[slice, Tensor]], like: Tensor, count: int) -> Tensor:
    """Returns the sum of `parts`, each at its rows, in `count` rows shaped as those of `like`."""
    if len(parts) == 1 and len(parts[0][1]) == count:
        return parts[0][1]
    total = like.new_zeros(count, *like.shape[1:])
    for rows, part in parts:
        total[rows] += part
    return total
