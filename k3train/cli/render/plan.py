"""Turns the result of ``k3 plan`` into text. Every `Values` here is a part of what ``k3 plan --json`` prints.

The "given" layout is the one in the user's config, as opposed to those that the search found. A "peak" is a GPU's peak
memory. A memory policy says, for each kind of activation, whether it is kept, recomputed, stored in FP8 or offloaded. A
rehearsal runs a layout on fake tensors, to measure what the plan estimates.
"""

from __future__ import annotations

import shlex
import textwrap
from collections.abc import Collection, Sequence
from typing import Any

from k3train.cli.render.plan_engines import engine_facts, engines_heading
from k3train.cli.render.plan_run import budget_text, schedule_text, sources_text
from k3train.cli.render.table import table
from k3train.config.memory import KINDS
from k3train.monitoring.budget.text import figure
from k3train.monitoring.format import amount, duration, significant_duration
from k3train.planner.hardware import GIB
from k3train.planner.search import MOST_GPUS

Values = dict[str, Any]
_WIDTH = 116
_MAX_STAGES_SHOWN = 8
# The words for some of the JSON's keys and values.
_BACKEND_NAMES = {"triton": "Triton", "torch": "PyTorch"}
_GPU_MEMORY_USES = {"gathered_weights": "gathered"}
_HOST_MEMORY_USES = {
    "checkpoint_snapshot": "the checkpoint's snapshot",
    "local_checkpoints": "checkpoints in /dev/shm",
    "paused_rollouts": "paused rollouts",
}
_RL_PHASES = {"training": "in training", "sampling": "in sampling", "teacher": "under a teacher"}


def _table(rows: Sequence[Sequence[object]], left: Collection[int] = (0,)) -> str:
    """Returns an indented table. Its columns are right-aligned, except those in `left`."""
    right = [column for column in range(len(rows[0])) if column not in left]
    return "\n".join(table(rows, right=right, indent="  "))


def _wrapped_fields(rows: dict[str, str]) -> str:
    """Returns names and sentences in two columns, with the sentences wrapped."""
    return "\n".join(
        textwrap.fill(text, _WIDTH, initial_indent=f"  {name:<13}", subsequent_indent=" " * 15)
        for name, text in rows.items()
    )


def _unit(gib: float) -> tuple[str, float]:
    """Returns the unit for a table whose largest size is `gib`, and how many of that unit make a GiB."""
    return ("GiB", 1) if gib >= 1 else ("MiB", 1024)


def _size(gib: float) -> str:
    name, scale = _unit(gib)
    return f"{gib * scale:,.{1 if gib * scale < 100 else 0}f} {name}"


def _memory_policy(memory: dict[str, str], has_vision: bool) -> str:
    """Summarizes a layout's ``memory`` section in a few words, such as "recompute sublayers, optimizer on host"."""
    kinds = [kind for kind in KINDS if kind != "dispatch" and (has_vision or kind != "vision")]
    default = memory["activations"]
    # Recomputing the residuals means activation checkpointing of whole layers.
    if memory["residuals"] == "recompute":
        words = ["recompute layers"]
        if default not in ("keep", "recompute"):
            words.append(f"{default} their inputs")
    elif all(memory[kind] == ("keep" if kind == "residuals" else "recompute") for kind in kinds):
        words = ["recompute sublayers"]
    else:
        words = _default_and_exceptions(memory, kinds)
    if any("offload" in memory[kind] for kind in KINDS):
        words.append(f"window {memory['offload_window']}")
    if on_host := [name for name in ("optimizer", "gradients") if memory[name] == "host"]:
        words.append(f"{'+'.join(on_host)} on host")
    return ", ".join(words)


