"""Everything that can be refused before a process starts or a job queues."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from k3train.checkpoint.store.holds import held_path
from k3train.checkpoint.store.pretrained import lies_in
from k3train.checkpoint.store.remote import Remote
from k3train.checkpoint.store.resume_checks import check_continues, check_same_tokenizer
from k3train.checkpoint.store.tiers import Tier, committed, newest_run_state, newest_state
from k3train.config import Config
from k3train.config.backends import check_backend
from k3train.config.chain import BUILTIN_FOLDER, TrainStep, read_chain
from k3train.config.errors import known_keys
from k3train.config.loader import from_dict
from k3train.config.parallel_checks import check_layout
from k3train.config.serialize import describe, differences
from k3train.data.manifest import TokenizerInfo
from k3train.data.sources import check_sources, current_fingerprints, find_dataset
from k3train.errors import InputError, K3Error
from k3train.orchestrator.pretrained_source import read_held_origin
from k3train.posttrain.draft.checks import check_draft
from k3train.posttrain.notes import Notes
from k3train.rundir import RunDir, anomalies
from k3train.rundir.experiment import Intent, check_same_experiment
from k3train.rundir.fingerprints import check_same_data, saved_fingerprints
from k3train.rundir.kernels import read_kernels
from k3train.rundir.rollbacks import last_line
from k3train.storage import Refused, locate
from k3train.storage.timeouts import within

_ANSWER_SECONDS = 10
_OF_DATASETS = (
    *("data.sources", "data.validation", "data.cache_mb", "train.global_batch", "train.mtp_loss_weight"),
    *("resilience.spike_threshold", "resilience.max_rollbacks"),
)


def check_run(config: Config, intent: Intent = Intent.TRAIN, *, in_job: bool = False) -> Notes:
    """Refuses what would fail later, or would harm a run's work. It changes nothing.

    When it is repeated `in_job`, it asks neither the remote folder nor the judge's probe, which must stop no training.
    """
    notes = Notes()
    run = RunDir(config.run.dir)
    run.check_usable()
    if config.checkpoint.remote == config.run.dir:
        raise InputError(f"checkpoint.remote={run} is run.dir itself. Name a folder in S3, or on another file system.")
    if (
        config.checkpoint.remote
        and config.model.pretrained
        and lies_in(config.model.pretrained, config.checkpoint.remote)
    ):
        raise InputError(
            f"a run cannot start from itself: model.pretrained={config.model.pretrained} is in checkpoint.remote. "
            "Give the new run a checkpoint.remote of its own."
        )
    state = newest_run_state(run)
    if not in_job and config.checkpoint.remote:
        state = _check_remote(Remote(run, config.checkpoint.remote), state, intent)
    if state:
        check_continues(config, state)
        if state["step"] > config.train.steps:
            raise InputError(
                f"train.steps={config.train.steps} is before the checkpoint of step {state['step']} in {run}"
            )
    else:
        sources = [*filter(None, [config.model.pretrained]), *(teacher.path for teacher in config.distill.teachers)]
        check_made([held_path(config, path) for path in sources])
    if intent == Intent.TRAIN:
        _check_experiment(run, config, state)
    if config.alerts.webhook and config.was_typed("alerts.webhook"):
        config.alerts.url()
    check_layout(config)
    check_backend(config, on_cpu=config.train.device == "cpu")
    read_kernels(run)
    if config.draft.tune:
        check_draft(config, state)
    if config.rl.tasks:
        from k3train.posttrain.checks import check_tasks

        tokenizer = check_tasks(config, state, None if in_job else notes)
    else:
        tokenizer = check_sources(config)
    if state:
        check_same_tokenizer(state, tokenizer.name, tokenizer.fingerprint)
        check_same_data(config, state, current_fingerprints(config))
    elif config.model.pretrained:
        check_pretrained(config, tokenizer)
    return notes


def _check_remote(remote: Remote, own: dict[str, Any] | None, intent: Intent) -> dict[str, Any] | None:
    """Gives the state that the run would resume from. A refusal is a mistake, but silence may pass."""

    def ask() -> dict[str, Any] | None:
        if intent == Intent.ADOPT:
            return newest_state(remote.check_adoptable().committed())
        remote.check_owner()
        folders = remote.tier.committed()  # Unlike a missing object, a missing bucket is an error here.
        return own or newest_state(folders)

    state = own
    try:
        state = within(_ANSWER_SECONDS, remote, ask)
        within(_ANSWER_SECONDS, remote, remote.check_writable)
    except (FileNotFoundError, PermissionError, Refused) as error:
        raise InputError(
            f"checkpoint.remote={remote} cannot be used. Check the bucket, and that the credentials are current "
            f"and may read, write and delete there: {error}"
        ) from None
    except OSError as error:
        if intent == Intent.ADOPT:
            raise K3Error(f"{remote} cannot be read, so it is not taken over: {error}") from None
    return state


def _check_experiment(run: RunDir, config: Config, state: dict[str, Any] | None) -> None:
    """A directory in which no step has been made holds no experiment yet."""
    step = state["step"] if state else last_line(run).get("step", 0)
    saved = run.saved_config() or (from_dict(state["config"]) if state else None)
    if not (step and saved):
        return
    trained_on = saved_fingerprints(state) if state else {}

    def fingerprint(path: str) -> str:
        with suppress(InputError, OSError):
            return find_dataset(path)[1].fingerprint
        return trained_on.get(path, path)

    check_same_experiment(saved, config, step, lambda path: trained_on.get(path) or fingerprint(path), fingerprint)


def idle_settings(config: Config) -> list[str]:
    """A warning for each setting that the user gave and that this config does not use."""
    parallel = config.parallel
    stages = config.stages
    unused = {
        "optim.decay_fraction": config.optim.schedule != "wsd" and "without optim.schedule=wsd",
        "optim.min_lr_ratio": config.optim.schedule == "constant" and "under optim.schedule=constant",
        "train.mtp_loss_weight": not config.model.num_nextn_predict_layers
        and "without model.num_nextn_predict_layers=1",
        "checkpoint.local_every_steps": not config.checkpoint.local_dir and "without checkpoint.local_dir",
        "checkpoint.remote_ranks": not config.checkpoint.remote and "without checkpoint.remote",
        "checkpoint.remote_timeout_seconds": not config.checkpoint.remote and "without checkpoint.remote",
        "checkpoint.remote_outage_minutes": not config.checkpoint.remote and "without checkpoint.remote",
        "parallel.balanced_experts": parallel.balanced_experts and parallel.ep == 1 and "without parallel.ep",
        "parallel.context_attention": parallel.context_attention != "auto"
        and parallel.cp == 1
        and "without parallel.cp",
    }
    for key in ("data.seq_len", "data.sources", "train.global_batch", "train.micro_batch"):
        overridden = bool(stages) and all(getattr(stage, key.partition(".")[2]) for stage in stages)
        unused[key] = overridden and "while every stage sets its own"
    resilience = config.resilience
    for key in ("rollback_after_steps", "rollback_margin_steps"):
        unused[f"resilience.{key}"] = not resilience.max_rollbacks and "without resilience.max_rollbacks"
    unused["resilience.slow_host_ratio"] = not resilience.timing_every_steps and "without resilience.timing_every_steps"
    no_spare = resilience.replace_slow_hosts and not config.slurm.spare_nodes
    unused["resilience.replace_slow_hosts"] = no_spare and "without slurm.spare_nodes"
    replays = config.memory.policy("residuals") == "recompute"
    for kind in ("kda", "mla", "feed_forward", "experts", "dispatch"):
        unused[f"memory.{kind}"] = replays and "while memory.residuals=recompute replays whole layers"
    unused["memory.vision"] = not config.model.vision and "without a vision tower"
    unused |= _idle_in_rl(config)
    for key in ("draft.unroll", "draft.pretrain_steps", "model.draft_blocks"):
        unused[key] = not config.draft.tune and "without draft.tune=true"
    if config.draft.tune and config.model.pretrained:
        unused["draft.pretrain_steps"] = unused["train.mtp_loss_weight"] = "while a pretrained model's draft is tuned"
    idle = [f"{key} has no effect {why}" for key, why in unused.items() if why and config.was_typed(key)]
    if config.draft.tune and not config.drafts_at(steps := config.train.steps):
        idle.append(f"draft.tune has no effect: train.steps={steps} ends within the first draft.pretrain_steps")
    return idle


def _idle_in_rl(config: Config) -> dict[str, str]:
    settings = config.rl
    teachers = config.distill.teachers
    judged = any(task.judge_weight for task in settings.tasks)
    sections = {
        "rl": not settings.tasks and "without rl.tasks",
        "judge": not judged and "without a task that has a judge_weight",
        "distill": not teachers and "without distill.teachers",
    }
    keys = [key for key in known_keys() if key.count(".") == 1 and key not in ("rl.tasks", "distill.teachers")]
    unused = {key: why for key in keys if (why := sections.get(key.partition(".")[0]))}
    if settings.tasks:
        unused |= dict.fromkeys(_OF_DATASETS, "with rl.tasks")
        if not any(map(settings.budget_of, settings.tasks)) and not (judged and config.judge.length_limit):
            unused["rl.reference_lengths"] = "without an effort_budget or judge.length_limit"
    return unused


def check_pretrained(config: Config, tokenizer: TokenizerInfo) -> None:
    """The MTP layer, the draft and the whole vision tower may be added or left out. The rest must be the folder's."""
    assert config.model.pretrained is not None
    try:
        origin = read_held_origin(config, config.model.pretrained)
        origin.check_files()
        source = origin.with_draft()[0] if config.model.num_nextn_predict_layers else origin.model
    except InputError as error:
        raise InputError(f"model.pretrained: {error}") from None
    ours = config.model.architecture
    theirs = source.architecture
    free = {"num_nextn_predict_layers", "initializer_range", "media_placeholder_token_id"}
    free |= {part for part in ("vision", "draft_blocks") if not (ours[part] and theirs[part])}
    if changes := differences(*({"model": {k: v for k, v in m.items() if k not in free}} for m in (theirs, ours))):
        raise InputError(
            f"the config changes the model of model.pretrained={config.model.pretrained}: {describe(changes)}"
        )
    own = origin.trained_with
    name = origin.tokenizer_name()
    if own is None and name:
        from k3train.data.tokenizer import load_tokenizer

        with suppress(InputError):  # A tokenizer that cannot be read says nothing about the data.
            own = load_tokenizer(name).info
    if (
        own
        and own.fingerprint != tokenizer.fingerprint
        and (origin.checkpoint or own.vocab_size <= config.model.vocab_size)
    ):
        raise InputError(
            f"the data was prepared with the tokenizer {tokenizer.name}, which is not that of "
            f"model.pretrained={origin.path}. Prepare it with --tokenizer {name or own.name}."
        )


