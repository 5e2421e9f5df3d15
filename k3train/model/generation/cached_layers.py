"""KDA's and MLA's inner steps over a cache. The rest of a layer works token by token, so it is the training code.

The inner steps are the ones that read earlier tokens: KDA's convolution and recurrence, and MLA's attention.
Speculative tokens may yet be rejected, so KDA's cache is updated for them only later, by the `_commit` functions.
"""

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
from k3train.model.kda import KDA, Decay, InnerKDA, KDACore
from k3train.model.mla import InnerAttention

_MAX_SCORES = 1 << 24  # The most attention scores that exist at once.


class PackedChunks(Documents):
    """Describes one packed row of tokens that holds the `batches` one after another.

    It takes the place of `Documents`, which is how the cache reaches the layers' inner steps.
    """

    def __init__(self, cache: Cache, batches: Sequence[CacheRows]) -> None:
        super().__init__(torch.empty(1, 0, dtype=torch.long), cache.device)
        self.cache = cache
        self.batches = batches

    def split(self, *tensors: Tensor) -> Iterator[tuple[CacheRows, list[Tensor]]]:
        """Yields each batch with its part of each of `tensors` [1, N, ...], as [rows, tokens, ...]."""
        start = 0
        for rows in self.batches:
            stop = start + rows.shape[0] * rows.shape[1]
            yield rows, [x[0, start:stop].unflatten(0, rows.shape) for x in tensors]
            start = stop


def _pack(parts: list[Tensor]) -> Tensor:
    """The inverse of `PackedChunks.split`, for one tensor."""
    flat = [part.flatten(0, 1) for part in parts]
    return (flat[0] if len(flat) == 1 else torch.cat(flat))[None]


def _commit_history(history: Tensor, slots: Tensor, window: Tensor, kept: Tensor) -> None:
    """Sets each row's convolution history to the inputs that end with its last kept token."""
    last = kept[:, None] + torch.arange(history.shape[1], device=kept.device)
    history[slots] = window.take_along_dim(last[..., None], 1)


def _commit_state(states: Tensor, slots: Tensor, parts: list[Tensor], decay: Decay, kept: Tensor) -> None:
    """Advances each row's KDA state by its `kept` tokens, by running the scan on its inputs `parts` again.

    Those inputs are far smaller than a state for each token would be. With both gates at −∞, a rejected token neither
    decays the state nor writes to it.
    """
    q, k, v, forget, write = parts
    rejected = (torch.arange(q.shape[1], device=kept.device) >= kept[:, None])[..., None]
    forget = forget.masked_fill(rejected[..., None], -torch.inf)
    write = write.masked_fill(rejected, -torch.inf)
    states[slots] = ops.gated_kda(q, k, v, forget, write, *decay, None, states[slots])[1]


class _CachedKDA(InnerKDA):
    """KDA's convolution and recurrence, continued from the cached history and state."""

    def __init__(self, layer: str) -> None:
        self._layer = layer

    def convolve(self, inputs: list[Tensor], weights: list[Tensor], documents: Documents) -> list[Tensor]:
        assert isinstance(documents, PackedChunks)
        history = documents.cache[f"{self._layer}.history"]
        taps = torch.cat(weights)
        outputs = []
        for rows, (x,) in documents.split(torch.cat(inputs, -1)):
            window = torch.cat([history[rows.slots], x], 1)
            if rows.speculative:
                rows.pending_commits.append(partial(_commit_history, history, rows.slots, window))
            else:
                history[rows.slots] = window[:, x.shape[1] :]
            one_document = Documents(torch.arange(window.shape[1]).repeat(len(window), 1), x.device)
            outputs.append(ops.short_convolution(window, taps, one_document)[:, history.shape[1] :])
        return list(_pack(outputs).chunk(len(inputs), -1))

    def scan(
        self, q: Tensor, k: Tensor, v: Tensor, forget: Tensor, write: Tensor, decay: Decay, documents: Documents
    ) -> Tensor:
        assert isinstance(documents, PackedChunks)
        states = documents.cache[f"{self._layer}.state"]
        outputs = []
        for rows, parts in documents.split(q, k, v, forget, write):
            one_token = rows.shape[1] == 1
            # Decoding takes a single step of the recurrence, and longer chunks use the training kernel.
            advance: Callable[..., Any] = gated_kda_step if one_token else partial(ops.gated_kda, documents=None)
            output, state = advance(*parts, *decay, initial_state=states[rows.slots])
            if rows.speculative:
                rows.pending_commits.append(partial(_commit_state, states, rows.slots, parts, decay))
            else:
                states[rows.slots] = state
            outputs.append(output)
        return _pack(outputs)


