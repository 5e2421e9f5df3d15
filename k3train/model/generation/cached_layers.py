"""The token mixers over a cache. All else in a layer sees tokens one by one, so it is the training code as it is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from k3train.kernels.documents import Documents
from k3train.kernels.precision import widen
from k3train.kernels.reference.kda_decode import gated_kda_step
from k3train.kernels.registry import ops
from k3train.model.generation.cache import DRAFT, PAGE, Cache, CacheRows
from k3train.model.k3 import K3
from k3train.model.kda import KDA, Gate, InnerKDA
from k3train.model.mla import InnerAttention

_MOST_SCORES = 1 << 24


class PackedChunks(Documents):
    """One row of tokens that holds the `batches` one after another."""

    def __init__(self, cache: Cache, batches: Sequence[CacheRows]) -> None:
        super().__init__(torch.empty(1, 0, dtype=torch.long), cache.device)
        self.cache = cache
        self.batches = batches

    def apart(self, *tensors: Tensor) -> Iterator[tuple[CacheRows, list[Tensor]]]:
        """Each batch with its part of `tensors` [1, N, ...], as [rows, tokens, ...]."""
        start = 0
        for rows in self.batches:
            stop = start + rows.shape[0] * rows.shape[1]
            yield rows, [x[0, start:stop].unflatten(0, rows.shape) for x in tensors]
            start = stop


def _joined(parts: list[Tensor]) -> Tensor:
    flat = [part.flatten(0, 1) for part in parts]
    return (flat[0] if len(flat) == 1 else torch.cat(flat))[None]


def _keep_history(history: Tensor, slots: Tensor, window: Tensor, kept: Tensor) -> None:
    last = kept[:, None] + torch.arange(history.shape[1], device=kept.device)
    history[slots] = window.take_along_dim(last[..., None], 1)


def _keep_state(states: Tensor, slots: Tensor, parts: list[Tensor], gate: Gate, kept: Tensor) -> None:
    """From the state before the trial, and the inputs of its scan, which are far smaller than a state for each token.

    With both gates at −∞, a rejected token neither decays the state nor writes to it.
    """
    q, k, v, forget, write = parts
    rejected = (torch.arange(q.shape[1], device=kept.device) >= kept[:, None])[..., None]
    forget = forget.masked_fill(rejected[..., None], -torch.inf)
    write = write.masked_fill(rejected, -torch.inf)
    states[slots] = ops.gated_kda(q, k, v, forget, write, *gate, None, states[slots])[1]


class _CachedRecurrence(InnerKDA):
    def __init__(self, layer: str) -> None:
        self._layer = layer

    def convolve(self, inputs: list[Tensor], weights: list[Tensor], documents: Documents) -> list[Tensor]:
        assert isinstance(documents, PackedChunks)
        history = documents.cache[f"{self._layer}.history"]
        taps = torch.cat(weights)
        outputs = []
        for rows, (x,) in documents.apart(torch.cat(inputs, -1)):
            window = torch.cat([history[rows.slots], x], 1)
            if rows.on_trial:
                rows.pending.append(partial(_keep_history, history, rows.slots, window))
            else:
                history[rows.slots] = window[:, x.shape[1] :]
            unbroken = Documents(torch.arange(window.shape[1]).repeat(len(window), 1), x.device)
            outputs.append(ops.short_convolution(window, taps, unbroken)[:, history.shape[1] :])
        return list(_joined(outputs).chunk(len(inputs), -1))

    def scan(
        self, q: Tensor, k: Tensor, v: Tensor, forget: Tensor, write: Tensor, gate: Gate, documents: Documents
    ) -> Tensor:
        assert isinstance(documents, PackedChunks)
        states = documents.cache[f"{self._layer}.state"]
        outputs = []
        for rows, parts in documents.apart(q, k, v, forget, write):
            one_token = rows.shape[1] == 1
            advance: Callable[..., Any] = gated_kda_step if one_token else partial(ops.gated_kda, documents=None)
            output, state = advance(*parts, *gate, initial_state=states[rows.slots])
            if rows.on_trial:
                rows.pending.append(partial(_keep_state, states, rows.slots, parts, gate))
            else:
                states[rows.slots] = state
            outputs.append(output)
        return _joined(outputs)


class _CachedAttend(InnerAttention):
    """No key or value is ever made. The expansion is folded into the queries, and applied to the attended latent."""

    def __init__(self, model: K3, layer: str) -> None:
        super().__init__(model.config)
        self._layer = layer

    def __call__(
        self, q: Tensor, latent: Tensor, expansion: Tensor, documents: Documents, peak: Tensor | None
    ) -> Tensor:
        assert isinstance(documents, PackedChunks)
        pages = documents.cache[f"{self._layer}.latent"]
        folded, to_values = self.fold(q, expansion)
        attended = []
        for rows, (queries, new) in documents.apart(widen(folded) * q.shape[-1] ** -0.5, latent):
            pages.flatten(0, 1)[rows.writes] = new
            attended.append(self._attend(queries, pages, rows))
        return torch.einsum("bthr,hvr->bthv", _joined(attended).to(q.dtype), to_values)

    def _attend(self, queries: Tensor, pages: Tensor, rows: CacheRows) -> Tensor:
        """A few pages at a time, so that a long sequence needs no more memory than its cache."""
        by_row = queries.flatten(1, 2)
        last_seen = rows.positions.repeat_interleave(queries.shape[2], 1)[..., None]
        at_once = max(1, _MOST_SCORES // (len(by_row) * max(by_row.shape[1:]) * PAGE))
        output = by_row.new_zeros(*by_row.shape[:2], self.latent_widths[0])
        largest = torch.full_like(output[..., :1], -torch.inf)
        total = torch.zeros_like(output[..., :1])
        for first in range(0, rows.table.shape[1], at_once):
            latents = widen(pages[rows.table[:, first : first + at_once]].flatten(1, 2))
            positions = torch.arange(first * PAGE, first * PAGE + latents.shape[1], device=pages.device)
            scores = (by_row @ latents.mT).masked_fill_(positions > last_seen, -torch.inf)
            # Every query sees position 0, so this is finite from the first pages on.
            before = largest
            largest = torch.maximum(largest, scores.amax(-1, keepdim=True))
            shrink = (before - largest).exp_()
            weights = scores.sub_(largest).exp_()
            total.mul_(shrink).add_(weights.sum(-1, keepdim=True))
            output.mul_(shrink).baddbmm_(weights, latents[..., : output.shape[-1]])
        return output.div_(total).unflatten(1, queries.shape[1:3])


class CachedMixers:
    def __init__(self, model: K3) -> None:
        self._seams: list[tuple[Any, str, Any]] = []
        for name, layer in model.layers.items():
            if isinstance(mixer := layer.self_attn, KDA):
                self._seams.append((mixer.core, "recurrence", _CachedRecurrence(name)))
            else:
                self._seams.append((mixer, "attend", _CachedAttend(model, name)))
        if model.mtp is not None:
            self._seams.append((model.mtp.layer.self_attn, "attend", _CachedAttend(model, DRAFT)))

    def _swap(self) -> None:
        for index, (owner, name, other) in enumerate(self._seams):
            self._seams[index] = (owner, name, vars(owner)[name])
            vars(owner)[name] = other

    @contextmanager
    def in_place(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()
