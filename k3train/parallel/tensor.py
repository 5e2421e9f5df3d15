"""Tensor parallelism with sequence parallelism.

Between sublayers each rank has its own share of the tokens. A cut sublayer gathers all tokens, computes its own
heads, channels or vocabulary, and the ranks' outputs are summed and split by token again. `cuts.py` cuts the weights.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from k3train.kernels.loss import VocabularyShare
from k3train.model.backbone import Head
from k3train.model.kda import KDA
from k3train.model.layers import Embedding, FeedForward
from k3train.model.mla import MLA
from k3train.parallel.group import Group


def apply_tensor_parallel(model: nn.Module, group: Group, vocab_size: int) -> None:
    share = vocab_size // group.size
    first = group.rank * share

    def gather(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return group.stack(args[0]).movedim(0, 1).flatten(1, 2), *args[1:]

    def sum_and_split(_: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        return group.sum_and_split(output.unflatten(1, (group.size, -1)).movedim(1, 0))

    for module in model.modules():
        if isinstance(module, KDA | MLA | FeedForward):
            module.register_forward_pre_hook(gather)
            module.register_forward_hook(sum_and_split)
        elif isinstance(module, Embedding):
            module.lookup = _share_lookup(first, share)
            module.register_forward_hook(sum_and_split)
        elif isinstance(module, Head):
            module.share = VocabularyShare(first, group.stack)
            module.register_forward_pre_hook(gather)


def _share_lookup(first: int, share: int) -> Callable[[Tensor, Tensor], Tensor]:
    def lookup(ids: Tensor, table: Tensor) -> Tensor:
        here = (ids >= first) & (ids < first + share)
        return nn.functional.embedding((ids - first) * here, table) * here[..., None]

    return lookup
