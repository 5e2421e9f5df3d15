"""The settings by which the MTP layer is tuned into a draft. docs/config.md says what each does."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from k3train.config.architecture import ModelConfig
from k3train.config.fields import Count, Positive, Section

MOST_DRAFT_TOKENS = 64


class DraftConfig(Section):
    tune: bool = False
    unroll: Annotated[Positive, Field(le=MOST_DRAFT_TOKENS)] = 7
    pretrain_steps: Count = 0

    def fitted(self, model: ModelConfig) -> ModelConfig:
        """Only a run that tunes the draft has one: under any other, the features that it reads would drift."""
        if not self.tune:
            return model.model_copy(update={"draft_blocks": ()}) if model.draft_blocks else model
        usual = tuple(sorted({1, -(-model.blocks // 2), model.blocks}))
        return model.model_copy(update={"num_nextn_predict_layers": 1, "draft_blocks": model.draft_blocks or usual})
