"""A plan for the terminal, from the values that ``--json`` prints."""

from __future__ import annotations

import shlex
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from k3train.config.memory import KINDS
from k3train.monitoring.format import amount, duration
from k3train.planner.search import MOST_GPUS

Values = dict[str, Any]
_GIB = 2**30
_WIDTH = 116
_MOST_STAGES = 8
_FORMS = {"triton": "Triton", "torch": "PyTorch"}
_USES = {"gathered_weights": "gathered"}
_HOST = {"checkpoint_snapshot": "the checkpoint's snapshot", "local_checkpoints": "checkpoints in /dev/shm"}
_HOST |= {"paused_rollouts": "paused rollouts"}
_PHASES = {"training": "in training", "sampling": "in sampling", "teacher": "under a teacher"}


def _table(rows: Sequence[Sequence[object]], left: Iterable[int] = (0,)) -> str:
    cells = [list(map(str, row)) for row in rows]
    left = set(left)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(
            cell.ljust(width) if n in left else cell.rjust(width)
            for n, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in cells
    )
    return "\n".join(f"  {line}".rstrip() for line in lines)


def _facts(rows: dict[str, str]) -> str:
    return "\n".join(
        textwrap.fill(text, _WIDTH, initial_indent=f"  {name:<13}", subsequent_indent=" " * 15)
        for name, text in rows.items()
    )


def _time(seconds: float) -> str:
    if seconds > 2 * 86400:
        return f"{seconds / 86400:,.{int(seconds < 1e6)}f} days"
    return (
        f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s" if seconds < 999.5 else duration(seconds)
    )


def _unit(gib: float) -> tuple[str, float]:
    """The unit for a table whose largest size is `gib`, and how many of it make a GiB."""
    return ("GiB", 1) if gib >= 1 else ("MiB", 1024)


def _size(gib: float) -> str:
    name, scale = _unit(gib)
    return f"{gib * scale:,.{1 if gib * scale < 100 else 0}f} {name}"


def _policies(memory: dict[str, str], has_tower: bool) -> str:
    """Of the kinds that have an effect, those that differ from the default."""
    kinds = [kind for kind in KINDS if kind != "dispatch" and (has_tower or kind != "vision")]
    usual = memory["activations"]
    if memory["residuals"] == "recompute":
        words = ["recompute layers", *([] if usual in ("keep", "recompute") else [f"{usual} their inputs"])]
    elif all(memory[kind] == ("keep" if kind == "residuals" else "recompute") for kind in kinds):
        words = ["recompute sublayers"]
    else:
        named: dict[str, list[str]] = {}
        for kind in (*kinds, *(["dispatch"] if memory["dispatch"] not in ("recompute", usual) else [])):
            if memory[kind] != usual:
                named.setdefault(memory[kind], []).append(kind)
        words = [f"{policy} {'+'.join(names)}" for policy, names in named.items()]
        words = [usual, *words] if usual != "keep" or memory["dispatch"] == "keep" or not words else words
        words[0] += " with dispatch" * (memory["dispatch"] == usual != "recompute")
    hosted = [name for name in ("optimizer", "gradients") if memory[name] == "host"]
    return ", ".join(words + [f"{'+'.join(hosted)} on host"] * bool(hosted))


def _ranking(plan: Values, layouts: dict[str, Values]) -> str:
    rows: list[list[object]] = [
        ["", "dp", "tp", "cp", "pp", "ep", "micro", "sharding", "peak", "step", "MFU", "memory policy"]
    ]
    for name, layout in layouts.items():
        pp = f"{layout['pp']}" + f"x{layout['virtual_stages']}" * (layout["virtual_stages"] > 1)
        rows.append(
            [
                name,
                *(layout[axis] for axis in ("dp", "tp", "cp")),
                pp + "z" * (layout["schedule"] == "zero_bubble"),
                f"{layout['ep']}" + "b" * layout["balanced_experts"],
                layout["micro_batch"],
                layout["sharding"] + f"x{layout['replicas']}" * (layout["replicas"] > 1),
                _size(layout["peak_memory_gib"]),
                _time(layout["step_seconds"]),
                f"{layout['mfu']:.1%}",
                _policies(layout["memory"], bool(plan["parameters"]["vision"]))
                + "  DOES NOT FIT" * (not layout["fits"]),
            ]
        )
    notes = {
        "x after pp: virtual stages": any(layout["virtual_stages"] > 1 for layout in layouts.values()),
        "z: zero-bubble": any(layout["schedule"] == "zero_bubble" for layout in layouts.values()),
        "b: balanced experts": any(layout["balanced_experts"] for layout in layouts.values()),
        "x after sharding: replicas": any(layout["replicas"] > 1 for layout in layouts.values()),
    }
    legend = "; ".join(note for note, used in notes.items() if used)
    return _table(rows, (0, 7, 11)) + f"\n  ({legend})" * bool(legend)


