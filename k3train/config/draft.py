"""The ``draft`` section."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from k3train.config.architecture import ModelConfig
from k3train.config.fields import Count, Positive, Section

MOST_DRAFT_TOKENS = 64


class DraftConfig(Section):
    """How the MTP layer is tuned into a draft model for speculative decoding."""

    tune: bool = False
    """Freezes the model, and tunes its MTP layer into a [draft](posttraining.md#the-draft). It adds that layer to a
    model without one.
    """
    unroll: Annotated[Positive, Field(le=MOST_DRAFT_TOKENS)] = 7
    """The tokens that the draft predicts in a row in training, and by default in generation. At most 64."""
    pretrain_steps: Count = 0
    """Without `model.pretrained`, this many of the first steps train the whole model. Each part has a whole
    learning-rate schedule.
    """

    def fitted(self, model: ModelConfig) -> ModelConfig:
        """Returns the model with a draft if the run tunes one, and without one if not.

        Any other training would change the features that the draft reads.
        """
        if not self.tune:
            return model.model_copy(update={"draft_blocks": ()}) if model.draft_blocks else model
        if not model.attn_res:
            raise ValueError("draft.tune=true needs model.attn_res=true, since a draft reads the AttnRes blocks")
        # By default the draft reads the first, the middle and the last AttnRes block, counted from 1.
        usual = tuple(sorted({1, -(-model.blocks // 2), model.blocks}))
        return model.model_copy(update={"num_nextn_predict_layers": 1, "draft_blocks": model.draft_blocks or usual})
