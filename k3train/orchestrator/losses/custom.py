"""Applies a user's `Loss` to the LM head, a chunk of tokens at a time, so that all logits never exist at once."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from k3train.config import Config
from k3train.errors import InputError
from k3train.kernels.cpu import linear
from k3train.kernels.precision import widen
from k3train.kernels.reference.loss import LogitsChunk, VocabShard
from k3train.orchestrator.losses.base import Loss
from k3train.plugins import build_plugin, describe_error
from k3train.rundir.metrics_records import RESERVED_KEYS

# The metric that has the mean of the user's loss. The metric ``loss`` stays cross-entropy.
_TOTAL = "total_loss"
# Metrics of every step, which the loss must not replace.
_TAKEN_NAMES = {
    *RESERVED_KEYS,
    *(_TOTAL, "loss", "mtp_loss", "step"),
    *("tokens", "tokens_seen", "tokens_per_second", "seconds", "flops", "positions", "batch_hash", "grad_norm", "lr"),
}
# A loss and its backward pass hold a few tensors of a chunk's size, so chunks are smaller than cross-entropy's.
_TENSORS_PER_CHUNK = 4


class CustomLoss:
    """A user's `Loss`, with the names of its metrics. `name` is its class, for messages.

    It calls the loss once on made-up logits. That shows mistakes at once, and gives every pipeline stage the metrics'
    names.
    """

    def __init__(self, name: str, loss: Loss, vocab_size: int, device: torch.device) -> None:
        self._setting = f"train.loss={name}"
        self._loss = loss
        self.vocab_size = vocab_size
        logits = torch.zeros(2, vocab_size, device=device, requires_grad=True)
        try:
            result = loss(logits, torch.zeros(2, dtype=torch.long, device=device))
        except Exception as error:
            raise InputError(f"{self._setting} fails on two tokens: {describe_error(error)}") from None
        self.metric_names = list(self._by_name(result, 2))

    def _by_name(self, result: Any, tokens: int) -> dict[str, Tensor]:
        """Checks what the loss has returned, and returns the loss and its metrics by name."""
        losses, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(metrics, dict):
            raise InputError(f"{self._setting} must return its metrics as a dict, not as a {type(metrics).__name__}")
        for name in metrics:
            if name in _TAKEN_NAMES or not isinstance(name, str):
                raise InputError(f"{self._setting} cannot call a metric {name!r}. Choose a name of your own.")
        values = {_TOTAL: losses} | metrics
        for name, value in values.items():
            if not (isinstance(value, Tensor) and value.shape == (tokens,)):
                what = "its loss" if name == _TOTAL else f"its metric {name}"
                found = f"the shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
                raise InputError(
                    f"{self._setting} must return {what} as one value for each token, here [{tokens}], and returned "
                    f"{found}. k3train takes the mean itself, so use reduction='none'."
                )
        if not losses.requires_grad:
            raise InputError(f"{self._setting} returns a loss that has no gradient with respect to the logits")
        return values

    def of_chunk(self, logits: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the gradient of Σ weight·loss by the logits, and each token's metrics as [metrics, tokens]."""
        # These hooks do nothing but override any outer saved-tensor hooks, which would quantize or offload the
        # activations of this short-lived graph.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            logits = logits.detach().requires_grad_()
            values = self._by_name(self._loss(logits, targets), len(targets))
            if values.keys() != set(self.metric_names):
                raise InputError(
                    f"{self._setting} must return the same metrics in every call, and returned "
                    f"{sorted(values)} after {sorted(self.metric_names)}"
                )
            (d_logits,) = torch.autograd.grad(values[_TOTAL], logits, weights.to(values[_TOTAL].dtype))
        return d_logits, torch.stack([values[name].detach().to(weights.dtype) for name in self.metric_names])

    def through_head(
        self, hidden: Tensor, head: Tensor, share: VocabShard, positions: Tensor, targets: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns Σ weight·loss, and without a gradient [1 + metrics, positions]: cross-entropy, then the metrics.

        `hidden` is [tokens, d]. `head` [vocabulary, d] is this rank's tensor-parallel part of the LM head, which
        `share` describes. Only the tokens at `positions` count, and `targets` and `weights` have an entry for each.
        """
        return _HeadAndLoss.apply(hidden, head, share, positions, targets, weights, self)


class _HeadAndLoss(torch.autograd.Function):
    """Takes each chunk's gradients in the forward pass, while its logits exist, as `LinearCrossEntropy` does.

    Under tensor parallelism every rank gathers the chunk's whole logits, and keeps its own columns of their gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        share: VocabShard,
        positions: Tensor,
        targets: Tensor,
        weights: Tensor,
        loss: CustomLoss,
    ) -> tuple[Tensor, Tensor]:
        values = weights.new_empty(1 + len(loss.metric_names), len(positions))
        d_hidden = torch.zeros_like(hidden)
        d_head = torch.zeros_like(head, dtype=weights.dtype) if ctx.needs_input_grad[1] else None
        rows = max(1, LogitsChunk.rows(loss.vocab_size) // _TENSORS_PER_CHUNK)
        for start in range(0, len(positions), rows):
            chunk = slice(start, start + rows)
            inputs = hidden[positions[chunk]]
            # [ranks, rows, vocabulary / ranks] -> [rows, vocabulary]
            logits = widen(share.gather(linear(inputs, head)).transpose(0, 1).flatten(1))
            values[0, chunk] = logits.logsumexp(1) - logits.gather(1, targets[chunk, None])[:, 0]
            d_logits, values[1:, chunk] = loss.of_chunk(logits, targets[chunk], weights[chunk])
            d_logits = d_logits[:, share.first : share.first + len(head)].to(hidden.dtype).contiguous()
            d_hidden[positions[chunk]] = linear(d_logits, head.T)
            if d_head is not None:
                d_head += d_logits.T @ inputs
            del logits, d_logits  # Free them before the next chunk's are allocated.
        ctx.save_for_backward(d_hidden, None if d_head is None else d_head.to(head.dtype))
        ctx.mark_non_differentiable(values)
        return values[1] @ weights, values

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_head = ctx.saved_tensors
        return d_hidden * d_total, None if d_head is None else d_head * d_total, None, None, None, None, None


def build_custom_loss(config: Config, device: torch.device) -> CustomLoss | None:
    """Builds ``train.loss``, if the config has one."""
    plugin = config.train.loss
    if plugin is None:
        return None
    loss = build_plugin("train.loss", plugin, Loss)  # type: ignore[type-abstract]
    return CustomLoss(plugin.class_name, loss, config.model.vocab_size, device)
