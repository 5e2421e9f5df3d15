"""Test cases for backend selection: each operator's forward and backward pass on random inputs of given sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from k3train.kernels.documents import Documents
from k3train.kernels.reference.fp8 import BLOCK
from k3train.kernels.reference.loss import VocabShard
from k3train.kernels.reference.permute import RowMap, inverse_permutation
from k3train.kernels.reference.quantize import E2M1, E4M3, GROUP, PACKED_GROUP_BYTES

BackendFunctions = Mapping[str, Callable[..., Any]]  # One backend's functions for an operator, by name.
Tensors = dict[str, Tensor]

_MOST_EXPERTS = 8  # In the cases of their matmuls. More would take memory, and show nothing new.


@dataclass(frozen=True)
class KernelSizes:
    """The sizes at which one rank calls the operators. The fields are stored in ``kernels.json``.

    KDA is Kimi Delta Attention, the model's linear attention. AttnRes (Attention Residuals) gives each sublayer a
    weighted mix of the outputs of earlier groups of layers. SiTU-GLU is the experts' activation.
    """

    dtype: str
    rows: int  # Sequences in a micro-batch.
    length: int  # Tokens of a sequence, as a sublayer sees it.
    attended: int  # Tokens of a sequence, as attention sees it. Context parallelism makes this differ from `length`.
    tokens: int  # Tokens of the micro-batch on this rank between sublayers, and in the MoE.
    hidden: int
    sources: int  # The most residual blocks that AttnRes mixes.
    eps: float  # Of RMSNorm.
    kda_heads: int
    kda_width: int  # Channels of a KDA head.
    taps: int  # The kernel size of KDA's convolution.
    lower_bound: float  # Of KDA's log decay.
    segments: bool  # Whether context parallelism splits a row into two segments that continue from other ranks.
    kda_ranks: int  # The ranks that instead trade tokens for KDA's heads, so that each scans whole rows, or 1.
    heads: int  # The heads of softmax attention. The next two fields are the channels of one of them.
    key_width: int
    value_width: int
    blocks: bool  # Whether attention runs on one block of keys at a time, as in context parallelism without Ulysses.
    experts: int
    local_experts: int  # The routed experts that this rank holds.
    chosen: int  # Experts for each token: the k of top-k.
    bins: int  # Of the router's balancing histogram.
    latent: int  # The width of a routed expert's input and output.
    expert_width: int  # The intermediate width of a routed expert.
    dense_width: int  # The intermediate width of the shared experts together.
    caps: tuple[float, float]  # SiTU-GLU's soft caps on its gate and up inputs.
    vocabulary: int
    packed: bool = True  # Whether a row holds several documents.
    routed: bool = True  # Whether SiTU-GLU runs in the routed experts, or else in the shared ones.

    def within(self, tokens: int) -> KernelSizes:
        """Returns these sizes, with the micro-batch limited to `tokens` tokens."""
        length = min(self.length, tokens)
        attended = min(self.attended, tokens)
        rows = min(self.rows, tokens // max(length, attended))
        return replace(self, rows=rows, length=length, attended=attended, tokens=min(self.tokens, tokens))

    def variants(self, operator: str) -> list[KernelSizes]:
        """Returns these sizes, followed by the other ways in which a run calls `operator`."""
        if operator == "attention" and not self.blocks:  # A draft attends by blocks in any layout.
            return [self, replace(self, packed=not self.packed), replace(self, blocks=True)]
        if operator in ("kda", "convolution", "attention"):
            return [self, replace(self, packed=not self.packed)]
        if operator in ("situ_glu", "situ_glu_fp8"):
            return [self, replace(self, routed=not self.routed)]
        if operator == "residuals" and self.sources > 2:
            return [self, replace(self, sources=2)]
        return [self]


@dataclass(frozen=True)
class Case:
    """One operator's inputs, ready to run with any backend, and lower bounds on the work for the benchmarks."""

    run: Callable[[BackendFunctions], Tensors]  # Runs both passes, and returns all outputs and gradients by name.
    operations: float  # The fewest matmul FLOPs that any backend needs.
    bytes: int  # The fewest bytes that any backend must read and write.


