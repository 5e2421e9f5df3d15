"""Kimi Delta Attention in Triton, in chunks of C = 64 tokens. `reference.kda` has the recurrence for one token.

Q, K, V and O hold a chunk's q, k, v and o as rows, and S [D, Dv] is the state that enters the chunk. G [C, D] is the
running sum of the log decay g within the chunk, and G_last is its last row. With the tensors that hold them:

    Q⁺ = Q·e^G                        `q_entry`: queries that read S, with the decay since the chunk's start
    K⁺ = K·e^G                        `k_entry` holds −K⁺: keys that read S
    K⁻ = β·K·e^−G                     keys that write; never formed, since e^−G would overflow (see `tiles`)
    Kᵉ = β·K·e^(G_last − G)           `k_exit`: keys that write, with the decay until the chunk's end
    P = Lower(Q⁺·K⁻ᵀ)                 `scores` [C, C]
    M = (I + StrictLower(K⁺·K⁻ᵀ))⁻¹   `inverse` [C, C]
    E = M·(V − K⁺·S)                  `errors`: each token's prediction error, v − Sᵀk

    O = Q⁺·S + P·E;      S ← Diag(e^G_last)·S + Kᵉᵀ·E

The forward pass is `describe_chunks` (document masks), `prepare_chunks` (all that does not depend on S) and
`scan_forward`. Only the inputs are saved. The backward pass runs those three again, then `scan_backward` and
`chunk_gradients`.

A *tile* is one head's chunk. Among the kernels' constants, V is the width Dv, DP and VP are D and Dv padded, and BD and
BV are the blocks of those channels that a kernel handles at a time. WORK is the dtype of matmul operands: bfloat16 if
q, k and v all are, and otherwise float32. Sums are float32.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from k3train.kernels.documents import Documents
from k3train.kernels.launch_settings import DEFAULTS, Launch
from k3train.kernels.triton.kda.gradients import chunk_gradients
from k3train.kernels.triton.kda.prepare import prepare_chunks
from k3train.kernels.triton.kda.scan import scan_backward, scan_forward
from k3train.kernels.triton.kda.spans import spans_of
from k3train.kernels.triton.kda.tiles import CHUNK, MASKS, describe_chunks

Forward = Callable[[], tuple[Tensor, Tensor]]

_MULTIPROCESSORS = 132  # Of an H100. Each holds one program of a scan.


def gated_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    forget: Tensor,
    write: Tensor,
    dt_bias: Tensor,
    A_log: Tensor,
    lower_bound: float,
    documents: Documents | None,
    initial_state: Tensor | None = None,
    *,
    launch: Launch = DEFAULTS,
) -> tuple[Tensor, Tensor]:
    """See `reference.kda.gated_kda`."""
    plan = _Plan(q, k, v, documents, float(lower_bound), v.dtype, launch)
    return _KDA.apply(plan, None, q, k, forget, dt_bias, A_log, *_boundaries(documents), write, v, initial_state)


def with_triton_backward(
    forward: Forward,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    forget: Tensor,
    write: Tensor,
    dt_bias: Tensor,
    A_log: Tensor,
    lower_bound: float,
    documents: Documents | None,
    initial_state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`gated_kda`, whose two results `forward` computes. Our backward pass needs only the inputs, so it suits any."""
    plan = _Plan(q, k, v, documents, float(lower_bound), v.dtype, DEFAULTS)
    return _KDA.apply(plan, forward, q, k, forget, dt_bias, A_log, *_boundaries(documents), write, v, initial_state)


def chunked_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    documents: Documents | None,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """KDA without the normalization and the gates. `log_decay` must be within [−5, 0]. Both results are float32."""
    plan = _Plan(q, k, v, documents, 0.0, torch.float32, DEFAULTS)
    return _KDA.apply(plan, None, q, k, log_decay, None, None, *_boundaries(documents), beta, v, initial_state)


def _boundaries(documents: Documents | None) -> tuple[Tensor | None, Tensor | None]:
    """Returns the tokens' offsets in their documents, and the table of spans."""
    spans = spans_of(documents)
    return None if documents is None else documents.device_offsets, None if spans is None else spans.table


