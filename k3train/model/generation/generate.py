"""`k3train.generate`: generation for a batch of prompts in one call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from k3train.errors import InputError
from k3train.model.generation.generator import Generator, Ids
from k3train.model.k3 import K3


def generate(
    model: nn.Module,
    input_ids: Tensor | Sequence[Ids] | Sequence[int],
    max_new_tokens: int = 32,
    temperature: float = 0.0,
    *,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    stop_ids: Iterable[int] = (),
    draft_tokens: int | None = None,
    pixel_values: Tensor | None = None,
    grid_thws: Tensor | Sequence[Sequence[int]] | None = None,
) -> Any:
    """Returns each prompt with its continuation, in the form of `input_ids`.

    That is a tensor [B, T] or [T], or lists of any lengths. A row ends with its first new id in `stop_ids`, which then
    pads it in a tensor. Row r samples with `seed` + r. `pixel_values` and `grid_thws` hold the images and videos of all
    rows in order, as the model takes them. `draft_tokens` is as in `Generator`.
    """
    generator = Generator(model, draft_tokens=draft_tokens)
    stops = tuple(stop_ids)
    single = len(input_ids) > 0 and torch.as_tensor(input_ids[0]).ndim == 0
    prompts: Any = [input_ids] if single else input_ids
    if not len(prompts):
        raise InputError("input_ids holds no prompt")
    settings: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "stop_ids": stops}
    sequences = [
        generator.add(prompt, max_new_tokens=max_new_tokens, seed=seed + row, **settings)
        for row, prompt in enumerate(prompts)
    ]
    assert isinstance(model, K3)
    with torch.no_grad():
        media = model.media_embeddings(torch.tensor([i for s in sequences for i in s.prompt]), pixel_values, grid_thws)
    if media is not None:
        media_counts = [sum(token == model.config.media_placeholder_token_id for token in s.prompt) for s in sequences]
        for sequence, embeddings in zip(sequences, media.split(media_counts), strict=True):
            sequence._media = embeddings
    while len(generator):
        generator.step()
    rows = [sequence.prompt + sequence.tokens for sequence in sequences]
    if not isinstance(input_ids, Tensor):
        return rows[0] if single else rows
    longest = max(map(len, rows))
    padded = torch.tensor([row + row[-1:] * (longest - len(row)) for row in rows], device=input_ids.device)
    return padded[0] if single else padded
