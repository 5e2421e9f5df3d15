"""Tensor parallelism with sequence parallelism.

Between sublayers each rank has its own share of the tokens. A cut sublayer gathers all tokens, computes its own
heads, channels or vocabulary, and the ranks' outputs are summed and split by token again. `cuts.py` cuts the weights.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from k3train.kernels.reference.loss import VocabShard
from k3train.model.backbone import LMHead
from k3train.model.kda import KDA
from k3train.model.layers import Embedding, FeedForward
from k3train.model.mla import MLA
from k3train.parallel.activations.saved_tensors import derived
from k3train.parallel.group import Group


def apply_tensor_parallel(model: nn.Module, group: Group, vocab_size: int) -> None:
    share = vocab_size // group.size
    first = group.rank * share

    def gather(x: Tensor) -> Tensor:
        return group.stack(x).movedim(0, 1).flatten(1, 2)

    def on_all_tokens(forward: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, *rest: forward(derived("elementwise", gather(x), gather, x), *rest)

    def summed_and_split(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *args: group.sum_and_split(forward(*args).unflatten(1, (group.size, -1)).movedim(1, 0))

    for module in model.modules():
        if isinstance(module, KDA | MLA | FeedForward):
            vars(module)["forward"] = summed_and_split(on_all_tokens(module.forward))
        elif isinstance(module, Embedding):
            module.lookup = _share_lookup(first, share)
            vars(module)["forward"] = summed_and_split(module.forward)
        elif isinstance(module, LMHead):
            module.share = VocabShard(first, group.stack)
            vars(module)["forward"] = on_all_tokens(module.forward)


def _share_lookup(first: int, share: int) -> Callable[[Tensor, Tensor], Tensor]:
    def lookup(ids: Tensor, table: Tensor) -> Tensor:
        here = (ids >= first) & (ids < first + share)
        return nn.functional.embedding((ids - first) * here, table) * here[..., None]

    return lookup