def _some_stages(stages: list[Values]) -> list[Values]:
    """The ends, and the fullest of the rest."""
    fullest = sorted(stages[1:-1], key=lambda stage: -stage["peak_memory_gib"])[: _MOST_STAGES - 2]
    return [stage for stage in stages if stage is stages[0] or stage is stages[-1] or stage in fullest]


def _layers(runs: list[list[int]]) -> str:
    named = [f"{first}-{last}" if last > first else str(first) for first, last in runs]
    return ", ".join(named if len(named) <= 3 else [named[0], "...", named[-1]])


def _details(plan: Values, layout: Values) -> list[str]:
    (unit, scale) = _unit(layout["peak_memory_gib"])
    stages = _some_stages(layout["stages"])
    memory: list[list[object]] = [
        ["stage", "layers", *(_USES.get(use, use) for use in stages[0]["peak_memory_gib_by_use"]), "peak"]
    ]
    for stage in stages:
        sizes = (*stage["peak_memory_gib_by_use"].values(), stage["peak_memory_gib"])
        memory.append([stage["stage"], _layers(stage["layers"]), *(f"{size * scale:.1f}" for size in sizes)])
    shown = f", for {len(stages)} of the {layout['pp']} stages" * (len(stages) < layout["pp"])
    parts = [f"GPU memory at each stage's peak, in {unit}{shown}:\n{_table(memory, (0, 1))}"]
    if axes := {axis: sent for axis, sent in layout["traffic"].items() if sent["bytes"]}:
        links = [
            [name, *(amount(sent[key], "B") if sent[key] else "-" for sent in axes.values())]
            for name, key in (("NVLink", "nvlink_bytes"), ("network", "network_bytes"))
        ]
        parts.append(f"What a GPU of the busiest stage sends in a step:\n{_table([['', *axes], *links])}")

    saving = layout["saving"]
    assumed = plan["assumptions"]
    seconds = layout["step_seconds"]
    spent = ", ".join(
        f"{name} {part / seconds:.0%}"
        for name, part in layout["step_seconds_by_use"].items()
        if part >= 0.005 * seconds
    )
    host = ", ".join(
        f"{_HOST.get(use, use)} {_size(size)}" for use, size in layout["host_memory_gib_by_use"].items() if size
    )
    configured = ""
    if saving["configured_goodput"]:
        configured = (
            f"; {saving['configured_goodput']:.1%} as configured, every {_time(saving['configured_every_seconds'])}"
        )
    node = _size(plan["hardware"]["host_memory_gib"])
    written = _time(saving["write_seconds"])
    whole = amount(layout["checkpoint_bytes"], "B")
    each = amount(layout["checkpoint_bytes_per_node"], "B")
    facts = {
        "Step": f"about {_time(seconds)}, for {amount(layout['tokens_per_second'])} tokens/s and "
        f"{layout['mfu']:.1%} MFU: {spent}",
        "Pipeline": f"the bubble is {layout['bubble']:.1%} of the step; micro-batches: {layout['micro_batches']:,}",
        "Host memory": f"{_size(layout['host_memory_gib'])} of a node's {node}: {host}",
        "Local disk": f"{amount(layout['local_disk_bytes'], 'B')} a node, if checkpoint.local_dir is set",
        "Checkpoint": f"{whole}, or {each} a node. A save stalls the step for {_time(saving['stall_seconds'])}, "
        f"and is written in {written} at {assumed['storage_bandwidth']:g} GB/s",
        "Uploads": f"checkpoint.remote needs {saving['upload_gbit_per_second']:.3g} Gbit/s to get every save, and "
        f"{saving['daily_upload_gbit_per_second']:.3g} Gbit/s for one a day",
        "Goodput": f"{saving['goodput']:.1%} at the best interval, {_time(saving['best_every_seconds'])} "
        f"(checkpoint.every_steps={saving['best_every_steps']}){configured}. That is with a fault every "
        f"{_time(saving['seconds_between_faults'])}, and {_time(assumed['restart_seconds'])} to restart",
    }
    if layout["pp"] == 1:
        del facts["Pipeline"]
    if layout["rounds_activations"]:
        facts["Gradients"] = "are not exact: activations wait in FP8"
    if sampled := layout["rollouts"]:
        facts["Step"] += ". That leaves sampling out, and has every rollout fill a row"
        facts["Rollouts"] = _rollouts(sampled)
        facts["Goodput"] = facts.pop("Goodput").replace(f" (checkpoint.every_steps={saving['best_every_steps']})", "")
    return [*parts, _facts(facts)]


