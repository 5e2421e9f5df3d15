"""``k3 plan``: works out the hardware and the number of GPUs, ranks the layouts, and rehearses one on fake tensors.

A layout is a choice of parallel degrees and memory settings. The ranking uses estimates. A rehearsal runs a real
training step on tensors without storage, to measure its peak memory and to trace its time.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from k3train.checkpoint.store.tiers import newest_step
from k3train.config import Config
from k3train.config.flops import IMAGE_TOKENS, images_per_sequence
from k3train.config.parallel_checks import fit_to_ranks, world_size
from k3train.config.yaml_reader import parse_override
from k3train.errors import InputError
from k3train.launch.memory_check import conditions_of, kinds_asked_for
from k3train.planner.checkpoint_interval import Reliability
from k3train.planner.hardware import GIB, KINDS, Hardware, hardware_of
from k3train.planner.plan import Planner
from k3train.planner.trace.step_time import StepTime
from k3train.rundir import RunDir
from k3train.workflows.config_source import load_config_or_run, names_a_run
from k3train.workflows.plan_schedule import whole_run

_DRAFT_TRAIN_MODULE = "k3train.posttrain.draft.train_module:DraftTrainModule"


class PlanJob:
    """Plans one config on one set of GPUs: call `rank_layouts` and then `rehearse`, or for a draft `rehearse_draft`.

    Args:
        name: A recipe, a YAML file or a run directory.
        overrides: ``key=value`` settings. The search leaves these keys as they are.
        gpus: How many GPUs to plan for. By default, as many as the config asks for.
        gpu: Their kind. By default, the smallest kind that the config's ``slurm`` section asks for, or else H100.
        hardware: Fields of `Hardware` that replace those of the kind. None leaves a field as it is.
        media_share: The share of the tokens that come from images.
        price: The price of a GPU-hour, in place of ``budget.price``.
        from_step: The budget counts the steps after this one. By default all, or those that a next stage adds.
    """

    def __init__(
        self,
        name: str,
        overrides: list[str],
        *,
        gpus: int | None,
        gpu: str | None,
        hardware: Mapping[str, Any],
        media_share: float,
        price: float | None = None,
        from_step: int | None = None,
    ) -> None:
        self._fixed_keys = _fixed_keys(overrides)
        self.config = _load_config(name, overrides)
        if price:
            self.config = self.config.replace(budget={"price": price})
        run = RunDir(self.config.run.dir)
        self._run = run if (names_a_run(name) or self.config.run.next_stage) and run.exists() else None
        self._from_step = self._counted_after(from_step, self._run if not names_a_run(name) else None)
        self.hardware = _choose_hardware(self.config, gpu, hardware)
        self._gpus = gpus or self._gpus_asked_for()
        self._media_share = media_share
        self._configs: Mapping[str, Config | None] = {}  # Of the "best" and the "given" layout, once they are ranked.

    def rank_layouts(self, top: int, reliability: Mapping[str, float | None]) -> dict[str, Any]:
        """Returns the plan as ``k3 plan --json`` prints it. `reliability` has fields of `Reliability`, or None."""
        gc.set_threshold(100_000)  # The search makes millions of small objects, and keeps many.
        conditions = conditions_of(self.config, self._media_share)
        self._media_share = conditions.media_share  # For the rehearsal. It is 0 in RL, whatever was asked for.
        assumed = Reliability(**_without_none(reliability))
        planner = Planner(self.config, self._fixed_keys, self.hardware, conditions, assumed, self._from_step)
        plan, self._configs = planner.plan(self._gpus, top)
        return plan | whole_run(self.config, self._run, self._from_step)

    def rehearse(self, plan: dict[str, Any], progress: Callable[[str], None], *, given: bool) -> dict[str, Any] | None:
        """Runs a training step on fake tensors, and returns its peak memory, whether that fits, and its time.

        With `given` it uses the config's own layout, and otherwise the best of `plan`. It returns None if there is no
        such layout.
        """
        from k3train.planner.dry_run.rehearse import rehearse

        name = "given" if given else "best"
        config = self._configs[name]
        if config is None:
            return None
        layout = plan["given"] if given else plan["layouts"][0]
        seq_len = layout["seq_len"]
        # The plan rounds the share to whole images in a sequence, so the rehearsal must too.
        media_share = images_per_sequence(seq_len, self._media_share) * IMAGE_TOKENS / seq_len
        hardware = replace(self.hardware, gpus_per_node=plan["hardware"]["gpus_per_node"])
        measured = rehearse(on_nodes_of(config, hardware), media_share=media_share, progress=progress, traced=True)
        time = StepTime(measured.pop("trace"), hardware)
        result = self._with_verdict(name, measured) | time.summary()
        if layout["rollouts"]:  # Only training is rehearsed. RL's other phases must fit as they were planned.
            for phase, gib in layout["rollouts"]["peak_memory_gib_by_phase"].items():
                if phase != "training" and gib * GIB > self.hardware.usable_bytes:
                    result["fits"] = False
        return result

    def rehearse_draft(self, progress: Callable[[str], None]) -> dict[str, Any]:
        """Rehearses the tuning of a draft model in the config's own layout. The planner has no model of that step."""
        from k3train.planner.dry_run.rehearse import rehearse

        config = on_nodes_of(fit_to_ranks(self.config, self._gpus, "--gpus"), self.hardware)
        measured = rehearse(config, media_share=self._media_share, progress=progress, trainer=_DRAFT_TRAIN_MODULE)
        return self._with_verdict("given", measured)

    def _with_verdict(self, layout: str, measured: dict[str, Any]) -> dict[str, Any]:
        peak = max(stage["peak_bytes"] for stage in measured["stages"])
        return {"layout": layout, "peak_memory_gib": peak / GIB, "fits": peak <= self.hardware.usable_bytes} | measured

    def _counted_after(self, from_step: int | None, earlier_stage: RunDir | None) -> int:
        """Returns the step after which the budget counts. `earlier_stage` is the run that a next stage goes on from."""
        steps = self.config.train.steps
        if from_step is None:
            reached = newest_step(earlier_stage) if earlier_stage else None
            return reached if reached and reached < steps else 0
        if from_step >= steps:
            raise InputError(f"--from-step {from_step} leaves no step to count: the run ends at step {steps}")
        return from_step

    def _gpus_asked_for(self) -> int:
        """Returns the number of GPUs that the config asks for.

        That comes from ``slurm.nodes``. It comes from the parallel degrees instead if the config describes no nodes, or
        if the overrides set ``parallel.dp`` but not ``slurm.nodes``.
        """
        slurm = self.config.slurm
        per_node = slurm.ranks_per_node or slurm.gres_gpus or slurm.gpus_per_node
        only_dp_is_fixed = "parallel.dp" in self._fixed_keys and "slurm.nodes" not in self._fixed_keys
        names_no_nodes = per_node is None and slurm.nodes == 1
        if only_dp_is_fixed or names_no_nodes:
            return world_size(self.config)
        if not per_node:
            per_node = 1 if self.config.train.device == "cpu" else self.hardware.gpus_per_node
        return slurm.nodes * per_node


