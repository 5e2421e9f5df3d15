"""Describes each kind of event in one line, for the terminal, the logs, the report and alerts."""

from __future__ import annotations

from k3train.config.serialize import describe
from k3train.errors import some
from k3train.monitoring.format import amount, batches, one_line, step_range
from k3train.monitoring.provenance import code_name
from k3train.rundir import events
from k3train.rundir.events import Event, SinkFailed

_TIER_PHRASES = {"local": " on the nodes", "remote": " in checkpoint.remote"}
_ACTION_PHRASES = {"restart": "Going on", "requeue": "The job needs other nodes"}
_ENGINE_PHRASES = {"restart": "It starts again", "give_up": "It is not started again", "wait": "It waits for nodes"}


def event_line(event: Event) -> str | None:
    """Returns the event's line for the log and the terminal, or None if the event is not shown."""
    return (
        _attempt_line(event)
        or _node_line(event)
        or _checkpoint_line(event)
        or _training_line(event)
        or _benchmarks_line(event)
    )


def safe_event_text(event: Event) -> str | None:
    """Returns the event's line without a "warning:" prefix, and made safe to show anywhere.

    Unlike `event_line`, it also describes a fault that ended the run.
    """
    if text := event_line(event):
        return one_line(text.removeprefix("warning: "))
    return one_line(_fault_text(event)) if isinstance(event, events.Faulted) else None


def _fault_text(fault: events.Faulted) -> str:
    return f"fault ({fault.fault_class.replace('_', ' ')}): {fault.reason}"


def _plural(count: int, noun: str) -> str:
    return noun if count == 1 else f"{noun}s"


def _attempt_line(event: Event) -> str | None:
    match event:
        case events.Start():
            return f"attempt {event.attempt} starts on {event.host}"
        case events.ConfigChanged() if event.users:
            return f"settings changed after step {event.step} by {', '.join(event.users)}: {describe(event.changes)}"
        case events.ConfigChanged():
            return f"settings changed: {describe(event.changes)}"
        case events.ChangeDue():
            return f"saving step {event.step}, to go on with the changed settings"
        case events.ChangeFailed():
            return f"warning: the run goes on without the change ({describe(event.changes)}): {event.reason}"
        case events.CodeChanged():
            earlier = code_name(event.earlier_code, event.earlier_commit)
            return f"k3train changed: ({earlier}) -> ({code_name(event.code, event.commit)})"
        case events.Ready():
            sizes = f"{amount(event.parameters)} parameters ({amount(event.active_parameters)} active)"
            if event.adapter_parameters:
                sizes += f", with {amount(event.adapter_parameters)} in adapters,"
            return f"{sizes} on {event.ranks} x {event.device}"
        case events.Signalled():
            return f"got {event.signal}: saving at the end of this step"
        case events.RequeueFailed():
            return f"warning: {event.reason}"
        case events.JobHeld() if event.released:
            return f"warning: Slurm held job {event.job} ({event.reason}). It has been released"
        case events.JobHeld():
            return f"warning: job {event.job} is held ({event.reason}). To let it start: scontrol release {event.job}"
        case events.JobRevived():
            return f"warning: {event.reason}. The run is back in the queue as job {event.job}"
        case events.Faulted() if event.action in _ACTION_PHRASES:
            return f"{_fault_text(event).rstrip('.')}. {_ACTION_PHRASES[event.action]}"
        case events.Finished():
            return f"finished at step {event.step}"
        case events.Stopped():
            return f"stopped at step {event.step} ({event.reason})"
        case events.Requeued():
            return f"stopped at step {event.step} ({event.reason}); the job goes back into the queue"
        case events.Failed():
            return f"failed: {event.reason}"
        case events.MlflowBehind():
            return f"warning: MLflow is behind ({event.reason}). Nothing is lost: k3 sync fills it in"
        case events.AlertFailed():
            return f"warning: alerts are not getting through: {event.reason}"
        case SinkFailed():
            return f"warning: the metric sink {event.sink} is behind: {one_line(event.reason)}"
    return None


