"""Validates a run with ``rl.tasks`` before a process starts or a job queues. It does not import torch."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any

from k3train.config import Config, ModelConfig
from k3train.config.deferred import check_complete
from k3train.config.fields import BUILTIN_PREFIX
from k3train.config.loader import from_dict
from k3train.config.lora import LoraConfig
from k3train.config.memory import MemoryConfig
from k3train.config.parallel_checks import check_layout
from k3train.config.posttrain import Effort
from k3train.data.manifest import TokenizerInfo
from k3train.data.tokenizer import load_tokenizer
from k3train.errors import InputError, some
from k3train.monitoring.format import abridged
from k3train.orchestrator.pretrained_source import read_held_pretrained
from k3train.posttrain.environments.pool import TaskSummary, inspect_tasks
from k3train.posttrain.environments.protocol import EnvironmentFault, ResetResult
from k3train.posttrain.notes import Notes
from k3train.posttrain.rl.episodes import begin_episode
from k3train.posttrain.rl.prompt_sampler import PromptRef
from k3train.posttrain.rl.reference_lengths import ReferenceLengths
from k3train.posttrain.rl.rollout import Rollout
from k3train.posttrain.rl.transcript import Transcript
from k3train.rundir import RunDir
from k3train.storage import locate

_SHOWN_CHARACTERS = 2000


def check_tasks(config: Config, state: dict[str, Any] | None, notes: Notes | None = None) -> TokenizerInfo:
    """Checks the tasks, the teachers and the judge, and returns the run's tokenizer.

    `state` is that of the checkpoint from which the run would resume, if any. Previews and warnings go into `notes`.
    The judge is probed (tested on answers of known quality) only if `notes` is given, so never inside a job.
    """
    _check_groups(config)
    check_complete("rl.tasks", [{"options": task.options} for task in config.rl.tasks])
    if any(task.judge_weight for task in config.rl.tasks):
        config.judge.resolved()
    files = locate(RunDir(config.run.dir).model_files)
    if state and not files.names():  # The tokenizer's files are still in checkpoint.remote.
        return TokenizerInfo.from_json(state["tokenizer"])
    transcript = Transcript.resumed(config, state, files) if state else Transcript.at_first(config)
    tokenizer = transcript.tokenizer.info
    if tokenizer.vocab_size > config.model.vocab_size:
        raise InputError(
            f"the tokenizer {tokenizer.name} has {tokenizer.vocab_size} ids, more than "
            f"model.vocab_size={config.model.vocab_size}. Name the model's own in rl.tokenizer."
        )
    if config.rl.engine.enabled:
        from k3train.posttrain.engines.check import check_engines
        from k3train.posttrain.engines.routed_experts import check_reports_experts

        check_engines(config, notes)
        if notes and config.rl.engine.replay_experts:
            check_reports_experts(config)
    _check_teachers(config, tokenizer)
    references = ReferenceLengths(config)
    for index, summary in enumerate(inspect_tasks(config.rl.tasks, config.rl.call_timeout_seconds)):
        first = _begin(config, index, summary.first, "its first problem", transcript)
        _check_reference_lengths(config, index, first, references)
        if summary.with_image:
            number, problem = summary.with_image
            _begin(config, index, problem, f"problem {number + 1} of {summary.size}", transcript)
        if notes:
            _add_notes(config, index, summary, transcript.tokenizer.decode(first.tokens), notes)
    if any(task.judge_weight for task in config.rl.tasks):
        _check_judge(config, state, notes)
    return tokenizer


def _add_notes(config: Config, index: int, summary: TaskSummary, first_prompt: str, notes: Notes) -> None:
    """Adds a warning about the fields of a task's file that have no effect, and a preview of its first prompt."""
    task = config.rl.tasks[index]
    if summary.unread_fields:
        fields = some(summary.unread_fields, len(summary.unread_fields))
        notes.warnings.append(
            f"rl.tasks.{index}: these fields of {task.path} are not read, and have no effect: {fields}"
        )
    if task.environment != "answers" or str(task.path).startswith(BUILTIN_PREFIX):
        return
    prompt = textwrap.indent(abridged(first_prompt, _SHOWN_CHARACTERS), "    ")
    answers = " or ".join(abridged(answer) for answer in summary.first.state["answers"])
    accepted = f"\n  It accepts: {answers}" if answers else ""
    notes.previews.append(f"rl.tasks.{index}, the first of {summary.size:,} problems:\n{prompt}{accepted}")


def _check_judge(config: Config, state: dict[str, Any] | None, notes: Notes | None) -> None:
    from k3train.posttrain.judge.check import check_judge
    from k3train.posttrain.judge.probe import probe_judge

    has_answered = check_judge(config.judge)
    # A judge that the run has trained with is not probed again, so that one bad verdict cannot block a resume.
    earlier = from_dict(state["config"]).judge if state else None
    is_new = earlier is None or (earlier.url, earlier.model) != (config.judge.url, config.judge.model)
    if not (notes and config.judge.probe and is_new):
        return
    if has_answered:
        notes.warnings += probe_judge(config.judge)
    else:
        notes.warnings.append("the judge does not answer here, so it is not probed. Watch judge/first_wins")


