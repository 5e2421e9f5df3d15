"""Resolves a config's lengths into steps: those given in tokens, the run's last step, and an anneal's start.

Only the loader calls it. A saved config holds the results, so that everything else deals in steps.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from k3train.config.batch_ramp import check_ramp
from k3train.config.phases import phase_at, phases_of
from k3train.config.schema import Config
from k3train.config.token_counts import TokenCounts
from k3train.config.units import DECAY_KEYS, DECAY_LENGTH_KEYS, DECAY_START_KEYS, Source, derived_steps, token_lengths
from k3train.errors import InputError

State = dict[str, Any]
# Returns the state of the checkpoint from which the run in a directory goes on, if it has one.
FindState = Callable[[str], State | None]
# What decides the run's last step.
_End = Literal["steps", "tokens", "stages", "decay"]

_RUN_LENGTH_KEY = re.compile(r"train\.(steps|tokens)|stages(\.\d+(\.(steps|tokens))?)?")
# The keys on which the number of steps in some length depends.
_SCHEDULE_KEY = re.compile(
    r"train\.(steps|tokens|global_batch|batch_ramp_\w+)|data\.seq_len|optim\.(warmup|decay)_\w+|stages(\..+)?"
)
# The settings that a phase may have of its own, by the key that they replace.
_PHASE_FIELDS = {
    "data.sources": "sources",
    "data.seq_len": "seq_len",
    "train.global_batch": "global_batch",
    "train.micro_batch": "micro_batch",
    "train.qat": "qat",
}


@dataclass(frozen=True)
class Start:
    """How a config comes to be used."""

    find_state: FindState
    is_saved: bool = False  # It is a run's saved config, whose steps stand unless something changes them.
    is_branch: bool = False


def resolve_lengths(config: Config, sources: Sequence[Source], start: Start) -> Config:
    """Returns the config with all its lengths in steps. `sources` are where its settings came from, in order."""
    if config.rl.tasks and (derived_steps(config) or config.train.batch_ramp_start):
        raise InputError(
            "a step of rl.tasks has as many tokens as its rollouts, so give the run's lengths in steps, not in tokens, "
            "and no batch ramp"
        )
    # The sources after the last one that k3train wrote.
    first_new = max((index + 1 for index, source in enumerate(sources) if source.is_resolved), default=0)
    new = sources[max(first_new, start.is_saved) :]
    changes_schedule = any(_SCHEDULE_KEY.fullmatch(key) for source in new for key in source.settings)
    needs_state = derived_steps(config) or config.train.batch_ramp_start or any(s.given(DECAY_KEYS) for s in new)
    state = start.find_state(config.run.dir) if needs_state or start.is_branch else None

    end = _end_of(config, sources, new)
    if state and start.is_saved and _anneals_now(config, new, state, is_branch=start.is_branch):
        config = _anneal_from(config, state["step"])
        end = "decay"
    if state and start.is_branch:
        config = _with_overrides_in_phase(config, new, state["step"] + 1)
    if start.is_saved and not (changes_schedule or _has_other_tokens(config, state)):
        return config
    if end != "tokens":
        config = config.replace(train={"tokens": None})
    is_new = state is None and not start.is_saved
    if config.train.batch_ramp_start:
        check_ramp(config, is_new=is_new)
    config = _in_steps(_with_ramp_in_steps(config, state), end, state)

    if is_new:
        _check_warmup_ends_first(config)
        if first_new and not changes_schedule:
            _check_agrees(config, sources[first_new - 1])
    return config


def recounted(config: Config, state: State) -> Config:
    """Returns a resolved config with its lengths in tokens counted anew, for a run that goes on from `state`."""
    if not derived_steps(config):
        return config
    return _in_steps(_with_ramp_in_steps(config, state), _end_of(config, (), ()), state)


def _has_other_tokens(config: Config, state: State | None) -> bool:
    """Returns whether a length in tokens differs from the checkpoint's, as after an edit of the saved config."""
    return bool(state and token_lengths(config) != token_lengths(Config.model_validate(state["config"])))


def _run_length_keys(source: Source) -> list[str]:
    keys = [key for key in source.settings if _RUN_LENGTH_KEY.fullmatch(key)]
    return [setting.key for setting in source.given(keys)]


def _end_of(config: Config, sources: Sequence[Source], new: Sequence[Source]) -> _End:
    """Returns what decides the run's last step. `new` are the `sources` that k3train has not resolved before."""
    optim = config.optim
    has_start = optim.decay_start_step is not None or optim.decay_start_tokens is not None
    is_placed = has_start and (optim.decay_steps or optim.decay_tokens)
    is_length_typed = any(map(config.was_typed, _length_keys(new)))
    if is_placed and any(source.given(DECAY_KEYS) for source in new) and not is_length_typed:
        return "decay"
    if given := [keys for source in new if (keys := _run_length_keys(source))]:
        if "train.tokens" in given[-1] and config.train.tokens:
            return "tokens"
        if config.stages and given[-1][-1] != "train.steps":
            return "stages"
        return "tokens" if config.train.tokens else "steps"
    if config.train.tokens:
        return "tokens"
    # A resolved config ends as it did: with its decay, or with its phases. That matters if those are in tokens.
    if is_placed and config.train.steps == (optim.decay_start_step or 0) + (optim.decay_steps or 0):
        return "decay"
    lacks_steps = sources and not any(source.given(["train.steps"]) for source in sources)
    if config.stages and (lacks_steps or config.train.steps == sum(phase.steps for phase in config.stages)):
        return "stages"
    return "steps"