def _default_and_exceptions(memory: dict[str, str], kinds: list[str]) -> list[str]:
    """Names the default policy, ``memory.activations``, and then the kinds of activation that have another policy.

    A default of "keep" is left out if there are exceptions. The kind "dispatch", the tokens that arrive at the experts,
    does not follow the default: it is recomputed unless the text names it.
    """
    default = memory["activations"]
    dispatch = memory["dispatch"]
    if dispatch not in ("recompute", default):
        kinds = [*kinds, "dispatch"]
    exceptions: dict[str, list[str]] = {}
    for kind in kinds:
        if memory[kind] != default:
            exceptions.setdefault(memory[kind], []).append(kind)
    words = [f"{policy} {'+'.join(names)}" for policy, names in exceptions.items()]
    if default != "keep" or dispatch == "keep" or not words:
        words.insert(0, default)
    if dispatch == default and default != "recompute":
        words[0] += " with dispatch"
    return words


def _ranking(plan: Values, layouts: dict[str, Values]) -> str:
    """Returns the table of `layouts`, whose keys label the rows, and a legend for the marks in it."""
    header = ["", "dp", "tp", "cp", "pp", "ep", "micro", "sharding", "peak", "step", "MFU", "days"]
    header.append("memory policy")
    has_vision = bool(plan["parameters"]["vision"])
    rows = [[label, *_layout_cells(layout, has_vision)] for label, layout in layouts.items()]
    text = _table([header, *rows], left=[header.index(name) for name in ("", "sharding", "memory policy")])
    marks = {
        "x after pp: virtual stages": any(layout["virtual_stages"] > 1 for layout in layouts.values()),
        "z: zero-bubble": any(layout["schedule"] == "zero_bubble" for layout in layouts.values()),
        "o: overlapped": any(layout["schedule"] == "overlapped" for layout in layouts.values()),
        "b: balanced experts": any(layout["balanced_experts"] for layout in layouts.values()),
        "x after sharding: replicas": any(layout["replicas"] > 1 for layout in layouts.values()),
    }
    legend = "; ".join(mark for mark, is_used in marks.items() if is_used)
    return f"{text}\n  ({legend})" if legend else text


def _layout_cells(layout: Values, has_vision: bool) -> list[object]:
    pp = str(layout["pp"])
    if layout["virtual_stages"] > 1:
        pp += f"x{layout['virtual_stages']}"
    pp += {"zero_bubble": "z", "overlapped": "o"}.get(layout["schedule"], "")
    ep = f"{layout['ep']}b" if layout["balanced_experts"] else layout["ep"]
    sharding = layout["sharding"]
    if layout["replicas"] > 1:
        sharding += f"x{layout['replicas']}"
    policy = _memory_policy(layout["memory"], has_vision)
    if not layout["fits"]:
        policy += "  DOES NOT FIT"
    return [
        layout["dp"],
        layout["tp"],
        layout["cp"],
        pp,
        ep,
        layout["micro_batch"],
        sharding,
        _size(layout["peak_memory_gib"]),
        significant_duration(layout["step_seconds"]),
        f"{layout['mfu']:.1%}",
        figure(layout["days"]),
        policy,
    ]


def _stages_to_show(stages: list[Values]) -> list[Values]:
    """Returns the first and the last pipeline stage, and those of the rest that take the most memory."""
    fullest = sorted(stages[1:-1], key=lambda stage: -stage["peak_memory_gib"])[: _MAX_STAGES_SHOWN - 2]
    return [stage for stage in stages if stage is stages[0] or stage is stages[-1] or stage in fullest]


def _layer_ranges(ranges: list[list[int]]) -> str:
    named = [f"{first}-{last}" if last > first else str(first) for first, last in ranges]
    return ", ".join(named if len(named) <= 3 else [named[0], "...", named[-1]])


def _details(plan: Values, layout: Values) -> list[str]:
    """Returns the paragraphs about one layout: its memory, its traffic, and its costs in time and storage."""
    return [_memory_table(layout), *filter(None, [_traffic_table(layout)]), _costs(plan, layout)]