def _node_line(event: Event) -> str | None:
    match event:
        case events.NodeExcluded():
            return f"excluded {event.node}: {event.reason}"
        case events.NodeReadmitted():
            return f"{event.node} is no longer excluded"
        case events.NodeAwaited():
            return f"warning: {event.node} {event.reason}. It has {event.seconds:g} s to come back"
        case events.LinkFailed():
            return f"warning: {event.node} cannot exchange data with {some(event.peers)}"
        case events.NodeCannotSave():
            return f"warning: {event.node} {event.reason}, while the other nodes can"
        case events.SlowHostFound():
            ranks = f"{_plural(len(event.ranks), 'rank')} {some(map(str, event.ranks), 8)}"
            return f"warning: {event.node} is slow: {ranks} took {event.ratio:.2f} times as long for the same work"
        case events.StacksSaved():
            return f"the stacks of {event.ranks} ranks are in {event.file}"
        case events.NvmlUnread():
            return f"warning: NVML cannot be read, so the GPUs' load and temperature are not recorded: {event.reason}"
        case events.KernelsChosen():
            return _kernels_line(event)
        case events.KernelFailed():
            backend = f"the {event.backend} backend of {event.operator}"
            return f"warning: {backend} FAILED its check, and is not used: {event.reason}"
    return None


def _kernels_line(event: events.KernelsChosen) -> str:
    operators: dict[str, list[str]] = {}
    for operator, backend in event.choice.items():
        operators.setdefault(backend, []).append(operator)
    listed = "; ".join(f"{backend} for {', '.join(names)}" for backend, names in operators.items())
    return f"kernels: {listed}" if event.tried else f"kernels, as recorded: {listed}"


def _checkpoint_line(event: Event) -> str | None:
    match event:
        case events.Resumed():
            return f"resumed from the checkpoint of step {event.step}{_tier_phrase(event.tier)}"
        case events.Saved() if event.tier != "local":  # Local saves come every few steps.
            cost = f"{amount(event.bytes, 'B')} in {event.seconds:.1f} s"
            return f"saved step {event.step}{_tier_phrase(event.tier)} ({cost})"
        case events.SaveFailed():
            return f"warning: a save{_tier_phrase(event.tier)} failed, and will be tried again: {event.reason}"
        case events.PruneFailed():
            return f"warning: {event.reason}"
        case events.SavePutOff():
            return f"warning: the save of step {event.step} is put off until the last one has been written"
        case events.SaveUnmirrored():
            return f"warning: from step {event.step}, some shards on the nodes have one copy only: {event.reason}"
        case events.CheckpointDamaged():
            return f"warning: the checkpoint of step {event.step} is damaged, and is not uploaded: {event.reason}"
        case events.CheckpointSkipped():
            return f"skipped the checkpoint of step {event.step}{_tier_phrase(event.tier)}: {event.reason}"
        case events.CopySkipped():
            return f"warning: a shard of step {event.step} came from its other copy: {event.reason}"
        case events.RemoteUnread():
            return f"warning: checkpoint.remote cannot be read: {event.reason}"
        case events.UploadUnderWay():
            return f"uploading step {event.step}: {event.sent} of {event.shards} shards have arrived"
        case events.UploadAbandoned():
            return f"warning: checkpoint.remote is behind ({event.reason}). k3 sync tries again"
    return None


def _tier_phrase(tier: str) -> str:
    return _TIER_PHRASES.get(tier, "")