class _CachedAttention(InnerAttention):
    """MLA's attention to the cached latents.

    No key or value is ever made: the expansion is folded into the queries, and applied to the attended latent.
    """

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
        for rows, (queries, new) in documents.split(widen(folded) * q.shape[-1] ** -0.5, latent):
            pages.flatten(0, 1)[rows.write_indices] = new
            attended.append(self._attend(queries, pages, rows))
        return torch.einsum("bthr,hvr->bthv", _pack(attended).to(q.dtype), to_values)

    def _attend(self, queries: Tensor, pages: Tensor, rows: CacheRows) -> Tensor:
        """Attends to a few pages at a time by an online softmax, so a long sequence needs little but its cache."""
        by_row = queries.flatten(1, 2)
        last_seen = rows.positions.repeat_interleave(queries.shape[2], 1)[..., None]
        pages_per_pass = max(1, _MAX_SCORES // (len(by_row) * max(by_row.shape[1:]) * PAGE))
        output = by_row.new_zeros(*by_row.shape[:2], self.latent_widths[0])
        largest = torch.full_like(output[..., :1], -torch.inf)
        total = torch.zeros_like(output[..., :1])
        for first in range(0, rows.page_table.shape[1], pages_per_pass):
            latents = widen(pages[rows.page_table[:, first : first + pages_per_pass]].flatten(1, 2))
            positions = torch.arange(first * PAGE, first * PAGE + latents.shape[1], device=pages.device)
            scores = (by_row @ latents.mT).masked_fill_(positions > last_seen, -torch.inf)
            # Every query sees position 0, so this is finite from the first pages on.
            before = largest
            largest = torch.maximum(largest, scores.amax(-1, keepdim=True))
            rescale = (before - largest).exp_()
            weights = scores.sub_(largest).exp_()
            total.mul_(rescale).add_(weights.sum(-1, keepdim=True))
            output.mul_(rescale).baddbmm_(weights, latents[..., : output.shape[-1]])
        return output.div_(total).unflatten(1, queries.shape[1:3])


class CachedMixers:
    """The cached inner steps for all of a model's KDA and MLA layers."""

    def __init__(self, model: K3) -> None:
        self._recurrences: dict[KDACore, InnerKDA] = {}
        self._attentions: dict[Any, InnerAttention] = {}
        for name, layer in model.layers.items():
            mixer = layer.self_attn
            if isinstance(mixer, KDA):
                self._recurrences[mixer.core] = _CachedKDA(name)
            else:
                self._attentions[mixer] = _CachedAttention(model, name)
        if model.mtp is not None:
            self._attentions[model.mtp.layer.self_attn] = _CachedAttention(model, DRAFT)

    def _swap(self) -> None:
        """Exchanges the layers' inner steps with the ones held here."""
        for core in self._recurrences:
            core.recurrence, self._recurrences[core] = self._recurrences[core], core.recurrence
        for mla in self._attentions:
            mla.attend, self._attentions[mla] = self._attentions[mla], mla.attend

    @contextmanager
    def installed(self) -> Iterator[None]:
        """A context in which the model's layers use the cache."""
        self._swap()
        try:
            yield
        finally:
            self._swap()