def _memory_table(layout: Values) -> str:
    unit, scale = _unit(layout["peak_memory_gib"])
    stages = _stages_to_show(layout["stages"])
    memory: list[list[object]] = [
        ["stage", "layers", *(_GPU_MEMORY_USES.get(use, use) for use in stages[0]["peak_memory_gib_by_use"]), "peak"]
    ]
    for stage in stages:
        sizes = (*stage["peak_memory_gib_by_use"].values(), stage["peak_memory_gib"])
        memory.append([stage["stage"], _layer_ranges(stage["layers"]), *(f"{size * scale:.1f}" for size in sizes)])
    shown = f", for {len(stages)} of the {layout['pp']} stages" if len(stages) < layout["pp"] else ""
    return f"GPU memory at each stage's peak, in {unit}{shown}:\n{_table(memory, left=(0, 1))}"


def _traffic_table(layout: Values) -> str | None:
    axes = {axis: sent for axis, sent in layout["traffic"].items() if sent["bytes"]}
    if not axes:
        return None
    links = [
        [name, *(amount(sent[key], "B") if sent[key] else "-" for sent in axes.values())]
        for name, key in (("NVLink", "nvlink_bytes"), ("network", "network_bytes"))
    ]
    return f"What a GPU of the busiest stage sends in a step:\n{_table([['', *axes], *links])}"


def _costs(plan: Values, layout: Values) -> str:
    """Returns the list of a layout's step time, host memory, checkpoint size and goodput."""
    saving = layout["saving"]
    assumed = plan["assumptions"]
    seconds = layout["step_seconds"]
    spent = ", ".join(
        f"{name.replace('_', ' ')} {part / seconds:.0%}"
        for name, part in layout["step_seconds_by_use"].items()
        if part >= 0.005 * seconds
    )
    host = ", ".join(
        f"{_HOST_MEMORY_USES.get(use, use)} {_size(size)}"
        for use, size in layout["host_memory_gib_by_use"].items()
        if size
    )
    configured = ""
    if saving["configured_goodput"]:
        interval = significant_duration(saving["configured_every_seconds"])
        configured = f"; {saving['configured_goodput']:.1%} as configured, every {interval}"
    node = _size(plan["hardware"]["host_memory_gib"])
    stall = significant_duration(saving["stall_seconds"])
    restart = significant_duration(assumed["restart_seconds"])
    written = significant_duration(saving["write_seconds"])
    whole = amount(layout["checkpoint_bytes"], "B")
    each = amount(layout["checkpoint_bytes_per_node"], "B")
    facts = {
        "Step": f"about {significant_duration(seconds)}, for {amount(layout['tokens_per_second'])} tokens/s and "
        f"{layout['mfu']:.1%} MFU: {spent}",
        "Pipeline": f"the bubble is {layout['bubble']:.1%} of the step; micro-batches: {layout['micro_batches']:,}",
        "Host memory": f"{_size(layout['host_memory_gib'])} of a node's {node}: {host}",
        "Local disk": f"{amount(layout['local_disk_bytes'], 'B')} a node, if checkpoint.local_dir is set",
        "Checkpoint": f"{whole}, or {each} a node. A save stalls the step for {stall}, "
        f"and is written in {written} at {assumed['storage_bandwidth']:g} GB/s",
        "Uploads": f"checkpoint.remote needs {saving['upload_gbit_per_second']:.3g} Gbit/s to get every save, and "
        f"{saving['daily_upload_gbit_per_second']:.3g} Gbit/s for one a day",
        "Goodput": f"{saving['goodput']:.1%} at the best interval, "
        f"{significant_duration(saving['best_every_seconds'])} "
        f"(checkpoint.every_steps={saving['best_every_steps']}){configured}. That is with a fault every "
        f"{significant_duration(saving['seconds_between_faults'])}, and {restart} to restart",
    }
    if layout["pp"] == 1:
        del facts["Pipeline"]
    if uneven := layout["uneven_routing_seconds"]:
        facts["Routing"] = (
            f"the step takes {significant_duration(uneven)} longer if the busiest expert rank has "
            f"{assumed['expert_imbalance']:g} times the mean load"
        )
    if layout["rounds_activations"]:
        facts["Gradients"] = (
            "are not exact: activations wait in FP8. For exact ones, plan with another memory.activations"
        )
    if plan["engines"]:
        training = significant_duration(layout["training_seconds"])
        facts["Step"] += f". Every rollout fills a row. The MFU and the bubble are of the {training} of training"
        facts |= engine_facts(plan)
    elif sampled := layout["rollouts"]:
        facts["Step"] += ". That leaves sampling out, and has every rollout fill a row"
        facts["Rollouts"] = _rollouts(sampled)
        facts["Goodput"] = facts.pop("Goodput").replace(f" (checkpoint.every_steps={saving['best_every_steps']})", "")
    return _wrapped_fields(facts)