def _training_line(event: Event) -> str | None:
    match event:
        case events.StageBegan():
            batch = f"{event.global_batch} sequences of {event.seq_len} tokens"
            return f"stage {event.stage} begins at step {event.step}: {batch}"
        case events.DataWarning():
            return f"warning: {event.reason}"
        case events.RateChanged():
            return _rate_change_line(event)
        case events.DataChanged():
            change = f"fingerprint {event.earlier_fingerprint[:8]} -> {event.fingerprint[:8]}"
            return f"from step {event.step}, {event.path} holds other data, as accepted by --new-data ({change})"
        case events.ValidationChanged():
            return f"warning: from step {event.step}, {event.metric} is on another validation set: {event.reason}"
        case events.ValidationSkipped():
            return f"warning: step {event.step} has no {', '.join(event.metrics) or 'validation'}: {event.reason}"
        case events.Evaluating():
            activity = "evaluating" if event.step is None else f"validating step {event.step}"
            return f"{activity}: {event.done:,} of {event.total:,} {event.unit}"
        case events.StepSkipped():
            return f"warning: step {event.step} had a gradient that was not finite, and changed nothing"
        case events.ExpertCollapse():
            load = f"one expert has {event.expert_load:.1f} times its share"
            return f"warning: routing collapsed by step {event.step}: {load}"
        case events.Spike():
            return f"warning: the loss spiked to {event.loss:.4f} at step {event.step}, from about {event.expected:.4f}"
        case events.Divergence(check="loss"):
            return f"warning: the run has diverged at step {event.step}: {event.reason}"
        case events.Divergence():
            return f"warning: step {event.step} may have been miscomputed: {event.reason}"
        case events.ReplayAgrees():
            return f"the replay up to step {event.step} agrees with its first results"
        case events.RolledBack():
            skipped = f", skipping {batches(*event.skip)}" if event.skip else ""
            return f"rolled back from step {event.from_step} to {event.step}{skipped} ({event.reason})"
        case events.RollbackFailed():
            return f"warning: the run is not rolled back: {event.reason}"
        case events.Profiled():
            steps = step_range(event.step, event.step + event.steps - 1)
            return f"traced {steps} into {event.files[0].rpartition('/')[0]}"
        case events.ProfileFailed():
            return f"warning: tracing failed: {event.reason}"
        case events.EnvironmentFailed():
            rollouts = f"{event.count} {_plural(event.count, 'rollout')} of {event.domain}"
            return f"warning: {rollouts} failed in {_step_range_of(event)}: {event.reason}"
        case events.VerdictsLost():
            verdicts = f"{event.count} of the judge's verdicts"
            return f"warning: {verdicts} went missing in {_step_range_of(event)}: {event.reason}"
        case events.NoAdvantage():
            groups = f"{event.count} {_plural(event.count, 'prompt')}"
            return (
                f"warning: {_step_range_of(event)} changed no weight: for each of {groups}, all answers had one reward"
            )
        case events.JudgeBiased():
            matches = f"{event.count} matches by {_step_range_of(event)}"
            return f"warning: the judge goes by the order of the answers: of {matches}, {event.reason}"
        case events.DumpFailed():
            rollouts = f"{event.count} {_plural(event.count, 'rollout')}"
            return f"warning: the dump lost {rollouts} by {_step_range_of(event)}: {event.reason}"
        case events.RolloutsRestarted():
            prompts = f"{event.prompts} {_plural(event.prompts, 'prompt')}"
            return f"the paused rollouts of {prompts} start again in step {event.step}: {event.reason}"
        case events.EngineDown():
            outcome = "Its rollouts go on at the others, or wait for one"
            return f"warning: the engine at {event.url} is down: {event.reason}. {outcome}"
        case events.EngineBack():
            return f"the engine at {event.url} is up, with the current weights"
        case events.EngineStarted():
            return f"engine {event.replica} has started on {some(event.nodes)}, at {event.url}"
        case events.EngineFailed():
            where = f" on {event.node}" if event.node else ""
            log = f". Its log is {event.log}" if event.log else ""
            outcome = _ENGINE_PHRASES[event.action]
            return f"warning: engine {event.replica}{where} {event.reason.rstrip('.')}. {outcome}{log}"
    return None


def _benchmarks_line(event: Event) -> str | None:
    match event:
        case events.BenchmarksStarted():
            return f"{event.job} scores step {event.step} on the benchmarks"
        case events.BenchmarksScored():
            scores = ", ".join(f"{name} {value:.4g}" for name, value in event.scores.items())
            return f"benchmarks at step {event.step}: {scores}"
        case events.BenchmarksFailed(step=None):
            return f"warning: the benchmarks' sidecar failed: {event.reason}"
        case events.BenchmarksFailed():
            outcome = "; it is given up, and no longer held" if event.gave_up else ""
            return f"warning: step {event.step} has no benchmark scores: {event.reason}{outcome}"
    return None


def _rate_change_line(event: events.RateChanged) -> str:
    points = {event.step: event.rate, event.top_step: event.top_rate, event.last_step: event.last_rate}
    schedule = ", ".join(f"{rate:.3g} at step {step}" for step, rate in points.items())
    hint = ". To warm up to the schedule, resume with optim.rewarm_steps=N" if event.below_schedule else ""
    return f"the learning rate goes on from {event.earlier_rate:.3g}: {schedule}{hint}"


def _step_range_of(event: events.Recurring) -> str:
    return step_range(event.step, event.last_step or event.step)


def topic_of(event: Event) -> tuple[str, str | None]:
    """Returns a key that is equal for an event and its repeats: its kind, and its tier, node, domain, URL or sink."""
    match event:
        case events.SaveFailed() | events.PruneFailed():
            return event.kind, event.tier
        case events.SlowHostFound():
            return event.kind, event.node
        case events.EnvironmentFailed():
            return event.kind, event.domain
        case events.EngineDown() | events.EngineBack():
            return event.kind, event.url
        case events.EngineFailed():
            return event.kind, f"{event.replica} {event.action == 'wait'}"
        case SinkFailed():
            return event.kind, event.sink
    return event.kind, None
