"""tiny-draft's accepted length before and after tuning, and speculative decoding's speed beside plain decoding's"""

from __future__ import annotations

from functools import partial
from pathlib import Path

import torch

from benchmarks.measure import k3, report, side_by_side
from k3train import Generation, Generator, load_config
from k3train.checkpoint.store.catalog import choose
from k3train.config.phases import phase_at
from k3train.data.loader import Loader
from k3train.data.state import DataState
from k3train.model.hf.load_save import filled_model
from k3train.model.k3 import K3
from k3train.orchestrator.init_weights import fill_from
from k3train.rundir import RunDir

_PROMPTS = 64
_PROMPT_TOKENS = 24
_NEW_TOKENS = 40
_TIMED_ALONE = 4


def _generate(
    model: K3, prompts: list[list[int]], temperature: float, drafted: int, batch: int = _PROMPTS
) -> list[Generation]:
    generator = Generator(model, draft_tokens=drafted, max_batch=batch, chunk=batch * _PROMPT_TOKENS)
    settings = {"max_new_tokens": _NEW_TOKENS, "temperature": temperature}
    sequences = [generator.add(prompt, seed=seed, **settings) for seed, prompt in enumerate(prompts)]
    while len(generator):
        generator.step()
    return sequences


def _accepted(sequences: list[Generation]) -> float:
    passes, tokens = map(sum, zip(*(sequence._verified for sequence in sequences), strict=True))
    return tokens / passes


def main(folder: Path) -> None:
    run = folder / "run"
    config = load_config("tiny-draft")
    k3("train", "tiny-draft", f"run.dir={run}", "mlflow.enabled=false", "checkpoint.keep=9")
    steps = (config.draft.pretrain_steps, config.train.steps)
    unroll = config.draft.unroll

    def model_at(step: int, dtype: torch.dtype = torch.float32) -> K3:
        return filled_model(config.model, partial(fill_from, str(choose(str(run), step).folder)), dtype, qat=True)

    before, after = map(model_at, steps)
    loader = Loader(config, DataState(), 0, 0, 1)
    held_out = loader.validation(phase_at(config, 1), _PROMPTS, 1)
    prompts = [batch.ids[0, :_PROMPT_TOKENS].tolist() for batch in held_out]
    loader.close()

    expected = [line["val_accepted_length"] for line in RunDir(run).metrics.entries() if line["step"] in steps]
    report("val_accepted_length, before and after tuning", "{:.2f} and {:.2f}".format(*expected))
    for dtype in (torch.float64, torch.float32):
        for batch in (1, _PROMPTS):
            ours, plain = (_generate(model_at(steps[1], dtype), prompts, 0, n, batch) for n in (unroll, 0))
            same = sum(a.tokens == b.tokens for a, b in zip(ours, plain, strict=True))
            report(f"prompts with plain decoding's tokens, {dtype}, {batch} at a time", f"{same} of {_PROMPTS}", "all")
    for temperature in (0.0, 1.0):
        drafted = [_generate(model, prompts, temperature, unroll) for model in (before, after)]
        lengths = "{:.2f} and {:.2f}".format(*map(_accepted, drafted))
        report(f"accepted length at temperature {temperature:g}, before and after", lengths)
        for batch, some in ((1, prompts[:: _PROMPTS // _TIMED_ALONE]), (_PROMPTS, prompts)):
            times = side_by_side(*(partial(_generate, after, some, temperature, n, batch) for n in (0, unroll)))
            plain_rate, rate = (len(some) * _NEW_TOKENS / took for took in times)
            figure = f"{rate:,.0f} against {plain_rate:,.0f}: {rate / plain_rate:.2f} times"
            report(f"tokens/s at temperature {temperature:g}, {batch} at a time", figure)