def _rollouts(sampled: Values) -> str:
    peaks = ", ".join(f"{_size(gib)} {_PHASES[name]}" for name, gib in sampled["peak_memory_gib_by_phase"].items())
    text = (
        f"{sampled['sequences']:,} on a GPU, with a cache of up to {_size(sampled['cache_gib'])}. The peak is {peaks}"
    )
    if seconds := sampled["fetching_seconds"]:
        count = sampled["max_new_tokens"]
        text += f". Weights are fetched for every token, which alone takes {_time(seconds)}"
        text += f", or {_time(count * seconds)} for {count:,}"
    return text


def _command(typed: list[str], layout: Values) -> str:
    lines = ["  k3 submit"]
    for word in map(shlex.quote, [*typed, *(w for w in layout["overrides"] if w not in typed)]):
        lines += ["    "] if len(lines[-1]) + len(word) > _WIDTH - 3 else []
        lines[-1] += f" {word}"
    return " \\\n".join(lines)


def report(plan: Values, typed: list[str], *, own: bool) -> str:
    """`typed` is the config and the overrides of the command line. With `own`, the details are of its own layout."""
    hardware = plan["hardware"]
    counts = plan["parameters"]
    assumed = plan["assumptions"]
    machine = f"{plan['gpus']:,} x {hardware['name']}"
    parts = [
        f"{amount(counts['total'])} parameters, {amount(counts['active'])} of them active, on {machine} "
        f"({plan['nodes']:,} x {hardware['gpus_per_node']}). "
        f"Tensors may take {_size(hardware['usable_memory_gib'])} of a GPU's {_size(hardware['memory_gib'])}."
    ]
    if plan["fixed"]:
        parts[0] += "\n" + textwrap.fill(f"Fixed as typed: {', '.join(plan['fixed'])}.", _WIDTH)
    if assumed["device"] == "cpu":
        parts[0] += "\nIt has train.device=cpu. Memory is as on CPUs, and times are as if they were these GPUs."
    layouts = {str(number): layout for number, layout in enumerate(plan["layouts"], 1)}
    if layouts or plan["given"]:
        parts.append(_ranking(plan, layouts | ({"given": plan["given"]} if plan["given"] else {})))
    if plan["given_fault"]:
        parts.append(textwrap.fill(f"The config's own layout cannot run here: {plan['given_fault']}", _WIDTH))
    if chosen := plan["given"] if own else layouts.get("1"):
        batch = f"{chosen['global_batch']:,} x {chosen['seq_len']:,} tokens a step"
        parts += [f"{'The given layout' if own else 'Layout 1'}, at {batch}", *_details(plan, chosen)]
    if layouts:
        parts.append(f"To run {'it' if not own else 'layout 1'}:\n{_command(typed, layouts['1'])}")
    elif other := plan["nearest_gpus_layout"] or plan["fewest_gpus_layout"]:
        verdict = f"No layout fits {machine}. The fewest GPUs on which one does are {plan['fewest_gpus']:,}"
        if plan["nearest_gpus"]:
            verdict += ", but not every larger number divides the batch and the experts. "
            verdict += f"The nearest below that does is {plan['nearest_gpus']:,}"
        parts += [
            f"{textwrap.fill(verdict, _WIDTH)}:",
            _ranking(plan, {"": other}),
            _command(typed, other),
        ]
    else:
        advice = "Fix fewer settings, or use" if plan["fixed"] else "Use"
        parts.append(
            f"No layout fits {machine}, nor any number up to {MOST_GPUS:,}. {advice} shorter sequences or larger GPUs."
        )
    if any(layout["rollouts"] for layout in (*layouts.values(), *filter(None, [plan["given"]]))):
        parts.insert(2, "Rollouts need tp = cp = pp = 1. Step times leave out sampling, which usually takes longer.")
    pictures = f", {assumed['media_share']:.0%} of tokens from pictures" if assumed["media_share"] else ""
    footnote = (
        f"Memory and traffic are worked out from the code, with the operators' {_FORMS[assumed['forms']]} forms, "
        f"even routing{pictures} and one document a row. Times are estimates that no GPU has checked: "
        f"{assumed['share_of_peak_flops']:.0%} of {hardware['tflops']:g} TFLOP/s, and "
        f"{assumed['share_of_peak_bandwidth']:.0%} of {hardware['nvlink_bandwidth']:g} GB/s on NVLink and of "
        f"{hardware['network_bandwidth']:g} GB/s on the network."
    )
    return "\n\n".join([*parts, textwrap.fill(footnote, _WIDTH)])