def _rollouts(sampled: Values) -> str:
    """Describes the memory and the weight traffic of an RL layout's sampling."""
    peaks = ", ".join(f"{_size(gib)} {_RL_PHASES[name]}" for name, gib in sampled["peak_memory_gib_by_phase"].items())
    text = (
        f"{sampled['sequences']:,} on a GPU, with a cache of up to {_size(sampled['cache_gib'])}. The peak is {peaks}"
    )
    if seconds := sampled["fetching_seconds"]:
        count = sampled["max_new_tokens"]
        text += f". Weights are fetched for every token, which alone takes {significant_duration(seconds)}"
        text += f", or {significant_duration(count * seconds)} for {count:,}"
    return text


def _submit_command(arguments: list[str], layout: Values) -> str:
    """Returns the ``k3 submit`` command for a layout, wrapped so that it can be pasted."""
    new_overrides = [override for override in layout["overrides"] if override not in arguments]
    lines = ["  k3 submit"]
    for word in map(shlex.quote, [*arguments, *new_overrides]):
        if len(lines[-1]) + len(word) > _WIDTH - 3:
            lines.append("    ")
        lines[-1] += f" {word}"
    return " \\\n".join(lines)


def plan_text(plan: Values, arguments: list[str], *, details_given: bool, unicode: bool = True) -> str:
    """Returns the whole plan as text.

    `arguments` are the config and the overrides from the command line. The details are those of the best layout, or
    with `details_given` those of the config's own. Without `unicode`, it draws with ASCII only.
    """
    layouts = {str(number): layout for number, layout in enumerate(plan["layouts"], 1)}
    if plan["given"]:
        layouts["given"] = plan["given"]
    parts = [_heading(plan)]
    if layouts:
        parts.append(_ranking(plan, layouts))
    if any(layout["rollouts"] for layout in layouts.values()) and not plan["engines"]:
        parts.append("Without rl.engine, tp = cp = pp = 1. Step times leave out sampling, which usually takes longer.")
    if plan["given_fault"]:  # The reason why the given layout is invalid on these GPUs.
        parts.append(textwrap.fill(f"The config's own layout cannot run here: {plan['given_fault']}", _WIDTH))
    if detailed := layouts.get("given" if details_given else "1"):
        batch = f"{detailed['global_batch']:,} x {detailed['seq_len']:,} tokens a step"
        parts += [f"{'The given layout' if details_given else 'Layout 1'}, at {batch}", *_details(plan, detailed)]
        parts += filter(None, [budget_text(plan, detailed, _WIDTH), sources_text(plan)])
    parts.append(schedule_text(plan, _WIDTH, unicode))
    if plan["layouts"]:
        parts.append(f"To run {'layout 1' if details_given else 'it'}:\n{_submit_command(arguments, layouts['1'])}")
    else:
        parts += _nothing_fits(plan, arguments)
    return "\n\n".join([*parts, _assumptions(plan)])


def _gpus(plan: Values) -> str:
    return f"{plan['gpus']:,} x {plan['hardware']['name']}"