class _InputFactory:
    """Makes random inputs. It has a seeded generator of its own, so every backend and rank gets the same ones."""

    def __init__(self, sizes: KernelSizes, device: torch.device) -> None:
        self.sizes = sizes
        self.device = device
        self.dtype = getattr(torch, sizes.dtype)
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0, mean: float = 0.0, wide: bool = False) -> Tensor:
        """Returns normally distributed values in the compute dtype, or in float32 if `wide`."""
        empty = torch.empty(shape, dtype=torch.float32 if wide else self.dtype, device=self.device)
        return empty.normal_(mean, scale, generator=self._generator)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator, device=self.device)

    def documents(self, rows: int, length: int, continuing: bool = False) -> Documents:
        """Returns document boundaries that are likely to expose a kernel's mistakes.

        In a packed batch they differ from row to row, avoid the edges of tiles, and include a document of one token.
        With `continuing`, rows begin inside a document, except for the last of several.
        """
        # Column 0 stands for the tokens before the row, and is dropped at the end.
        starts = torch.zeros(rows, length + 1, dtype=torch.bool)
        if self.sizes.packed:
            edges = (length // 9, length // 9 + 1, length // 3 + 1)
            for row in range(rows):
                starts[row, [(edge + 3 * row) % length + 1 for edge in edges]] = True
        starts[:, 1] = not continuing
        starts[-1, 1] |= rows > 1
        return Documents(Documents.from_starts(starts, self.device).offsets[:, 1:].contiguous(), self.device)

    def case(
        self,
        inputs: Tensors,
        forward: Callable[..., Tensors],
        d_outputs: Tensors,
        operations: float = 0,
        *,
        reads: int = 2,
    ) -> Case:
        """Returns the case that calls `forward` and then differentiates it with respect to all `inputs`.

        `forward` takes a backend's functions and the `inputs`, and returns its outputs by name. `d_outputs` holds the
        gradients of those that have one. `reads` is how often the two passes together must read the inputs.
        """
        leaves = [x.requires_grad_() for x in inputs.values()]

        def run(functions: BackendFunctions) -> Tensors:
            with torch.enable_grad():
                outputs = forward(functions, *leaves)
                gradients = torch.autograd.grad([outputs[name] for name in d_outputs], leaves, list(d_outputs.values()))
            by_name = {f"the gradient of {name}": d for name, d in zip(inputs, gradients, strict=True)}
            return {f"the {name}": y.detach() for name, y in outputs.items()} | by_name

        # Each input's gradient is written once. Each output is written once, and its gradient is read once.
        bytes_moved = (reads + 1) * sum(x.nbytes for x in leaves) + 2 * sum(y.nbytes for y in d_outputs.values())
        return Case(run, operations, bytes_moved)


def _kda(make: _InputFactory, sizes: KernelSizes) -> Case:
    heads = sizes.kda_heads // sizes.kda_ranks
    width = sizes.kda_width
    rows = sizes.rows
    length = sizes.length * sizes.kda_ranks
    values = width
    if sizes.segments:  # Each segment is a row, with values of twice the width for its summary. See `gated_kda`.
        rows *= 2
        length //= 2
        values *= 2
    tokens = (rows, length, heads)
    documents = make.documents(rows, length, sizes.segments)
    inputs = {
        "q": make.normal(*tokens, width),
        "k": make.normal(*tokens, width),
        "v": make.normal(*tokens, values),
        "forget": make.normal(*tokens, width),
        "write": make.normal(*tokens),
        # Decays range from the strongest to almost none. Under strong decay alone, a leak between documents would fade.
        "dt_bias": make.normal(heads, width, scale=4, mean=-4, wide=True),
        "A_log": make.normal(heads, scale=0.3, wide=True),
    }
    d_outputs = {"output": make.normal(*tokens, values)}
    if sizes.segments:
        inputs["the entering state"] = make.normal(rows, heads, width, values, wide=True)
        d_outputs["last state"] = make.normal(rows, heads, width, values, scale=width**-0.5, wide=True)

    def forward(functions: BackendFunctions, *x: Tensor) -> Tensors:
        output, state = functions["gated_kda"](*x[:7], sizes.lower_bound, documents, *x[7:])
        return {"output": output, "last state": state}

    # A token reads the state twice and writes it once, at 2 FLOPs an element. The backward pass costs twice that.
    return make.case(inputs, forward, d_outputs, 18 * width * values * rows * length * heads)


def _residuals(make: _InputFactory, sizes: KernelSizes) -> Case:
    shape = 1, sizes.tokens, sizes.hidden
    inputs = {
        "query": make.normal(sizes.hidden, scale=sizes.hidden**-0.5, wide=True),
        "weight": make.normal(sizes.hidden, scale=0.2, mean=1),
    } | {f"source {index}": make.normal(*shape, scale=1 + index / 2) for index in range(sizes.sources)}
    return make.case(
        inputs,
        lambda functions, query, weight, *sources: {
            "output": functions["mix_and_norm"](sources, query, weight, sizes.eps)
        },
        {"output": make.normal(*shape)},
    )


def _attention(make: _InputFactory, sizes: KernelSizes) -> Case:
    tokens = (sizes.rows, sizes.attended, sizes.heads)
    documents = make.documents(sizes.rows, sizes.attended)
    q = make.normal(*tokens, sizes.key_width)
    k = make.normal(*tokens, sizes.key_width)
    v = make.normal(*tokens, sizes.value_width)
    d_output = make.normal(*tokens, sizes.value_width)
    # A pair is a query and a key that it sees. It costs 2 FLOPs a channel, and twice that in the backward pass.
    flops_per_pair = 6 * sizes.heads * (sizes.key_width + sizes.value_width)
    shift = sizes.attended // 16
    # The block has half of the keys, or more if its last query would see none.
    keys = sizes.attended - min(sizes.attended // 2, int(documents.offsets[0, -1]))

    def attend_all(functions: BackendFunctions, *qkv: Tensor) -> Tensors:
        peak = torch.full((sizes.heads,), -torch.inf, device=make.device)
        return {"output": functions["causal_attention"](*qkv, documents, peak), "largest score": peak}

    def attend_block(functions: BackendFunctions) -> Tensors:
        """Attends within the first row. The diagonal is shifted, and the later queries lie beyond the keys."""
        arguments = q[0, shift:], k[0, :keys], v[0, :keys], documents.part(0, slice(shift, None)), shift
        output, log_sum_exp, largest = functions["block_attention"](*arguments)
        delta = torch.linalg.vecdot(d_output[0, shift:].float(), output.float()).T
        gradients = functions["block_attention_backward"](*arguments, d_output[0, shift:], log_sum_exp, delta)
        by_name = {f"the gradient of {name}": d for name, d in zip("qkv", gradients, strict=True)}
        return {"the output": output, "the log-sum-exp": log_sum_exp, "the largest score": largest} | by_name

    if sizes.blocks:
        beyond = (torch.arange(sizes.attended) + 1 - keys).clamp(min=0)
        pairs = int((documents.offsets[0] + 1 - beyond)[shift:].clamp(min=0).sum())
        # q, k and v are each read twice and get a gradient. The output is written, and its gradient is read.
        inputs = q[0, shift:].nbytes + k[0, :keys].nbytes + v[0, :keys].nbytes
        return Case(attend_block, flops_per_pair * pairs, 3 * inputs + 2 * d_output[0, shift:].nbytes)
    pairs = int((documents.offsets + 1).sum())
    return make.case({"q": q, "k": k, "v": v}, attend_all, {"output": d_output}, flops_per_pair * pairs)


def _convolution(make: _InputFactory, sizes: KernelSizes) -> Case:
    rows = sizes.rows
    length = sizes.length * sizes.kda_ranks
    if sizes.segments:  # Each segment is a row.
        rows *= 2
        length //= 2
    shape = (rows, length, sizes.kda_heads // sizes.kda_ranks * sizes.kda_width)
    documents = make.documents(rows, length)
    return make.case(
        {"x": make.normal(*shape), "weight": make.normal(shape[-1], sizes.taps, scale=0.5, wide=True)},
        lambda functions, x, weight: {"output": functions["short_convolution"](x, weight, documents)},
        {"output": make.normal(*shape)},
    )


def _gated_norm(make: _InputFactory, sizes: KernelSizes) -> Case:
    shape = sizes.rows, sizes.length, sizes.kda_heads, sizes.kda_width
    weight = make.normal(sizes.kda_width, scale=0.2, mean=1, wide=True)
    return make.case(
        {"x": make.normal(*shape), "weight": weight, "gate": make.normal(*shape)},
        lambda functions, *x: {"output": functions["gated_rms_norm"](*x, sizes.eps)},
        {"output": make.normal(*shape)},
    )


def _situ_glu_inputs(make: _InputFactory, sizes: KernelSizes, multiple: int = 1) -> Tensors:
    """Returns the gate, up and routing weights, with the width rounded up to `multiple`."""
    rows = (sizes.tokens * sizes.chosen,) if sizes.routed else (sizes.rows, sizes.length)
    width = sizes.expert_width if sizes.routed else sizes.dense_width
    shape = *rows, width + -width % multiple
    inputs = {"gate": make.normal(*shape, scale=sizes.caps[0]), "up": make.normal(*shape, scale=sizes.caps[1] / 2)}
    if sizes.routed:
        inputs["weights"] = make.normal(*rows, wide=True).sigmoid()
    return inputs


def _situ_glu(make: _InputFactory, sizes: KernelSizes) -> Case:
    inputs = _situ_glu_inputs(make, sizes)
    return make.case(
        inputs,
        lambda functions, gate, up, *weights: {"output": functions["situ_glu"](gate, up, *sizes.caps, *weights)},
        {"output": make.normal(*inputs["gate"].shape)},
    )


def _situ_glu_fp8(make: _InputFactory, sizes: KernelSizes) -> Case:
    inputs = _situ_glu_inputs(make, sizes, BLOCK)

    def forward(functions: BackendFunctions, gate: Tensor, up: Tensor, weights: Tensor | None = None) -> Tensors:
        y, *compressed = functions["situ_glu_to_fp8"](gate, up, sizes.caps, weights)
        return {"output": y, "recomputed output": functions["situ_glu_from_fp8"](compressed, sizes.caps, weights)}

    return make.case(inputs, forward, {"output": make.normal(*inputs["gate"].shape)})


def _permute(make: _InputFactory, sizes: KernelSizes) -> Case:
    pairs = sizes.tokens * sizes.chosen
    order = make.integers(0, sizes.experts, pairs).argsort(stable=True)
    inverse = inverse_permutation(order)
    row_map = RowMap.of(make.integers(0, sizes.tokens, pairs), sizes.tokens)

    def forward(functions: BackendFunctions, x: Tensor, outputs: Tensor) -> Tensors:
        return {
            "spread rows": functions["spread"](x, row_map)[0],
            "collected rows": functions["collect"](outputs.tensor_split(2), row_map),
            "permuted rows": functions["permute"](x, order, inverse),
            "combined rows": functions["combine"](outputs, order, inverse, sizes.chosen),
        }

    inputs = {
        "the tokens": make.normal(sizes.tokens, sizes.latent),
        "the experts' output": make.normal(pairs, sizes.latent),
    }
    d_outputs = {
        "spread rows": make.normal(pairs, sizes.latent),
        "collected rows": make.normal(sizes.tokens, sizes.latent),
        "permuted rows": make.normal(pairs, sizes.latent),
        "combined rows": make.normal(sizes.tokens, sizes.latent),
    }
    return make.case(inputs, forward, d_outputs, reads=1)


def _router(make: _InputFactory, sizes: KernelSizes) -> Case:
    """Returns the router's case, whose counts must match exactly, so rounding must not move a value to another bin.

    Scores and biases are multiples of 1/256. With biases from 0 to 9/256 the histogram spans 521/256, and since 521 is
    prime, no such multiple lies near an edge between two bins.
    """
    scores = make.integers(1, 256, sizes.tokens, sizes.experts) / 256
    bias = make.integers(0, 10, sizes.experts) / 256
    bias[0] = 0
    bias[-1] = 9 / 256

    def run(functions: BackendFunctions) -> Tensors:
        load = bias.new_zeros(sizes.experts, dtype=torch.long)
        histogram = bias.new_zeros(sizes.experts, sizes.bins, dtype=torch.int)
        ids = functions["choose_experts"](scores, bias, sizes.chosen, load, histogram)
        return {"the choice": ids, "the load": load, "the histogram": histogram}

    # The ids are int64, and the int32 histogram is read and written.
    return Case(run, 0, scores.nbytes + 8 * sizes.tokens * sizes.chosen + 8 * sizes.experts * sizes.bins)


def _loss(make: _InputFactory, sizes: KernelSizes) -> Case:
    tokens = sizes.rows * sizes.length
    targets = make.integers(0, sizes.vocabulary, tokens)
    targets[1::7] = -1  # Some targets are ignored.
    weights = (targets >= 0) / tokens

    def forward(functions: BackendFunctions, hidden: Tensor, head: Tensor) -> Tensors:
        total, losses = functions["linear_cross_entropy"](hidden, head, targets, weights, VocabShard())
        return {"total": total, "loss of a token": losses}

    inputs = {
        "hidden": make.normal(tokens, sizes.hidden),
        "head": make.normal(sizes.vocabulary, sizes.hidden, scale=sizes.hidden**-0.5),
    }
    return make.case(
        inputs, forward, {"total": weights.new_full((), 0.5)}, 6 * tokens * sizes.hidden * sizes.vocabulary
    )


def _quantize(make: _InputFactory, sizes: KernelSizes) -> Case:
    """Returns the quantizer's case. Its results are viewed as integers, since the backends must agree bit for bit."""
    width = max(sizes.expert_width // GROUP, 1) * GROUP
    x = make.normal(sizes.tokens * sizes.chosen, width)
    weight = make.normal(sizes.latent, width, scale=0.02, wide=True)
    # Bytes of every value, except that the scales stay near 1.
    packed = make.normal(sizes.latent, width // GROUP * PACKED_GROUP_BYTES, scale=1000, wide=True).int().to(torch.uint8)
    packed[:, width // 2 :] = packed[:, width // 2 :] % 16 + 120

    def run(functions: BackendFunctions) -> Tensors:
        rounded = {"the MXFP8": functions["round_to_mx"](x, E4M3), "the MXFP4": functions["round_to_mx"](weight, E2M1)}
        rounded["the unpacked MXFP4"] = functions["unpack_mxfp4"](packed, x.dtype)
        return {name: y.view(torch.int16) for name, y in rounded.items()}

    return Case(run, 0, 2 * (x.nbytes + weight.nbytes) + packed.nbytes + weight.numel() * x.element_size())


def _rms_norm(make: _InputFactory, sizes: KernelSizes) -> Case:
    shape = sizes.tokens, sizes.latent
    return make.case(
        {"x": make.normal(*shape, scale=3), "weight": make.normal(sizes.latent, scale=0.2, mean=1)},
        lambda functions, *x: {"output": functions["rms_norm"](*x, sizes.eps)},
        {"output": make.normal(*shape)},
    )


def _fp8(make: _InputFactory, sizes: KernelSizes) -> Case:
    """Returns the case of FP8 storage. Its results are viewed as integers, since backends must agree bit for bit."""
    x = make.normal(sizes.tokens * sizes.hidden + 16)  # The last block is incomplete.

    def run(functions: BackendFunctions) -> Tensors:
        values, scales = functions["to_fp8"](x)
        restored = functions["from_fp8"](values, scales, len(x))
        results = {"the values": values, "the scales": scales, "the restored tensor": restored}
        return {name: y.view(torch.int16) for name, y in results.items()}

    return Case(run, 0, 2 * (x.nbytes + len(x)))


def _uneven_loads(make: _InputFactory, sizes: KernelSizes) -> tuple[Tensor, int]:
    """Returns the rows of each of a few experts, and their sum. The first of several has none."""
    experts = min(sizes.local_experts, _MOST_EXPERTS)
    pairs = max(sizes.tokens * sizes.chosen * experts // sizes.local_experts, 1)
    ends = [pairs * expert // (experts - 1) - expert % 2 for expert in range(experts - 1)] + [pairs]
    ends = [max(end, 0) for end in ends]
    return torch.tensor(ends).diff(prepend=torch.tensor([0])).to(make.device), pairs


def _input_gradient(make: _InputFactory, sizes: KernelSizes) -> Case:
    counts, pairs = _uneven_loads(make, sizes)
    first_term = make.normal(pairs, sizes.latent)
    d_y = make.normal(pairs, sizes.expert_width)
    weight = make.normal(len(counts), sizes.expert_width, sizes.latent, scale=sizes.expert_width**-0.5)

    def run(functions: BackendFunctions) -> Tensors:
        total = first_term.clone()
        functions["add_grouped_input_gradient"](total, d_y, weight, counts)
        return {"the sum": total}

    # The sum is copied, and then read and written again.
    return Case(run, 2 * d_y.numel() * sizes.latent, d_y.nbytes + weight.nbytes + 4 * first_term.nbytes)


def _weight_gradient(make: _InputFactory, sizes: KernelSizes) -> Case:
    """Returns the case of two micro-batches."""
    counts, pairs = _uneven_loads(make, sizes)
    x = make.normal(pairs, sizes.latent)
    d_y = make.normal(pairs, sizes.expert_width)
    shape = len(counts), sizes.expert_width, sizes.latent

    def run(functions: BackendFunctions) -> Tensors:
        total = torch.full(shape, torch.nan, device=make.device)
        for accumulate in (False, True):
            functions["add_grouped_weight_gradient"](total, x, d_y, counts, accumulate)
        return {"the sum": total}

    # The float32 sum is written, read and written again.
    return Case(run, 4 * d_y.numel() * sizes.latent, 2 * (x.nbytes + d_y.nbytes) + 12 * math.prod(shape))


_CASES = {
    "kda": _kda,
    "residuals": _residuals,
    "attention": _attention,
    "convolution": _convolution,
    "gated_norm": _gated_norm,
    "situ_glu": _situ_glu,
    "permute": _permute,
    "router": _router,
    "loss": _loss,
    "quantise": _quantize,
    "rms_norm": _rms_norm,
    "fp8": _fp8,
    "weight_gradient": _weight_gradient,
    "situ_glu_fp8": _situ_glu_fp8,
    "input_gradient": _input_gradient,
}


def make_case(operator: str, sizes: KernelSizes, device: torch.device) -> Case:
    """Returns the test case of `operator`, with its inputs allocated on `device`."""
    return _CASES[operator](_InputFactory(sizes, device), sizes)