def on_nodes_of(config: Config, hardware: Hardware) -> Config:
    """Returns `config` with the ``parallel.ranks_per_node`` that its job would find on `hardware`."""
    return config.replace(parallel={"ranks_per_node": config.parallel.ranks_per_node or hardware.gpus_per_node})


def _fixed_keys(overrides: list[str]) -> frozenset[str]:
    """Returns the keys that the overrides set. ``parallel.dp=null`` fixes nothing: it leaves dp to the job's size."""
    settings = [setting for text in overrides for setting in parse_override(text)]
    keys = {setting.key for setting in settings}
    if any(setting.key == "parallel.dp" and setting.value is None for setting in settings):
        keys.remove("parallel.dp")
    return frozenset(keys)


def _load_config(name: str, overrides: list[str]) -> Config:
    config = load_config_or_run(name, overrides, needs_data=False)
    # As in k3 submit, asking for GPUs overrules a recipe's train.device=cpu.
    asks_for_gpus = config.slurm.gres_gpus or config.slurm.gpus_per_node
    if asks_for_gpus and not names_a_run(name) and not config.was_typed("train.device"):
        return config.replace(train={"device": "cuda"})
    return config


def _choose_hardware(config: Config, gpu: str | None, changes: Mapping[str, Any]) -> Hardware:
    """Returns the GPU kind's figures, replaced by what the config says of them, and then by `changes`."""
    if gpu:
        kind = hardware_of(gpu)
    else:
        requested_gpus = [KINDS[name] for name in kinds_asked_for(config)] or [KINDS["h100"]]
        kind = min(requested_gpus, key=lambda candidate: candidate.memory_gib)
    fields = _without_none({"tflops": config.train.peak_tflops, "gpus_per_node": _gpus_per_node(config)})
    fields |= _without_none(changes)
    if "memory_gib" in fields and not gpu:  # With another amount of memory, it is no longer the default kind.
        fields["name"] = "GPU"
    return replace(kind, **fields)


def _gpus_per_node(config: Config) -> int | None:
    """Returns the size of a node if the user gave it. A recipe's value says nothing about the user's nodes."""
    slurm = config.slurm
    if slurm.ranks_per_node and config.was_typed("slurm.ranks_per_node"):
        return slurm.ranks_per_node
    if slurm.gpus_per_node and config.was_typed("slurm.gpus_per_node"):
        return slurm.gpus_per_node
    return slurm.gres_gpus


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