def _length_keys(sources: Sequence[Source]) -> list[str]:
    return [key for source in sources for key in _run_length_keys(source)]


def _anneals_now(config: Config, new: Sequence[Source], state: State, *, is_branch: bool) -> bool:
    """Returns whether the overrides ask for a decay that begins at the checkpoint.

    They do if they give only its length, to a branch or to a finished run. A run that is under way keeps its end.
    """
    has_length = any(source.given(DECAY_LENGTH_KEYS) for source in new)
    is_placed = any(source.given(DECAY_START_KEYS) for source in new) or _length_keys(new)
    is_finished = state["step"] >= config.train.steps and config.optim.decay_start_step is None
    return has_length and not is_placed and (is_branch or is_finished)


def _anneal_from(config: Config, step: int) -> Config:
    """Returns the config with a decay that begins after `step`, and with no phase after the one of `step`."""
    config = config.replace(optim={"decay_start_step": step, "decay_start_tokens": None})
    return config.model_copy(update={"stages": config.stages[: phase_at(config, step).index + 1]})


def _with_overrides_in_phase(config: Config, new: Sequence[Source], step: int) -> Config:
    """Returns the config in which the phase of `step` takes the overrides, such as ``data.sources``, over its own."""
    if not config.stages:
        return config
    index = phase_at(config, step).index
    keys = {key for source in new for key in source.settings}
    cleared = [name for key, name in _PHASE_FIELDS.items() if key in keys and f"stages.{index}.{name}" not in keys]
    return _with_phase(config, index, dict.fromkeys(cleared))


def _with_phase(config: Config, index: int, fields: dict[str, Any]) -> Config:
    stages = list(config.stages)
    stages[index] = stages[index].model_copy(update=fields)
    return config.model_copy(update={"stages": tuple(stages)})


def _with_ramp_in_steps(config: Config, state: State | None) -> Config:
    """Returns the config with the shortest batch ramp that holds ``train.batch_ramp_tokens``, if that is set."""
    tokens = config.train.batch_ramp_tokens
    if tokens is None:
        return config

    def tokens_in_ramp(steps: int) -> int:
        ramped = _with_phases_in_steps(config.replace(train={"batch_ramp_steps": steps}), state)
        return TokenCounts(ramped, state).until(steps)

    steps = bisect.bisect_left(range(tokens), tokens, lo=1, key=tokens_in_ramp)
    return config.replace(train={"batch_ramp_steps": steps})


def _with_phases_in_steps(config: Config, state: State | None) -> Config:
    for index, phase in enumerate(config.stages):
        if phase.tokens:
            counts = TokenCounts(config.model_copy(update={"stages": config.stages[: index + 1]}), state)
            steps = counts.steps_for(phase.tokens, after=phases_of(config)[index].first_step - 1)
            config = _with_phase(config, index, {"steps": steps})
    return config


def _in_steps(config: Config, end: _End, state: State | None) -> Config:
    """Returns the config with its phases, warm-up, decay and length in steps. Its ramp is in steps already."""
    config = _with_phases_in_steps(config, state)
    counts = TokenCounts(config, state)
    optim = config.optim
    warmup = optim.warmup_steps if optim.warmup_tokens is None else counts.steps_for(optim.warmup_tokens)
    start = optim.decay_start_step if optim.decay_start_tokens is None else counts.steps_for(optim.decay_start_tokens)
    decay = optim.decay_steps
    if optim.decay_tokens and start is not None:
        decay = counts.steps_for(optim.decay_tokens, after=start)

    last_step = config.train.steps
    if end == "tokens":
        last_step = counts.steps_for(config.train.tokens or 0)
    elif end == "stages":
        last_step = sum(phase.steps for phase in config.stages)
    elif end == "decay":
        last_step = (start or 0) + (decay or 0)

    if optim.decay_tokens and start is None:
        decay = counts.last_steps_for(optim.decay_tokens, last_step)
    return config.replace(
        train={"steps": last_step}, optim={"warmup_steps": warmup, "decay_start_step": start, "decay_steps": decay}
    )


def _check_warmup_ends_first(config: Config) -> None:
    optim = config.optim
    if optim.decay_start_step is not None and optim.decay_start_step < (optim.warmup_steps or 0):
        raise InputError(
            f"the decay starts after step {optim.decay_start_step}, within the warm-up of {optim.warmup_steps} steps. "
            "Start it later, or lower optim.warmup_steps."
        )


def _check_agrees(config: Config, resolved: Source) -> None:
    """Refuses a resolved config that was edited, so that a length in steps is no longer the one in tokens."""
    derived = derived_steps(config)
    for setting in resolved.given(derived):
        if setting.value != str(derived[setting.key]):
            raise InputError(
                f"{setting.origin}: {setting.key} is also given in tokens, which make {derived[setting.key]} steps, "
                f"not {setting.value}. Remove one of the two."
            )