def _check_groups(config: Config) -> None:
    """Checks that the settings fit the source of advantages: a group's rewards, or the teachers."""
    settings = config.rl
    if not config.distill.teachers:
        if settings.answers < 2:
            raise InputError("rl.answers=1 leaves an answer nothing to be compared with. Set 2 or more.")
        return
    for index, task in enumerate(settings.tasks):
        if task.judge_weight or settings.budget_of(task):
            raise InputError(
                f"rl.tasks.{index} has a judge_weight or an effort_budget, but under distill.teachers the teachers "
                "alone give the advantage. Leave those out."
            )


def _check_reference_lengths(config: Config, index: int, rollout: Rollout, references: ReferenceLengths) -> None:
    """Checks that a rollout has a reference length if its effort budget or the judge's limit is a multiple of one."""
    task = config.rl.tasks[index]
    if task.weight and config.rl.budget_of(task) and references.of(rollout) is None:
        raise _missing_lengths_error(
            config, index, "effort_budget", "thinking" if rollout.counts_thinking else "generated"
        )
    if task.weight and task.judge_weight and config.judge.length_limit and references.of_generated(rollout) is None:
        raise _missing_lengths_error(config, index, "judge.length_limit", "generated")


def _begin(config: Config, index: int, problem: ResetResult, name: str, transcript: Transcript) -> Rollout:
    """Poses a problem of a task at each of the task's thinking efforts, and returns the first effort's rollout."""
    task = config.rl.tasks[index]
    efforts: Sequence[Effort | None] = task.effort or [None]
    for effort in reversed(efforts):
        rollout = Rollout(PromptRef(0, index, 0, effort), 0)
        try:
            begin_episode(rollout, problem, transcript, config)
        except (EnvironmentFault, InputError) as fault:
            raise InputError(f"rl.tasks.{index}, in {name}: {fault}") from None
        teacher = config.distill.teacher_of(task.domain, effort) if rollout.images and task.weight else None
        if teacher is not None and not read_held_pretrained(config, config.distill.teachers[teacher].path).model.vision:
            raise InputError(f"rl.tasks.{index} has images, and distill.teachers.{teacher} has no vision tower")
    return rollout


def _missing_lengths_error(config: Config, index: int, rule: str, counted: str) -> InputError:
    """Returns the error for a task whose setting `rule` needs lengths of `counted` (thinking or generated) tokens."""
    file = config.rl.reference_lengths
    domain = config.rl.tasks[index].domain
    lacking = f": {file} has none of {counted} tokens in the domain {domain}" if file else ""
    return InputError(
        f"rl.tasks.{index} has no reference lengths for {rule} to multiply{lacking}. Estimate them with "
        "k3 lengths CONFIG --out FILE, and set rl.reference_lengths=FILE."
    )


def teacher_config(config: Config, model: ModelConfig) -> Config:
    """Returns the config for a forward pass of the teacher `model`, in the run's layout."""
    vision = model.vision if config.model.vision and config.rl.engine.enabled else None  # Only then are there images.
    model = model.model_copy(update={"num_nextn_predict_layers": 0, "vision": vision, "pretrained": None})
    parallel = config.parallel
    if model.num_hidden_layers != config.model.num_hidden_layers:  # The student's division into stages may not fit.
        parallel = parallel.model_copy(update={"stage_layers": (), "virtual_stages": 1, "schedule": "1f1b"})
    config = config.model_copy(update={"model": model, "memory": MemoryConfig(), "parallel": parallel})
    qat = config.train.qat and not model.width_unfit_for_mxfp4
    return config.replace(train={"freeze": (), "unfreeze": (), "qat": qat, "lora": LoraConfig()})


def _check_teachers(config: Config, tokenizer: TokenizerInfo) -> None:
    """Checks that each trained task has a teacher, and that each teacher fits the layout and the tokenizer."""
    if not config.distill.teachers:
        return
    for index, task in enumerate(config.rl.tasks):
        if not task.weight:
            continue
        for effort in task.effort or [None]:
            if config.distill.teacher_of(task.domain, effort) is None:
                and_effort = f" and the effort {effort}" if effort else ""
                raise InputError(
                    f"rl.tasks.{index} has the domain {task.domain}{and_effort}, "
                    "for which distill.teachers has no teacher"
                )
    for index, teacher in enumerate(config.distill.teachers):
        try:
            source = read_held_pretrained(config, teacher.path)
            source.check_files()
            check_layout(teacher_config(config, source.model))
            name = source.tokenizer_name()
            theirs = source.trained_with or (load_tokenizer(name).info if name else tokenizer)
            if (theirs.fingerprint, source.model.vocab_size) != (tokenizer.fingerprint, config.model.vocab_size):
                raise InputError(
                    f"{source.path} has the tokenizer {theirs.name} and {source.model.vocab_size} ids, but the student "
                    f"has {tokenizer.name} and {config.model.vocab_size}. They must be the same."
                )
        except InputError as error:
            raise InputError(f"distill.teachers.{index}: {error}") from None
