"""Validates a config against its run directory, data and weights, before a process starts or a job queues."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from k3train.checkpoint.store.fingerprints import check_same_data, saved_fingerprints
from k3train.checkpoint.store.holds import held_path
from k3train.checkpoint.store.pretrained import is_inside
from k3train.checkpoint.store.remote import Remote
from k3train.checkpoint.store.resume_checks import check_base_is_there, check_continues, check_same_tokenizer
from k3train.checkpoint.store.tiers import Tier, committed, newest_run_state, newest_state
from k3train.config import Config
from k3train.config.backends import check_backend, check_torch_release
from k3train.config.chain import BUILTIN_FOLDER, TrainStep, read_chain
from k3train.config.deepep_checks import check_deepep
from k3train.config.errors import known_keys
from k3train.config.float8 import check_torchao
from k3train.config.loader import from_dict
from k3train.config.lora_checks import check_base
from k3train.config.parallel_checks import check_layout, ranks_per_node_asked
from k3train.config.serialize import describe, differences
from k3train.data.manifest import TokenizerInfo
from k3train.data.sources import check_sources, current_fingerprints, find_dataset
from k3train.errors import InputError, K3Error
from k3train.monitoring.sinks.registry import check_sinks
from k3train.orchestrator.plugin_checks import check_train_plugins
from k3train.orchestrator.pretrained_source import read_held_pretrained
from k3train.posttrain.draft.checks import check_draft
from k3train.posttrain.notes import Notes
from k3train.rundir import RunDir, anomalies
from k3train.rundir.experiment import Intent, check_same_experiment
from k3train.rundir.group import checked_gid
from k3train.rundir.kernels import read_kernels
from k3train.rundir.parent import check_finished
from k3train.rundir.rollbacks import current_metrics_record
from k3train.storage import Refused, locate
from k3train.storage.timeouts import within

_ANSWER_SECONDS = 10
# Settings that only training on datasets uses.
_DATASET_KEYS = (
    *("data.sources", "data.validation", "data.cache_mb", "train.global_batch", "train.mtp_loss_weight"),
    *("resilience.spike_threshold", "resilience.max_rollbacks"),
)
_ENGINE_SWITCHES = ("rl.engine.urls", "rl.engine.replicas")


def check_run(config: Config, intent: Intent = Intent.TRAIN, *, in_job: bool = False) -> Notes:
    """Raises `InputError` for a start that would fail later, or would harm a run's work. It changes nothing.

    Returns warnings and previews for the user. When it is repeated `in_job`, it asks neither the remote folder nor the
    judge, since their outage must stop no training.
    """
    notes = Notes()
    run = RunDir(config.run.dir)
    run.check_usable()
    check_finished(run)
    if not in_job:  # A compute node may not know the group's name.
        checked_gid(config)
    if config.checkpoint.remote == config.run.dir:
        raise InputError(f"checkpoint.remote={run} is run.dir itself. Name a folder in S3, or on another file system.")
    remote = config.checkpoint.remote
    if remote and config.model.pretrained and is_inside(config.model.pretrained, remote):
        raise InputError(
            f"a run cannot start from itself: model.pretrained={config.model.pretrained} is in checkpoint.remote. "
            "Give the new run a checkpoint.remote of its own."
        )
    state = newest_run_state(run)
    if not in_job and config.checkpoint.remote:
        state = _check_remote(Remote(run, config.checkpoint.remote), state, intent)
    if state:
        check_continues(config, state)
        if not in_job:
            check_base_is_there(config, state)
        if state["step"] > config.train.steps:
            raise InputError(
                f"train.steps={config.train.steps} is before the checkpoint of step {state['step']} in {run}"
            )
    else:
        sources = [*filter(None, [config.model.pretrained]), *(teacher.path for teacher in config.distill.teachers)]
        check_chain_runs_exist([held_path(config, path) for path in sources])
    if intent == Intent.TRAIN:
        _check_experiment(run, config, state)
    if config.alerts.webhook and config.was_typed("alerts.webhook"):
        config.alerts.url()
    check_layout(config)
    check_deepep(config)
    check_backend(config, on_cpu=config.train.device == "cpu")
    check_torchao(config)
    check_torch_release(config)
    read_kernels(run)  # Raises if the run's record of its kernel selection is damaged.
    if not in_job:  # In the job, the ranks load their plugins themselves, and no sink may stop training.
        check_train_plugins(config)
        check_sinks(config)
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
    """Checks that ``checkpoint.remote`` is this run's and writable. Returns the state that the run would resume from.

    `own` is the state of the run's newest checkpoint on disk. It is an error if the store refuses access. If it does
    not answer, that is an error only when the run is to be taken over from it.
    """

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
    """Refuses a run directory that holds another experiment. One in which no step has been made holds none yet."""
    step = state["step"] if state else current_metrics_record(run).get("step", 0)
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
    """Returns a warning for each setting that the user gave and that this config does not use."""
    idle = [
        f"{key} has no effect {why}" for key, why in _unused_settings(config).items() if why and config.was_typed(key)
    ]
    steps = config.train.steps
    if config.draft.tune and not config.draft_tokens_at(steps):
        idle.append(f"draft.tune has no effect: train.steps={steps} ends within the first draft.pretrain_steps")
    return idle


def _unused_settings(config: Config) -> dict[str, str | None]:
    """Returns, for each setting that can be without effect, the reason if it is so in this config, or else None."""
    unused: dict[str, str | None] = {}

    def unused_if(condition: object, why: str, *keys: str) -> None:
        unused.update(dict.fromkeys(keys, why if condition else None))

    model = config.model
    parallel = config.parallel
    resilience = config.resilience
    unused_if(config.optim.schedule != "wsd", "without optim.schedule=wsd", "optim.decay_fraction", "optim.decay_shape")
    unused_if(config.optim.schedule == "constant", "under optim.schedule=constant", "optim.min_lr_ratio")
    unused_if(not model.num_nextn_predict_layers, "without model.num_nextn_predict_layers=1", "train.mtp_loss_weight")
    unused_if(not config.checkpoint.local_dir, "without checkpoint.local_dir", "checkpoint.local_every_steps")
    for name in ("remote_ranks", "remote_timeout_seconds", "remote_outage_minutes"):
        unused_if(not config.checkpoint.remote, "without checkpoint.remote", f"checkpoint.{name}")
    unused_if(
        parallel.balanced_experts and math.gcd(parallel.ep, ranks_per_node_asked(config) or parallel.ep) == 1,
        "without parallel.ep" if parallel.ep == 1 else "while parallel.ep and a node's ranks have no common factor",
        "parallel.balanced_experts",
    )
    unused_if(
        parallel.context_attention != "auto" and parallel.cp == 1, "without parallel.cp", "parallel.context_attention"
    )
    for key in ("data.seq_len", "data.sources", "train.global_batch", "train.micro_batch"):
        overridden = config.stages and all(getattr(phase, key.partition(".")[2]) for phase in config.stages)
        unused_if(overridden, "while every stage sets its own", key)
    for name in ("rollback_after_steps", "rollback_margin_steps"):
        unused_if(not resilience.max_rollbacks, "without resilience.max_rollbacks", f"resilience.{name}")
    unused_if(not resilience.timing_every_steps, "without resilience.timing_every_steps", "resilience.slow_host_ratio")
    has_no_spare = resilience.replace_slow_hosts and not config.slurm.spare_nodes
    unused_if(has_no_spare, "without slurm.spare_nodes", "resilience.replace_slow_hosts")
    recomputes_layers = config.memory.policy("residuals") == "recompute"
    for kind in ("kda", "mla", "feed_forward", "experts", "dispatch"):
        unused_if(recomputes_layers, "while memory.residuals=recompute replays whole layers", f"memory.{kind}")
    unused_if(not model.vision, "without a vision tower", "memory.vision")
    unused_if(not model.attn_res, "with model.attn_res=false", "model.attn_res_block_size")
    unused.update(_unused_in_rl(config))
    lora_keys = ("train.lora.alpha", "train.lora.targets", "train.lora.packed_base")
    unused_if(not config.lora, "without train.lora.rank", *lora_keys)
    muon_keys = ("optim.momentum", "optim.nesterov", "optim.newton_schulz_steps")
    unused_if(config.lora, "with train.lora, whose adapters AdamW updates", *muon_keys)
    unused_if(config.lora and config.optim.qk_clip, "on the frozen base of train.lora", "optim.qk_clip")
    unused_if(config.lora and config.train.balancing != "off", "on the frozen base of train.lora", "train.balancing")
    unused_if(
        not config.draft.tune, "without draft.tune=true", "draft.unroll", "draft.pretrain_steps", "model.draft_blocks"
    )
    if config.draft.tune and model.pretrained:
        for key in ("draft.pretrain_steps", "train.mtp_loss_weight"):
            unused[key] = "while a pretrained model's draft is tuned"
    return unused


def _unused_in_rl(config: Config) -> dict[str, str]:
    """Returns the settings that are without effect because the run does RL, or does not, each with the reason."""
    settings = config.rl
    teachers = config.distill.teachers
    judged = any(task.judge_weight for task in settings.tasks)
    unused_sections = {}
    if not settings.tasks:
        unused_sections["rl"] = "without rl.tasks"
    if not judged:
        unused_sections["judge"] = "without a task that has a judge_weight"
    if not teachers:
        unused_sections["distill"] = "without distill.teachers"
    unused = {}
    for key in known_keys():
        section = key.partition(".")[0]
        if section in unused_sections and key.count(".") == 1 and key not in ("rl.tasks", "distill.teachers"):
            unused[key] = unused_sections[section]
        elif key.startswith("rl.engine.") and not settings.tasks:
            unused[key] = "without rl.tasks"
        elif key.startswith("rl.engine.") and key not in _ENGINE_SWITCHES and not settings.engine.enabled:
            unused[key] = "without an engine in rl.engine.urls or rl.engine.replicas"
    if settings.tasks and settings.engine.enabled:
        unused |= dict.fromkeys(("rl.prefill_tokens", "rl.patience_seconds"), "with rl.engine")
        if settings.engine.replicas:
            unused["rl.engine.key_variable"] = "with rl.engine.replicas, whose key the job draws"
        else:
            unused |= dict.fromkeys(("rl.engine.command", "rl.engine.options"), "without rl.engine.replicas")
    if settings.tasks:
        unused |= dict.fromkeys(_DATASET_KEYS, "with rl.tasks")
        if not any(map(settings.budget_of, settings.tasks)) and not (judged and config.judge.length_limit):
            unused["rl.reference_lengths"] = "without an effort_budget or judge.length_limit"
    return unused


def check_pretrained(config: Config, tokenizer: TokenizerInfo) -> None:
    """Refuses a config whose model or tokenizer is not that of ``model.pretrained``.

    The multi-token prediction (MTP) layer, the draft and the whole vision tower may be added or left out.
    """
    assert config.model.pretrained is not None
    try:
        pretrained = read_held_pretrained(config, config.model.pretrained)
        pretrained.check_files()
        source = pretrained.with_draft()[0] if config.model.num_nextn_predict_layers else pretrained.model
    except InputError as error:
        raise InputError(f"model.pretrained: {error}") from None
    ours = config.model.architecture
    theirs = source.architecture
    # The settings in which the two models may differ.
    free = {"num_nextn_predict_layers", "initializer_range", "media_placeholder_token_id"}
    free |= {part for part in ("vision", "draft_blocks") if not (ours[part] and theirs[part])}
    if changes := differences(*({"model": {k: v for k, v in m.items() if k not in free}} for m in (theirs, ours))):
        raise InputError(
            f"the config changes the model of model.pretrained={config.model.pretrained}: {describe(changes)}"
        )
    if pretrained.lora and config.lora:
        pretrained.check_continues_adapters(config)
    else:
        check_base(config, source)
    own = pretrained.trained_with
    name = pretrained.tokenizer_name()
    if own is None and name:
        from k3train.data.tokenizer import load_tokenizer

        with suppress(InputError):  # A tokenizer that cannot be read says nothing about the data.
            own = load_tokenizer(name).info
    # The tokenizer beside a model in Hugging Face format says nothing if it is too large to be that model's.
    is_known = own is not None and (pretrained.checkpoint or own.vocab_size <= config.model.vocab_size)
    if own and is_known and own.fingerprint != tokenizer.fingerprint:
        raise InputError(
            f"the data was prepared with the tokenizer {tokenizer.name}, which is not that of "
            f"model.pretrained={pretrained.path}. Prepare it with --tokenizer {name or own.name}."
        )


def check_resolved(run: RunDir) -> None:
    """Raises if a run has reached its last step with an open anomaly, so that it does not end as a success.

    An anomaly is a loss spike, divergence or corruption. It is open until it is rolled back, accepted or recovered
    from.
    """
    found = anomalies.open_anomalies(run)
    if not found:
        return
    if found[0].cause == "unknown":
        raise K3Error(
            f"the run has made and saved its last step, but {found[0].reason}. If 'k3 report {run}' shows no spike or "
            f"finding, accept the result with 'k3 checkpoint release {run}'."
        )
    held = found[0].rollback_targets([checkpoint.step for checkpoint in Tier.shared(run).committed()])
    raise K3Error(
        f"the run has made and saved its last step, but {found[0].reason.rstrip('.')}. Go back with "
        f"'k3 rollback {run} --to {min(held, default=0)}', or accept the result with 'k3 checkpoint release {run}'."
    )


def check_chain_runs_exist(paths: Sequence[str]) -> None:
    """Refuses paths that name a run of the built-in ``k3 chain`` with no checkpoint yet. Some recipes start there."""
    named = [path for path in map(locate, paths) if path.parent == locate(BUILTIN_FOLDER)]
    steps = read_chain(None, BUILTIN_FOLDER) if named else []
    runs = [step for step in steps if isinstance(step, TrainStep) and step.folder in named]
    if missing := [run.name for run in runs if not committed(RunDir(run.folder.path))]:
        raise InputError(
            f"the config needs {', '.join(f'{BUILTIN_FOLDER}/{name}' for name in missing)}, where there is no "
            f"checkpoint yet. To make what is missing: k3 chain --until {missing[-1]}"
        )