def _heading(plan: Values) -> str:
    hardware = plan["hardware"]
    counts = plan["parameters"]
    lines = [
        f"{amount(counts['total'])} parameters, {amount(counts['active'])} of them active, on {_gpus(plan)} "
        f"({plan['nodes']:,} x {hardware['gpus_per_node']}). "
        f"Tensors may take {_size(hardware['usable_memory_gib'])} of a GPU's {_size(hardware['memory_gib'])}."
    ]
    if plan["engines"]:
        lines.append(engines_heading(plan))
    if plan["fixed"]:
        lines.append(textwrap.fill(f"Fixed as typed: {', '.join(plan['fixed'])}.", _WIDTH))
    if plan["assumptions"]["device"] == "cpu":
        lines.append("It has train.device=cpu. Memory is as on CPUs, and times are as if they were these GPUs.")
    return "\n".join(lines)


def _nothing_fits(plan: Values, arguments: list[str]) -> list[str]:
    """Returns the paragraphs that say on how many GPUs a layout would fit, and which."""
    other = plan["nearest_gpus_layout"] or plan["fewest_gpus_layout"]
    if not other:
        advice = "Fix fewer settings, or use" if plan["fixed"] else "Use"
        verdict = f"No layout fits {_gpus(plan)}, nor any number up to {MOST_GPUS:,}"
        return [f"{verdict}. {advice} shorter sequences or larger GPUs."]
    verdict = f"No layout fits {_gpus(plan)}. The fewest GPUs on which one does are {plan['fewest_gpus']:,}"
    if plan["nearest_gpus"]:
        verdict += ", but not every larger number divides the batch and the experts. "
        verdict += f"The nearest below that does is {plan['nearest_gpus']:,}"
    return [f"{textwrap.fill(verdict, _WIDTH)}:", _ranking(plan, {"": other}), _submit_command(arguments, other)]


def _assumptions(plan: Values) -> str:
    hardware = plan["hardware"]
    assumed = plan["assumptions"]
    images = f", {assumed['media_share']:.0%} of tokens from images" if assumed["media_share"] else ""
    backend = _BACKEND_NAMES[assumed["forms"]]
    text = (
        f"Memory and traffic are worked out from the code, with the operators' {backend} forms, "
        f"even routing{images} and one document a row. Times are estimates that no GPU has checked: "
        f"{assumed['share_of_peak_flops']:.0%} of {hardware['tflops']:g} TFLOP/s in matmuls, "
        f"{assumed['rates']['nvlink'] / 1e9:.3g} GB/s on NVLink and {assumed['rates']['network'] / 1e9:.3g} GB/s on "
        "the network."
    )
    return textwrap.fill(text, _WIDTH)


def _plan_error(planned: float, measured: float) -> str:
    """Returns by how much the plan was out, such as " (+1.2%)"."""
    return f" ({planned / measured - 1:+.1%})" if measured else ""


def _rehearsed_stage(layout: Values, stage: Values, axes: list[str], scale: float) -> list[object]:
    """Returns one stage's row: its measured peak and traffic, each with the plan's error."""
    planned = layout["stages"][stage["stage"]]
    is_comparable = planned["seq_len"] == stage["seq_len"]
    peak_gib = stage["peak_bytes"] / GIB
    peak = f"{peak_gib * scale:.1f}"
    if is_comparable:
        # In RL, only the training phase is rehearsed.
        training_gib = layout["rollouts"]["peak_memory_gib_by_phase"].get("training") if layout["rollouts"] else None
        peak += _plan_error(training_gib or planned["peak_memory_gib"], peak_gib)
    traffic = []
    for axis in axes:
        sent = stage["traffic"][axis]["bytes"]
        error = _plan_error(planned["traffic"][axis]["bytes"], sent) if is_comparable else ""
        traffic.append(amount(sent, "B") + error)
    collectives = sum(axis["count"] for axis in stage["traffic"].values())
    return [stage["stage"], f"{stage['seq_len']:,}", peak, f"{collectives:,}", *traffic]


