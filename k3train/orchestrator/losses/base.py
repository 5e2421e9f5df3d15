"""The base class of a user's loss, with z-loss as an example. Importing this module does not import torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

if TYPE_CHECKING:
    from torch import Tensor


class Loss(ABC):
    """A loss for each token, in place of cross-entropy. Subclass it, and name it in ``train.loss``.

    It gets a few tokens at a time, with their logits over the whole vocabulary. Its gradients are the same in every
    parallel layout, provided that a token's loss depends on that token's row alone.
    """

    @abstractmethod
    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        """Returns each token's loss as [tokens], alone or with named metrics of that shape.

        `logits` is [tokens, vocabulary] in float32, and `targets` is [tokens]. Every token has a target. Training
        minimizes the mean loss over the global batch, and records the mean of each metric.
        """


class ZLoss(Loss):
    """Cross-entropy plus ``weight · log² Z``, where Z is the softmax's normalizer. It keeps logits from drifting."""

    def __init__(self, weight: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1e-4) -> None:
        self.weight = weight

    def __call__(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        log_z = logits.logsumexp(-1)
        cross_entropy = log_z - logits.gather(-1, targets[:, None])[:, 0]
        z_loss = self.weight * log_z.square()
        return cross_entropy + z_loss, {"z_loss": z_loss}
