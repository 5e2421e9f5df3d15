"""Runs lm-evaluation-harness on rank 0. This is the only module that imports it.

Texts are tokenized, truncated and cut at stop strings by the rules of the harness's ``hf`` model, so that the scores
are the same.
"""

from __future__ import annotations

import json
import math
import numbers
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import lm_eval
import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, handle_non_serializable, make_disjoint_window

from k3train.config import Config
from k3train.config.benchmarks import BenchmarksConfig
from k3train.data.tokenizer import CLOSE, OPEN, SEPARATOR
from k3train.errors import InputError, some
from k3train.model.generation.sampling import Sampling
from k3train.orchestrator.benchmarks.generation import Completion
from k3train.orchestrator.benchmarks.likelihoods import Continuation
from k3train.orchestrator.benchmarks.task_files import needs_built_in_tasks, unsafe_task_error
from k3train.orchestrator.benchmarks.text import ModelText
from k3train.rundir.scores import Score
from k3train.storage import locate

_THINKING = f"{OPEN}think{SEPARATOR}"
_RESPONSE = f"{OPEN}response{SEPARATOR}"
# Options of generation that tasks give, and the values at which they change nothing.
_NEUTRAL_OPTIONS = {"num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1, "min_p": 0}
# Has all ranks answer a list of `Continuation`s or of `Completion`s.
Ask = Callable[[list[Any]], list[Any]]


class _Model(TemplateLM):
    """The model as the harness sees it."""

    def __init__(self, config: Config, text: ModelText, ask: Ask) -> None:
        super().__init__()
        self._text = text
        self._ask = ask
        self._is_chat = config.benchmarks.apply_chat_template
        self._vocab_size = config.model.vocab_size
        self.max_length = config.benchmarks.max_length or config.model.max_position_embeddings

    @property
    def eot_token_id(self) -> int:
        return self._text.tokenizer.info.eos_id

    @property
    def prefix_token_id(self) -> int:
        return self._text.prefix_id

    @property
    def tokenizer_name(self) -> str:
        return self._text.tokenizer.info.fingerprint

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._text.encode(string, add_special_tokens=add_special_tokens is not False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self._text.render_chat(chat_history, add_generation_prompt=add_generation_prompt)

    def _as_array(self, ids: Sequence[int]) -> np.ndarray:
        array = np.array(ids, np.int32)
        if array.max() >= self._vocab_size:
            raise InputError(f"a task has token id {array.max()}, outside the model's vocabulary of {self._vocab_size}")
        return array

    def _loglikelihood_tokens(self, requests: list[tuple[Any, list[int], list[int]]], **_: Any) -> list[Any]:
        continuations = []
        for _texts, context, continuation in requests:
            if len(continuation) > self.max_length:
                raise InputError(
                    f"a task has a continuation of {len(continuation)} tokens, more than the window of "
                    f"{self.max_length}. Raise benchmarks.max_length."
                )
            ids = (context or [self.prefix_token_id]) + continuation
            continuations.append(Continuation(self._as_array(ids[-(self.max_length + 1) :]), len(continuation)))
        return self._ask(continuations)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        owners = []
        windows: list[Any] = []
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1):
                owners.append(index)
                windows.append((None, *make_disjoint_window(window)))
        totals = [0.0] * len(requests)
        for index, (log_likelihood, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            totals[index] += log_likelihood
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        completions = [self._completion(request, seed) for seed, request in enumerate(requests)]
        return [
            postprocess_generated_text(self._text.decode(answer), list(completion.until), None)
            for completion, answer in zip(completions, self._ask(completions), strict=True)
        ]

    def _completion(self, request: Any, seed: int) -> Completion:
        """Translates a request. In a conversation the answer is the reply's response, without its thinking and tags."""
        context, given = request.args
        options = dict(normalize_gen_kwargs(given))
        until = [string for string in options.pop("until") if string] + ([CLOSE] if self._is_chat else [])
        new_tokens = options.pop("max_gen_toks")
        if not 0 < new_tokens < self.max_length:
            raise InputError(
                f"the task {request.task_name} generates up to {new_tokens} tokens, which leaves no room for its "
                f"prompt in the window of {self.max_length}. Raise benchmarks.max_length."
            )
        prompt = self.tok_encode(context)[new_tokens - self.max_length :] or [self.prefix_token_id]
        if "max_length" in options:
            new_tokens = max(1, options.pop("max_length") - len(prompt))
        temperature = float(options.pop("temperature", 1.0))
        sampling = Sampling(
            new_tokens,
            temperature if options.pop("do_sample") else 0.0,
            top_k=max(options.pop("top_k", 0) or 0, 0) or None,
            top_p=options.pop("top_p", None) or 1.0,
            seed=seed,
            stop_ids=tuple(self._text.stop_ids),
        )
        if unknown := [name for name, value in options.items() if value not in (None, _NEUTRAL_OPTIONS.get(name))]:
            raise InputError(f"the task {request.task_name} generates with {some(unknown)}, which k3 eval lacks")
        thinks = self._is_chat and context.endswith(_THINKING)
        return Completion(self._as_array(prompt), sampling, until, _RESPONSE if thinks else None)


class _Tasks(TaskManager):
    """The harness's tasks, with errors that say what to do."""

    def __init__(self, settings: BenchmarksConfig) -> None:
        super().__init__(include_path=settings.include_path, include_defaults=needs_built_in_tasks(settings))
        self._allows_unsafe_code = settings.confirm_run_unsafe_code

    def load(self, task_list: Any) -> Any:
        try:
            loaded = super().load(task_list)
        except Exception as error:  # A task's own code and the libraries that fetch its data raise what they like.
            is_offline = isinstance(error, ConnectionError) or "offline" in str(error).lower()
            advice = " Fetch the data sets into HF_HOME on a machine with a network." if is_offline else ""
            reason = " ".join(str(error).split()).rstrip(".")
            raise InputError(f"the tasks cannot be loaded: {type(error).__name__}: {reason:.600}.{advice}") from None
        for name, task in loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False) and not self._allows_unsafe_code:
                raise unsafe_task_error(name)
        return loaded


def run_harness(config: Config, text: ModelText, ask: Ask, samples: str | None) -> dict[str, Any]:
    """Returns the scores of ``benchmarks.tasks``, and the harness's version. `samples` is a file for the answers."""
    settings = config.benchmarks
    if settings.confirm_run_unsafe_code:
        os.environ["HF_ALLOW_CODE_EVAL"] = "1"  # The metric that runs the code asks for a consent of its own.
    os.environ.pop("LOCAL_RANK", None)  # The harness returns nothing unless that is 0.
    results = lm_eval.simple_evaluate(
        _Model(config, text, ask),
        tasks=list(settings.tasks),
        task_manager=_Tasks(settings),
        num_fewshot=settings.num_fewshot,
        limit=settings.limit,
        apply_chat_template=settings.apply_chat_template,
        confirm_run_unsafe_code=settings.confirm_run_unsafe_code,
        log_samples=samples is not None,
    )
    if samples:
        _write_samples(samples, results["samples"])
    return {"scores": [asdict(score) for score in _scores(results)], "harness": lm_eval.__version__}


def _write_samples(path: str, by_task: dict[str, list[dict[str, Any]]]) -> None:
    with locate(path).create() as stream:
        for task, samples in by_task.items():
            for sample in samples:
                stream.write(json.dumps({"task": task, **sample}, default=handle_non_serializable).encode() + b"\n")


def _scores(results: dict[str, Any]) -> Iterator[Score]:
    """Yields the numbers in the harness's results, whose keys are ``METRIC,FILTER``."""
    subtasks = [name for group in results.get("groups", ()) for name in results["group_subtasks"][group]]
    for name in subtasks:
        subtasks += results["group_subtasks"].get(name, ())
    for task, values in sorted(results["results"].items()):
        for key, value in values.items():
            metric, _, filter_name = key.partition(",")
            if filter_name and not metric.endswith("_stderr") and isinstance(value, numbers.Real):
                yield Score(
                    task,
                    metric if filter_name == "none" else f"{metric}/{filter_name}",
                    _finite(value),
                    stderr=_finite(values.get(f"{metric}_stderr,{filter_name}")),
                    higher_is_better=results["higher_is_better"].get(task, {}).get(metric),
                    documents=values.get("sample_len"),
                    num_fewshot=results["n-shot"].get(task),
                    is_subtask=task in subtasks,
                )


def _finite(value: object) -> float | None:
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None
