"""The probe after an update: each replica samples a few short sequences, and the trainer scores the same tokens.

Rounding moves a logit in proportion to its size, and so does a wrong weight. The bound is therefore a share of the
*spread*, the standard deviation of the trainer's log-probabilities, and holds for untrained and trained models alike.
"""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from k3train.config import Config
from k3train.errors import K3Error
from k3train.posttrain.engines.protocol import GenerateReply, GenerateRequest
from k3train.posttrain.engines.weight_folders import served_format

# Hotter than training, since a confident policy gives nearly every token a log-probability of 0 under any weights.
TEMPERATURE = 2.0
_SEQUENCES = 8
_PROMPT_TOKENS = 4
_NEW_TOKENS = 12
_PLAIN_IDS = 128  # The ids below this are ordinary tokens in every tokenizer.
# Unrelated weights differ by 1.1 spreads or more. Rounding to bfloat16 changes some choices of experts, which in a
# random model can add up to 0.4.
_FLOAT32_SHARE = 0.1
_LOW_PRECISION_SHARE = 0.7
_LARGEST_BOUND = 0.3
_LEAST_SPREAD = 0.01
_LEAST_CHANGE = 1e-5  # A smaller change in log-probabilities may be lost in float32.

Tokens = tuple[int, ...]


class _Outcome(NamedTuple):
    """A probe of a replica: the sequences, and the log-probabilities of their new tokens on both sides."""

    sequences: list[Tokens]
    engine: np.ndarray
    trainer: np.ndarray


class Probe:
    """Makes the probe's requests, and judges the replies. Its prompts and seeds are the same after every update."""

    def __init__(self, config: Config) -> None:
        self._config = config
        draw = random.Random(0)
        ids = range(min(_PLAIN_IDS, config.model.vocab_size))
        self._prompt_tokens = min(_PROMPT_TOKENS, config.data.seq_len // 2)
        self._new_tokens = min(_NEW_TOKENS, config.data.seq_len - self._prompt_tokens)
        self._prompts = [draw.choices(ids, k=self._prompt_tokens) for _ in range(_SEQUENCES)]
        self._last_moved: dict[str, _Outcome] = {}  # Each replica's last probe that differed from the one before.
        # An engine reports log-probabilities before temperature by default, and that will do for training at 1.
        self._needs_processed = config.rl.temperature != 1

    def requests(self, adapter: str | None) -> list[GenerateRequest]:
        """Returns the requests for one replica. The last, with a top-k of 1, shows which log-probabilities it gives."""
        sampled = [
            GenerateRequest(prompt, self._new_tokens, TEMPERATURE, seed=seed, model=adapter)
            for seed, prompt in enumerate(self._prompts)
        ]
        return [*sampled, GenerateRequest(self._prompts[0], self._new_tokens, seed=0, top_k=1, model=adapter)]

    def sequences(self, replies: Sequence[GenerateReply]) -> list[Tokens]:
        """Returns the sequences of a replica's replies, for the trainer to score."""
        return [(*prompt, *reply.tokens) for prompt, reply in zip(self._prompts, replies, strict=False)]

    def temperature(self, replies: Sequence[GenerateReply]) -> float:
        """Returns the temperature of a replica's log-probabilities: 1 if they are from before the sampler.

        After a top-k of 1, a token's probability is 1 over the number of tokens that tie for first place.
        """
        ties = (math.exp(min(-log_prob, 20)) for log_prob in replies[-1].log_probs)
        return TEMPERATURE if all(abs(count - round(count)) < 1e-4 for count in ties) else 1.0

    def check(self, url: str, replies: Sequence[GenerateReply], scores: Mapping[Tokens, np.ndarray]) -> float:
        """Returns the mean difference between a replica and the trainer, or raises `K3Error` for a mismatch.

        `scores` has the trainer's log-probabilities of every token but the first, at the replica's `temperature`.
        """
        if self._needs_processed and self.temperature(replies) != TEMPERATURE:
            raise K3Error(
                f"the engine at {url} gives log-probabilities from before temperature, and rl.temperature="
                f"{self._config.rl.temperature:g} needs those after it. Start it with --logprobs-mode "
                "processed_logprobs."
            )
        sequences = self.sequences(replies)
        engine = np.concatenate([reply.log_probs for reply in replies[:-1]])
        trainer = np.concatenate([scores[sequence][self._prompt_tokens - 1 :] for sequence in sequences])
        gap = _mean_gap(engine, trainer)
        bound = self._bound(trainer)
        if not gap <= bound:
            raise K3Error(
                f"the engine at {url} does not compute what the trainer does: their log-probabilities of "
                f"{len(engine)} tokens differ by {gap:.3g} on average, and the bound is {bound:.3g}. {self._advice()}"
            )
        outcome = _Outcome(sequences, engine, trainer)
        if url in self._last_moved and _stands_still(self._last_moved[url], outcome):
            _check_trainer_stands_still(url, self._last_moved[url], outcome)
        else:
            self._last_moved[url] = outcome
        return gap

    def _bound(self, trainer: np.ndarray) -> float:
        share = _FLOAT32_SHARE if served_format(self._config) == "float32" else _LOW_PRECISION_SHARE
        spread = max(float(trainer.std()), _LEAST_SPREAD)
        return self._config.rl.engine.probe_tolerance or min(share * spread, _LARGEST_BOUND)

    def _advice(self) -> str:
        model = "this run's base" if self._config.lora else "a model of this run's sizes"
        return (
            f"It has to be started on {model}, in {served_format(self._config)}, and serve no other run. If rounding "
            "alone is the cause, raise rl.engine.probe_tolerance."
        )


def _mean_gap(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.abs(one - other).mean())


def _trainer_change(before: _Outcome, now: _Outcome) -> float:
    """Returns the median change, since one other choice of experts could move the trainer's mean alone."""
    return float(np.median(np.abs(now.trainer - before.trainer)))


def _stands_still(before: _Outcome, now: _Outcome) -> bool:
    """Returns whether a replica has repeated its tokens, and has moved next to nothing beside the trainer."""
    if now.sequences != before.sequences:
        return False
    return _mean_gap(now.engine, before.engine) <= max(_trainer_change(before, now), _LEAST_CHANGE) / 20


def _check_trainer_stands_still(url: str, before: _Outcome, now: _Outcome) -> None:
    """Raises `K3Error` if the trainer's log-probabilities have moved by more than a replica's rounding could hide.

    That finds a replica that keeps its weights long before the difference has grown to the bound.
    """
    change = _trainer_change(before, now)
    if change > max(_LEAST_CHANGE, _mean_gap(before.engine, before.trainer) / 2):
        raise K3Error(
            f"the engine at {url} has not taken the new weights, though it reported no error: the trainer's "
            f"log-probabilities have moved by about {change:.3g}, and the engine's by "
            f"{_mean_gap(now.engine, before.engine):.3g}. Read its log."
        )