class _Terms(NamedTuple):
    """The terms of each tile that do not depend on the state, in the order in which the kernels take them."""

    q_entry: Tensor  # [tiles, C, DP]: Q⁺.
    k_entry: Tensor  # [tiles, C, DP]: −K⁺.
    k_exit: Tensor  # [tiles, C, DP]: Kᵉ.
    scores: Tensor  # [tiles, C, C]: P.
    inverse: Tensor  # [tiles, C, C]: M.
    decay: Tensor  # [tiles, DP]: e^G_last, in float32.


def _padded(width: int) -> int:
    """Rounds a width up to one that `tl.dot` takes: a power of two, and at least 16."""
    return max(16, triton.next_power_of_2(width))


class _Plan:
    """The sizes and launch settings of one call, which its forward and backward pass share."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        documents: Documents | None,
        lower_bound: float,
        dtype: torch.dtype,
        launch: Launch,
    ) -> None:
        rows, length, heads, width = q.shape
        values = v.shape[-1]
        self.lower_bound = lower_bound
        self.output_dtype = dtype
        self.device = q.device
        self.work = torch.bfloat16 if q.dtype == k.dtype == v.dtype == torch.bfloat16 else torch.float32
        self.length = length
        self.chunks = rows * triton.cdiv(length, CHUNK.value)
        self.tiles = self.chunks * heads
        self.state_shape = rows, heads, width, values
        self.width = _padded(width)
        # At K3's sizes, a program takes a whole head: 96 of them fit an H100 at once, and each term is read once.
        fits_whole_head = self.work == torch.bfloat16 and self.width <= 128
        value_block = 32
        spans = spans_of(documents)
        if fits_whole_head:
            # Two programs share a head if the multiprocessors would otherwise idle until the longest span is done. The
            # second finds the terms in the cache. Blocks below 64 would be too small for Hopper's matmul instruction.
            longest = triton.cdiv(length, CHUNK.value) if spans is None else spans.longest
            are_few = self.tiles * triton.cdiv(values, 64) <= _MULTIPROCESSORS * longest
            value_block = launch.get("scan", {}).get("values", 64 if are_few else 128)
        value_block = min(_padded(values), value_block)
        self.scan_grid = (rows if spans is None else len(spans.table)) * heads, triton.cdiv(values, value_block)
        self.values = self.scan_grid[1] * value_block

        # The keyword arguments of each launch.
        keys = {"length": length, "H": heads, "D": width, "DP": self.width}
        both = keys | {"V": values, "VP": self.values}
        self.scan = both | {
            "BV": value_block,
            "num_warps": 8 if value_block == 128 else 4,
            "num_stages": 2 if fits_whole_head else 1,
        }
        self.prepare = keys | {"BD": 32, "num_warps": 4, "num_stages": 1}
        # Blocks of 32 channels just overflow the registers. Without maxnreg, ptxas may choose to spill even these.
        self.gradients = both | {"BD": 16, "BV": 32, "num_warps": 4, "num_stages": 1, "maxnreg": 255}
        self.prepare |= launch.get("prepare", {})
        self.gradients |= launch.get("gradients", {})
        self.gradients["BV"] = min(self.gradients["BV"], value_block)
        for settings in (self.prepare, self.gradients):
            settings["BD"] = min(settings["BD"], self.width)

    def per_tile(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Allocates [tiles, *shape], by default in the dtype of matmul operands."""
        return torch.empty(self.tiles, *shape, dtype=dtype or self.work, device=self.device)

    def chunk_masks(self, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
        """Launches `describe_chunks`, and returns its `firsts` and `masks`."""
        chunk = CHUNK.value
        mask_dtype = torch.float16 if self.work == torch.bfloat16 else self.work
        firsts = torch.empty(self.chunks, chunk, dtype=torch.int32, device=self.device)
        masks = torch.empty(self.chunks, MASKS.value, chunk, chunk, dtype=mask_dtype, device=self.device)
        describe_chunks[(self.chunks,)](offsets, firsts, masks, self.length)
        return firsts, masks

    def terms(self, inputs: list[Any], write: Tensor) -> tuple[Tensor, _Terms]:
        """Launches `prepare_chunks`, and returns its `scales` and the terms.

        `inputs` holds q, k, forget, dt_bias, A_log, firsts and masks.
        """
        chunk = CHUNK.value
        q_entry, k_entry, k_exit = (self.per_tile(chunk, self.width) for _ in range(3))
        scores, inverse = (self.per_tile(chunk, chunk) for _ in range(2))
        terms = _Terms(q_entry, k_entry, k_exit, scores, inverse, self.per_tile(self.width, dtype=torch.float32))
        scales = self.per_tile(3, chunk, dtype=torch.float32)
        prepare_chunks[(self.tiles,)](*inputs, write, scales, *terms, self.lower_bound, **self.prepare)
        return scales, terms


def _contiguous(tensors: tuple[Tensor | None, ...]) -> list[Any]:
    return [x if x is None else x.contiguous() for x in tensors]


class _KDA(torch.autograd.Function):
    """KDA's forward and backward pass. A `forward` that is not None takes the place of our forward kernels.

    `tensors` are q, k, forget, dt_bias, A_log, the two `_boundaries`, write, v and the initial state. If dt_bias and
    A_log are None, q and k are used as given, and forget and write are g and β themselves.
    """

    @staticmethod
    def forward(ctx: Any, plan: _Plan, forward: Forward | None, *tensors: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.plan = plan
        ctx.save_for_backward(*tensors)
        if forward:
            return forward()
        *inputs, offsets, spans, write, v, initial = _contiguous(tensors)
        inputs += plan.chunk_masks(offsets)
        output = torch.empty_like(v, dtype=plan.output_dtype)
        final = v.new_empty(plan.state_shape, dtype=torch.float32)
        _, terms = plan.terms(inputs, write)
        scan_forward[plan.scan_grid](*terms, v, initial, output, final, None, None, spans, **plan.scan)
        return output, final

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, offsets, spans, write, v, initial = _contiguous(ctx.saved_tensors)
        plan: _Plan = ctx.plan
        _, heads, width, _ = plan.state_shape
        # Recompute the forward pass, keeping each chunk's S and E this time.
        inputs += plan.chunk_masks(offsets)
        scales, terms = plan.terms(inputs, write)
        states, d_states = (plan.per_tile(plan.values, plan.width) for _ in range(2))
        errors = plan.per_tile(plan.values, CHUNK.value)
        scan_forward[plan.scan_grid](*terms, v, initial, None, None, states, errors, spans, **plan.scan)

        d_output = d_output.to(plan.work).contiguous()
        d_v = torch.empty_like(d_output)
        d_initial = torch.empty_like(initial) if ctx.needs_input_grad[-1] else None
        scan_backward[plan.scan_grid](
            *terms, d_output, d_final.contiguous(), d_v, d_initial, d_states, spans, **plan.scan
        )

        # `inputs` grows into the leading arguments of `chunk_gradients`, in their order.
        inputs += scales, terms.decay, states, d_states, errors, d_output, d_v
        del terms
        d_pairs = plan.per_tile(2, CHUNK.value, CHUNK.value)
        d_diagonal = plan.per_tile(CHUNK.value, dtype=torch.float32)
        d_q, d_k, d_forget, d_write = (torch.empty_like(x) for x in (*inputs[:3], write))
        d_gate = None if inputs[3] is None else plan.per_tile(2, width, dtype=torch.float32)
        chunk_gradients[(plan.tiles,)](
            *inputs, d_pairs, d_diagonal, d_q, d_k, d_forget, d_write, d_gate, plan.lower_bound, **plan.gradients
        )
        d_dt_bias = None
        d_A_log = None
        if d_gate is not None:
            d_dt_bias, by_channel = d_gate.view(plan.chunks, heads, 2, width).sum(0).unbind(1)
            d_A_log = by_channel.sum(1)
        return None, None, d_q, d_k, d_forget, d_dt_bias, d_A_log, None, None, d_write, d_v, d_initial