def rehearsal_text(plan: Values) -> str:
    """Returns what a rehearsal measured, beside what the plan had predicted."""
    measured = plan["rehearsal"]
    layout = plan["given"] if measured["layout"] == "given" else plan["layouts"][0]
    unit, scale = _unit(measured["peak_memory_gib"])
    # Only the parallel axes on which some stage sent at least 1 kB get a column.
    axes = [
        axis for axis in layout["traffic"] if any(stage["traffic"][axis]["bytes"] > 999 for stage in measured["stages"])
    ]
    header = ["stage", "tokens", f"peak {unit}", "collectives", *axes]
    rows = [_rehearsed_stage(layout, stage, axes, scale) for stage in measured["stages"]]
    sampling = f" of training, and {_size(layout['peak_memory_gib'])} planned in all" if layout["rollouts"] else ""
    verdict = "fits" if measured["fits"] else "DOES NOT FIT"
    summary = (
        f"It {verdict}: {_size(measured['peak_memory_gib'])} at the peak{sampling}, where tensors may take "
        f"{_size(plan['hardware']['usable_memory_gib'])}. {_checkpoint_and_peers(measured)} "
        f"The rehearsal took {duration(measured['seconds'])}. {' '.join(measured['notes'])}"
    )
    name = "the given layout" if measured["layout"] == "given" else "layout 1"
    title = f"Measured in a rehearsal of {name} on fake tensors, with how far the plan was out:"
    return f"\n{title}\n{_table([header, *rows])}\n\n{textwrap.fill(summary, _WIDTH)}\n\n{step_time_text(measured)}"


def step_time_text(traced: Values) -> str:
    """Returns the MFU of a traced step, and where its time goes."""
    seconds = traced["step_seconds"]
    uses = traced["step_seconds_by_use"]
    parts = {
        **uses["kernels"],
        "kernels slowed by collectives": uses["slowdown"],
        **{f"waiting for {axis}": spent for axis, spent in uses["waits"].items()},
        "offload stalls": uses["offload_stalls"],
        "pipeline bubble": uses["bubble"],
        "update": uses["update"],
    }
    rows = [[name, f"{spent:.3g}", f"{spent / seconds:.1%}"] for name, spent in parts.items() if spent > seconds / 2000]
    busy = traced["busy_seconds_by_stage"]
    whose = f" on stage {traced['busiest_stage']}, the busiest" if len(busy) > 1 else ""
    sizes = {link: amount(size, "B") for link, size in traced["link_bytes"].items()}
    title = f"Its traced step takes {significant_duration(seconds)}, an MFU of {traced['mfu']:.1%}. The time{whose}:"
    notes = (
        f"Recomputation is {significant_duration(traced['recomputation_seconds'])} of the kernels' time. A GPU sends "
        f"{sizes['network']} over the network and {sizes['nvlink']} over NVLink, and copies {sizes['to_host']} to the "
        f"host and {sizes['from_host']} back."
    )
    return f"{title}\n{_table([['', 'seconds', 'share'], *rows])}\n\n{textwrap.fill(notes, _WIDTH)}"


def draft_rehearsal_text(measured: Values, usable_bytes: float) -> str:
    """Returns what the rehearsal of a draft model's tuning measured. There is no plan to compare it with."""
    verdict = "fits" if measured["fits"] else "DOES NOT FIT"
    return (
        f"The draft's tuning {verdict} in the given layout: {measured['peak_memory_gib']:,.2f} GiB at the peak, where "
        f"tensors may take {usable_bytes / GIB:,.1f} GiB. {_checkpoint_and_peers(measured)} "
        f"{' '.join(measured['notes'])}"
    )


def _checkpoint_and_peers(measured: Values) -> str:
    return (
        f"Its checkpoint is {amount(measured['checkpoint_bytes'], 'B')}. "
        f"A rank exchanges with up to {measured['peers']:,} peers by all-to-all or point to point."
    )