def _beside(planned: float, measured: float, text: str) -> str:
    return f"{text} ({planned / measured - 1:+.1%})" if measured else text


def rehearsal(plan: Values) -> str:
    measured = plan["rehearsal"]
    layout = plan["given"] if measured["layout"] == "given" else plan["layouts"][0]
    unit, scale = _unit(measured["peak_memory_gib"])
    axes = [
        axis for axis in layout["traffic"] if any(stage["traffic"][axis]["bytes"] > 999 for stage in measured["stages"])
    ]
    rows: list[list[object]] = [["stage", "tokens", f"peak {unit}", "collectives", *axes]]
    for stage in measured["stages"]:
        planned = layout["stages"][stage["stage"]]
        peak = stage["peak_bytes"] / _GIB
        sent = stage["traffic"]
        expected = (layout["rollouts"] or {}).get("peak_memory_gib_by_phase", {}).get("training")
        cells = [(expected or planned["peak_memory_gib"], peak, f"{peak * scale:.1f}")]
        cells += [
            (planned["traffic"][axis]["bytes"], sent[axis]["bytes"], amount(sent[axis]["bytes"], "B")) for axis in axes
        ]
        shown = [_beside(*cell) if planned["seq_len"] == stage["seq_len"] else cell[2] for cell in cells]
        rows.append(
            [
                stage["stage"],
                f"{stage['seq_len']:,}",
                shown[0],
                f"{sum(axis['count'] for axis in sent.values()):,}",
                *shown[1:],
            ]
        )
    sampling = f" of training, and {_size(layout['peak_memory_gib'])} planned in all" if layout["rollouts"] else ""
    verdict = "fits" if measured["fits"] else "DOES NOT FIT"
    summary = (
        f"It {verdict}: {_size(measured['peak_memory_gib'])} at the peak{sampling}, where tensors may take "
        f"{_size(plan['hardware']['usable_memory_gib'])}. "
        f"Its checkpoint is {amount(measured['checkpoint_bytes'], 'B')}. "
        f"A rank exchanges with up to {measured['peers']:,} peers by all-to-all or point to point. "
        f"The rehearsal took {duration(measured['seconds'])}. {' '.join(measured['notes'])}"
    )
    name = "the given layout" if measured["layout"] == "given" else "layout 1"
    title = f"Measured in a rehearsal of {name} on fake tensors, with how far the plan was out:"
    return f"\n{title}\n{_table(rows)}\n\n{textwrap.fill(summary, _WIDTH)}"
