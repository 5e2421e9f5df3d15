"""Journal entries and quantities in words."""

from __future__ import annotations

import re

from k3train.config.saving import describe
from k3train.errors import some
from k3train.monitoring.headline import beside_headline, has_rollouts, of_validation, reward_words
from k3train.rundir.journal import Entry

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_EVENTS = {
    "start": "attempt {attempt} starts on {host}",
    "resume": "resumed from the checkpoint of step {step}{where}",
    "checkpoint_skipped": "skipped the checkpoint of step {step}{where}: {reason}",
    "copy_skipped": "warning: a shard of step {step} came from its other copy: {reason}",
    "checkpoint_failed": "warning: a save{where} failed, and will be tried again: {reason}",
    "checkpoint_put_off": "warning: the save of step {step} is put off until the last one has been written",
    "checkpoint_unmirrored": "warning: from step {step}, some shards on the nodes have one copy only: {reason}",
    "checkpoint_damaged": "warning: the checkpoint of step {step} is damaged, and is not uploaded: {reason}",
    "upload_abandoned": "warning: checkpoint.remote is behind ({reason}). k3 sync tries again",
    "requeue_failed": "warning: {reason}",
    "remote_unread": "warning: checkpoint.remote cannot be read: {reason}",
    "kernel_failed": "warning: the {backend} form of {operator} FAILED its check, and is not used: {reason}",
    "node_excluded": "excluded {node}: {reason}",
    "node_readmitted": "{node} is no longer excluded",
    "stacks": "the stacks of {ranks} ranks are in {file}",
    "signal": "got {signal}: saving at the end of this step",
    "stage": "stage {stage} begins at step {step}: {global_batch} sequences of {seq_len} tokens",
    "data_warning": "warning: {reason}",
    "step_skipped": "warning: step {step} had a gradient that was not finite, and changed nothing",
    "expert_collapse": "warning: routing collapsed by step {step}: one expert has {expert_load:.1f} times its share",
    "spike": "warning: the loss spiked to {loss:.4f} at step {step}, from about {expected:.4f}",
    "environment_failed": "warning: {count} rollout{s} of {domain} failed in {steps}: {reason}",
    "verdicts_lost": "warning: {count} of the judge's verdicts went missing in {steps}: {reason}",
    "rollouts_restarted": "the paused rollouts of {prompts} prompt{s} start again in step {step}: {reason}",
    "rollback_failed": "warning: the run is not rolled back: {reason}",
    "divergence": "warning: step {step} may have been miscomputed: {reason}",
    "replay_agrees": "the replay up to step {step} agrees with its first results",
    "profile_failed": "warning: tracing failed: {reason}",
    "nvml_unread": "warning: NVML cannot be read, so the GPUs' load and temperature are not recorded: {reason}",
    "mlflow_behind": "warning: MLflow is behind ({reason}). Nothing is lost: k3 sync fills it in",
    "alert_failed": "warning: alerts are not getting through: {reason}",
    "finished": "finished at step {step}",
    "stopped": "stopped at step {step} ({reason})",
    "requeued": "stopped at step {step} ({reason}); the job goes back into the queue",
    "failed": "failed: {reason}",
}
RECURRING = ("environment_failed", "verdicts_lost")  # These can come in every step.
_PLACES = {"local": " on the nodes", "remote": " in checkpoint.remote"}
_ACTIONS = {"restart": "Going on", "requeue": "The job needs other nodes"}


def printable(text: str) -> str:
    """Text from logs or data must not steer the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def amount(value: float, unit: str = "") -> str:
    for prefix in ("", "k", "M", "G" if unit else "B", "T", "P"):
        if value < 999.5 or prefix == "P":
            break
        value /= 1000
    return f"{value:.3g}{' ' if unit else ''}{prefix}{unit}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 0):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"


def _steps(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first} to {last}"


def batches(first: int, last: int) -> str:
    return f"the {'batch' if first == last else 'batches'} of {_steps(first, last)}"


def event_line(event: Entry) -> str | None:
    kind, where = event["kind"], _PLACES.get(event.get("tier", ""), "")
    if kind == "fault":
        kind_of_fault, action = event["class"].replace("_", " "), _ACTIONS.get(event["action"])
        return action and f"fault ({kind_of_fault}): {event['reason'].rstrip('.')}. {action}"
    if kind == "checkpoint" and event.get("tier") == "local":
        return None  # Every few steps.
    if kind == "ready":
        sizes = f"{amount(event['parameters'])} parameters ({amount(event['active_parameters'])} active)"
        return f"{sizes} on {event['ranks']} x {event['device']}"
    if kind == "checkpoint":
        return f"saved step {event['step']}{where} ({amount(event['bytes'], 'B')} in {event['seconds']:.1f} s)"
    if kind == "kernels":
        choice = event["choice"]
        users = {backend: [name for name in choice if choice[name] == backend] for backend in choice.values()}
        listed = "; ".join(f"{backend} for {', '.join(names)}" for backend, names in users.items())
        return f"kernels{'' if event['tried'] else ', as recorded'}: {listed}"
    if kind == "rollback":
        skipped = f", skipping {batches(*event['skip'])}" if event["skip"] else ""
        return f"rolled back from step {event['from_step']} to {event['step']}{skipped} ({event['reason']})"
    if kind == "slow_host":
        ranks = f"rank{'s' * bool(event['ranks'][1:])} {some(map(str, event['ranks']), 8)}"
        return f"warning: {event['node']} is slow: {ranks} took {event['ratio']:.2f} times as long for the same work"
    if kind == "profile":
        last = event["step"] + event["steps"] - 1
        return f"traced {_steps(event['step'], last)} into {event['files'][0].rpartition('/')[0]}"
    if kind == "config_changed":
        return f"settings changed: {describe(event['changes'])}"
    if kind in (*RECURRING, "rollouts_restarted"):
        steps = _steps(event["step"], event.get("last_step") or event["step"])
        count = event.get("count", event.get("prompts"))
        return _EVENTS[kind].format_map(event | {"steps": steps, "s": "s" * (count != 1)})
    return _EVENTS[kind].format_map(event | {"where": where}) if kind in _EVENTS else None


def headline_words(figures: Entry, name: str) -> str:
    return f"{name} {(reward_words if name == 'reward' else number)(figures.get(name))}"


def step_summary(line: Entry) -> str:
    first = headline_words(line, "reward" if has_rollouts(line) else "loss")
    parts = [first, *beside_headline(line), f"{amount(line['tokens_per_second'])} tokens/s"]
    return "  ".join(parts + ([f"MFU {line['mfu']:.1%}"] if "mfu" in line else []))


def step_line(line: Entry, steps: int) -> str:
    parts = [
        f"step {line['step']}/{steps}",
        step_summary(line),
        f"grad norm {number(line['grad_norm'])}",
        f"lr {line['lr']:.2e}",
    ]
    if "expert_load" in line:
        parts.append(f"busiest expert {line['expert_load']:.2f}x")
    if "val_loss" in line:
        parts.append(f"validation loss {number(line['val_loss'])}")
    return "  ".join(parts + of_validation(line))