def check_resolved(run: RunDir) -> None:
    """Keeps a run that has reached its last step with an open anomaly from ending as a success."""
    if not (found := anomalies.open_anomalies(run)):
        return
    if found[0].cause == "unknown":
        raise K3Error(
            f"the run has made and saved its last step, but {found[0].reason}. If 'k3 report {run}' shows no spike or "
            f"finding, accept the result with 'k3 checkpoint release {run}'."
        )
    held = found[0].way_back([checkpoint.step for checkpoint in Tier.shared(run).committed()])
    raise K3Error(
        f"the run has made and saved its last step, but {found[0].reason.rstrip('.')}. Go back with "
        f"'k3 rollback {run} --to {min(held, default=0)}', or accept the result with 'k3 checkpoint release {run}'."
    )


def check_made(paths: Sequence[str]) -> None:
    """Some recipes start or learn from the runs of the built-in chain."""
    named = [path for path in map(locate, paths) if path.parent == locate(BUILTIN_FOLDER)]
    stages = read_chain(None, BUILTIN_FOLDER) if named else []
    runs = [stage for stage in stages if isinstance(stage, TrainStep) and stage.folder in named]
    if missing := [run.name for run in runs if not committed(RunDir(run.folder.path))]:
        raise InputError(
            f"the config needs {', '.join(f'{BUILTIN_FOLDER}/{name}' for name in missing)}, where there is no "
            f"checkpoint yet. To make what is missing: k3 chain --until {missing[-1]}"
        )
