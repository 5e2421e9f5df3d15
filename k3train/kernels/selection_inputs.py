"""Each operator's forward and backward pass on random inputs of given sizes, in whichever form it is handed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from k3train.kernels.documents import Documents
from k3train.kernels.reference.experts import inverse_permutation
from k3train.kernels.reference.loss import VocabShard
from k3train.kernels.reference.quantize import E2M1, E4M3, GROUP

Form = Mapping[str, Callable[..., Any]]
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class KernelSizes:
    """What one rank computes at a time."""

    dtype: str
    rows: int
    length: int  # Of a row, as a sublayer sees it.
    attended: int  # Of a row, as attention sees it.
    tokens: int  # Between sublayers, and in the MoE.
    hidden: int
    sources: int
    eps: float
    kda_heads: int
    kda_width: int
    taps: int
    lower_bound: float
    segments: bool  # Whether a row is two segments that continue from other ranks, which KDA summarises.
    heads: int
    key_width: int
    value_width: int
    blocks: bool  # Whether attention goes a block of keys at a time.
    experts: int
    chosen: int
    bins: int
    latent: int
    expert_width: int
    dense_width: int
    caps: tuple[float, float]
    vocabulary: int
    packed: bool = True
    routed: bool = True

    def within(self, tokens: int) -> KernelSizes:
        length = min(self.length, tokens)
        attended = min(self.attended, tokens)
        rows = min(self.rows, tokens // max(length, attended))
        return replace(self, rows=rows, length=length, attended=attended, tokens=min(self.tokens, tokens))

    def variants(self, operator: str) -> list[KernelSizes]:
        """These sizes, and the other way in which a run calls the operator."""
        if operator in ("kda", "convolution", "attention"):
            return [self, replace(self, packed=not self.packed)]
        if operator == "situ_glu":
            return [self, replace(self, routed=not self.routed)]
        return [self, replace(self, sources=2)] if operator == "residuals" and self.sources > 2 else [self]


@dataclass(frozen=True)
class Case:
    """`run` gives all outputs and gradients. No form can multiply or move less than is counted here."""

    run: Callable[[Form], Tensors]
    operations: float
    bytes: int


class _Maker:
    """It has a generator of its own, so every form and every rank gets the same inputs."""

    def __init__(self, sizes: KernelSizes, device: torch.device) -> None:
        self.sizes = sizes
        self.device = device
        self.dtype = getattr(torch, sizes.dtype)
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0, mean: float = 0.0, wide: bool = False) -> Tensor:
        empty = torch.empty(shape, dtype=torch.float32 if wide else self.dtype, device=self.device)
        return empty.normal_(mean, scale, generator=self._generator)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator, device=self.device)

    def documents(self, rows: int, length: int, continuing: bool = False) -> Documents:
        """Each row has other edges, off the edges of tiles, and a document of one token."""
        starts = torch.zeros(rows, length + 1, dtype=torch.bool)
        for row in range(rows * self.sizes.packed):
            starts[row, [(edge + 3 * row) % length + 1 for edge in (length // 9, length // 9 + 1, length // 3 + 1)]] = 1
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
        """`forward` takes a form and the `inputs`, which the two passes read `reads` times between them."""
        leaves = [x.requires_grad_() for x in inputs.values()]

        def run(form: Form) -> Tensors:
            with torch.enable_grad():
                outputs = forward(form, *leaves)
                gradients = torch.autograd.grad([outputs[name] for name in d_outputs], leaves, list(d_outputs.values()))
            by_name = {f"the gradient of {name}": d for name, d in zip(inputs, gradients, strict=True)}
            return {f"the {name}": y.detach() for name, y in outputs.items()} | by_name

        moved = (reads + 1) * sum(x.nbytes for x in leaves) + 2 * sum(y.nbytes for y in d_outputs.values())
        return Case(run, operations, moved)


def _kda(make: _Maker, s: KernelSizes) -> Case:
    heads = s.kda_heads
    width = s.kda_width
    rows, length, values = (2 * s.rows, s.length // 2, 2 * width) if s.segments else (s.rows, s.length, width)
    tokens = (rows, length, heads)
    documents = make.documents(rows, length, s.segments)
    inputs = {
        "q": make.normal(*tokens, width),
        "k": make.normal(*tokens, width),
        "v": make.normal(*tokens, values),
        "forget": make.normal(*tokens, width),
        "write": make.normal(*tokens),
        # From almost no decay, without which a leak between documents would fade unseen, to the strongest.
        "dt_bias": make.normal(heads, width, scale=4, mean=-4, wide=True),
        "A_log": make.normal(heads, scale=0.3, wide=True),
    }
    d_outputs = {"output": make.normal(*tokens, values)}
    if s.segments:
        inputs["the entering state"] = make.normal(rows, heads, width, values, wide=True)
        d_outputs["last state"] = make.normal(rows, heads, width, values, scale=width**-0.5, wide=True)

    def forward(form: Form, *x: Tensor) -> Tensors:
        output, state = form["gated_kda"](*x[:7], s.lower_bound, documents, *x[7:])
        return {"output": output, "last state": state}

    return make.case(inputs, forward, d_outputs, 18 * width * values * s.rows * s.length * heads)


def _residuals(make: _Maker, s: KernelSizes) -> Case:
    shape = 1, s.tokens, s.hidden
    inputs = {
        "query": make.normal(s.hidden, scale=s.hidden**-0.5, wide=True),
        "weight": make.normal(s.hidden, scale=0.2, mean=1),
    } | {f"source {index}": make.normal(*shape, scale=1 + index / 2) for index in range(s.sources)}
    return make.case(
        inputs,
        lambda form, query, weight, *sources: {"output": form["mix_and_norm"](sources, query, weight, s.eps)},
        {"output": make.normal(*shape)},
    )


def _attention(make: _Maker, s: KernelSizes) -> Case:
    tokens = (s.rows, s.attended, s.heads)
    documents = make.documents(s.rows, s.attended)
    q = make.normal(*tokens, s.key_width)
    k = make.normal(*tokens, s.key_width)
    v = make.normal(*tokens, s.value_width)
    d_output = make.normal(*tokens, s.value_width)
    per_pair = 6 * s.heads * (s.key_width + s.value_width)

    def whole(form: Form, *qkv: Tensor) -> Tensors:
        peak = torch.full((s.heads,), -torch.inf, device=make.device)
        return {"output": form["causal_attention"](*qkv, documents, peak), "largest score": peak}

    def block(form: Form) -> Tensors:
        """The first row's queries against its keys, less a few of each so that the diagonal is shifted."""
        shift = s.attended // 16
        arguments = q[0, shift:], k[0], v[0], documents.device_offsets[0, shift:], shift
        output, log_sum_exp, largest = form["block_attention"](*arguments)
        along = torch.linalg.vecdot(d_output[0, shift:].float(), output.float()).T
        gradients = form["block_attention_backward"](*arguments, d_output[0, shift:], log_sum_exp, along)
        by_name = {f"the gradient of {name}": d for name, d in zip("qkv", gradients, strict=True)}
        return {"the output": output, "the log-sum-exp": log_sum_exp, "the largest score": largest} | by_name

    if s.blocks:
        pairs = int((documents.offsets[0, s.attended // 16 :] + 1).sum())
        return Case(block, per_pair * pairs, 6 * q[0].nbytes + 5 * v[0].nbytes)
    pairs = int((documents.offsets + 1).sum())
    return make.case({"q": q, "k": k, "v": v}, whole, {"output": d_output}, per_pair * pairs)


def _convolution(make: _Maker, s: KernelSizes) -> Case:
    rows, length = (2 * s.rows, s.length // 2 + s.taps - 1) if s.segments else (s.rows, s.length)
    shape = (rows, length, s.kda_heads * s.kda_width)
    documents = make.documents(rows, length)
    return make.case(
        {"x": make.normal(*shape), "weight": make.normal(shape[-1], s.taps, scale=0.5, wide=True)},
        lambda form, x, weight: {"output": form["short_convolution"](x, weight, documents)},
        {"output": make.normal(*shape)},
    )


def _gated_norm(make: _Maker, s: KernelSizes) -> Case:
    shape = s.rows, s.length, s.kda_heads, s.kda_width
    weight = make.normal(s.kda_width, scale=0.2, mean=1, wide=True)
    return make.case(
        {"x": make.normal(*shape), "weight": weight, "gate": make.normal(*shape)},
        lambda form, *x: {"output": form["gated_rms_norm"](*x, s.eps)},
        {"output": make.normal(*shape)},
    )


def _situ_glu(make: _Maker, s: KernelSizes) -> Case:
    shape = (s.tokens * s.chosen, s.expert_width) if s.routed else (s.rows, s.length, s.dense_width)
    inputs = {"gate": make.normal(*shape, scale=s.caps[0]), "up": make.normal(*shape, scale=s.caps[1] / 2)}
    if s.routed:
        inputs["weights"] = make.normal(shape[0], wide=True).sigmoid()
    return make.case(
        inputs,
        lambda form, gate, up, *weights: {"output": form["situ_glu"](gate, up, *s.caps, *weights)},
        {"output": make.normal(*shape)},
    )


def _permute(make: _Maker, s: KernelSizes) -> Case:
    pairs = s.tokens * s.chosen
    order = make.integers(0, s.experts, pairs).argsort(stable=True)
    inverse = inverse_permutation(order)

    def forward(form: Form, x: Tensor, outputs: Tensor) -> Tensors:
        return {
            "permuted rows": form["permute"](x, order, inverse),
            "combined rows": form["combine"](outputs, order, inverse, s.chosen),
        }

    inputs = {"the tokens": make.normal(s.tokens, s.latent), "the experts' output": make.normal(pairs, s.latent)}
    d_outputs = {"permuted rows": make.normal(pairs, s.latent), "combined rows": make.normal(s.tokens, s.latent)}
    return make.case(inputs, forward, d_outputs, reads=1)


def _router(make: _Maker, s: KernelSizes) -> Case:
    """The bins span a prime number of 256ths, so no margin is near an edge and the counts must agree exactly."""
    scores = make.integers(1, 256, s.tokens, s.experts) / 256
    bias = make.integers(0, 10, s.experts) / 256
    bias[0] = 0
    bias[-1] = 9 / 256

    def run(form: Form) -> Tensors:
        load = bias.new_zeros(s.experts, dtype=torch.long)
        histogram = bias.new_zeros(s.experts, s.bins, dtype=torch.int)
        ids = form["choose_experts"](scores, bias, s.chosen, load, histogram)
        return {"the choice": ids, "the load": load, "the histogram": histogram}

    return Case(run, 0, scores.nbytes + 8 * s.tokens * s.chosen + 8 * s.experts * s.bins)


def _loss(make: _Maker, s: KernelSizes) -> Case:
    tokens = s.rows * s.length
    targets = make.integers(0, s.vocabulary, tokens)
    targets[1::7] = -1
    weights = (targets >= 0) / tokens

    def forward(form: Form, hidden: Tensor, head: Tensor) -> Tensors:
        total, losses = form["linear_cross_entropy"](hidden, head, targets, weights, VocabShard())
        return {"total": total, "loss of a token": losses}

    inputs = {
        "hidden": make.normal(tokens, s.hidden),
        "head": make.normal(s.vocabulary, s.hidden, scale=s.hidden**-0.5),
    }
    return make.case(inputs, forward, {"total": weights.new_full((), 0.5)}, 6 * tokens * s.hidden * s.vocabulary)


def _quantise(make: _Maker, s: KernelSizes) -> Case:
    """As bits, since the forms must agree exactly."""
    width = max(s.expert_width // GROUP, 1) * GROUP
    x = make.normal(s.tokens * s.chosen, width)
    weight = make.normal(s.latent, width, scale=0.02, wide=True)

    def run(form: Form) -> Tensors:
        rounded = {"the MXFP8": form["round_to_mx"](x, E4M3), "the MXFP4": form["round_to_mx"](weight, E2M1)}
        return {name: y.view(torch.int16) for name, y in rounded.items()}

    return Case(run, 0, 2 * (x.nbytes + weight.nbytes))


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
    "quantise": _quantise,
}


def make_case(operator: str, sizes: KernelSizes, device: torch.device) -> Case:
    return _CASES[operator](_Maker(sizes, device), sizes)
