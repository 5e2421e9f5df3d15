"""Traces a config's step on fake tensors, and prints its MFU and the kernels and waits that take the most time.

    python -m scripts.trace k3-pretrain parallel.tp=2               # all pipeline ranks, with the bubble
    python -m scripts.trace k3-pretrain --stages 13 --save step.pkl  # one pipeline rank, which is quicker
    python -m scripts.trace --load step.pkl --gpu b200 --match moe.py
    python -m scripts.trace --load step.pkl --timeline forward      # one slot's kernels, transfers and stalls

It skips the memory, which ``k3 plan --rehearse`` measures too. A saved trace is a pickle: load only your own.
"""

from __future__ import annotations

import argparse
import itertools
import pickle
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from k3train.cli.render.plan import step_time_text
from k3train.config.parallel_checks import fit_to_ranks
from k3train.errors import K3Error
from k3train.planner.dry_run.rehearse import rehearse
from k3train.planner.hardware import hardware_of
from k3train.planner.trace.events import Collective, HostCopy, Kernel, StepTrace
from k3train.planner.trace.step_time import RankTime, StepTime, grouped
from k3train.workflows.config_source import load_config_or_run

_SHORT_SECONDS = 50e-6


def _record(options: argparse.Namespace) -> StepTrace:
    config = load_config_or_run(options.config, [*options.overrides, "data.sources=[unused]"])
    if options.gpus:
        config = fit_to_ranks(config, options.gpus, "--gpus")
    found = rehearse(config, pipeline_ranks=options.stages, measured=False, traced=True)
    print(f"Traced in {found['seconds']:.0f} s.")
    trace: StepTrace = found["trace"]
    return trace


def _describe(event: Kernel | HostCopy | Collective, shapes: bool = False) -> str:
    if isinstance(event, Kernel):
        what = event.name
        if shapes:
            what += " " + " ".join(f"{x.dtype}{list(x.shape)}" for x in (event.reads or event.writes)[:3])
    elif isinstance(event, Collective):
        what = f"{event.axis} {event.name}"
        if shapes:
            what += f" {(event.ring_bytes + sum(size for _, size in event.sent)) / 1e6:.1f} MB"
    else:
        what = "copy to the host" if event.to_host else "copy from the host"
    return f"{event.origin.part:8} {event.origin.site:62} {what}"


def _top(title: str, seconds: Mapping[str, float], options: argparse.Namespace) -> None:
    matching = {name: spent for name, spent in seconds.items() if options.match in name}
    print(f"\n{title}, {sum(matching.values()):.2f} s in all:")
    for name, spent in itertools.islice(matching.items(), options.top):
        print(f"{spent:8.2f}  {name}")


def _timeline(rank: RankTime, passes: str) -> Iterator[str]:
    """Yields the tasks and the stalls of the commonest slot that has these `passes`, in the order of their starts."""
    kinds = [kind for kind, _ in rank.repeats.most_common() if "+".join(one.kind for one in kind) == passes]
    if not kinds:
        raise K3Error(f"no slot of this schedule has the passes {passes}")
    section = rank.sections[kinds[0]]
    stages = " and ".join(f"{one.kind} of stage {one.stage}" for one in kinds[0])
    yield f"\nA slot with the {stages} takes {section.seconds * 1e3:.2f} ms. Short kernels and copies are left out."
    yield "   start       ms  stream"
    spans = sorted(section.spans, key=lambda span: span.began)
    for began, ended, task, stall in spans:
        if ended - began > _SHORT_SECONDS or (isinstance(task, Collective) and not stall):
            where = "STALL" if stall else task.stream
            start = began - spans[0].began
            yield f"{start * 1e3:8.2f} {(ended - began) * 1e3:8.3f} {where:>7} {_describe(task, shapes=True)}"


def _report(trace: StepTrace, options: argparse.Namespace) -> None:
    time = StepTime(trace, hardware_of(options.gpu))
    rank = time.busiest
    print(step_time_text(time.summary()))
    if not time.complete:
        print("This is one pipeline rank's own time and MFU, without the bubble and the waits for other stages.")
    if len(time.ranks) > 1:
        print("Busy seconds by stage:", *(f"{one.busy:.1f}" for one in time.ranks))
    if options.timeline:
        print(*_timeline(rank, options.timeline), sep="\n")
        return
    products = {kernel: seconds for kernel, seconds in rank.kernels.items() if kernel.work.kind != "memory"}
    others = {kernel: seconds for kernel, seconds in rank.kernels.items() if kernel.work.kind == "memory"}
    _top("Matmuls, attention and KDA", grouped(products, lambda event: _describe(event, options.shapes)), options)
    _top("Other kernels", grouped(others, lambda event: _describe(event, options.shapes)), options)
    _top("Waits, by what was waited for", grouped(rank.waits, lambda event: _describe(event, options.shapes)), options)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", nargs="?", help="a recipe, a YAML file or a run")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--gpus", type=int, help="by default, as many as the config asks for")
    parser.add_argument("--gpu", default="h100", help="the kind whose rates price the trace")
    parser.add_argument("--stages", type=int, nargs="+", metavar="RANK", help="trace only these pipeline ranks")
    parser.add_argument("--save", type=Path, metavar="FILE")
    parser.add_argument("--load", type=Path, metavar="FILE", help="a saved trace, in place of a config")
    parser.add_argument("--top", type=int, default=20, help="the lines of each list")
    parser.add_argument("--match", default="", metavar="TEXT", help="list only the lines that have this text")
    parser.add_argument("--shapes", action="store_true", help="tell calls apart by their shapes and sizes")
    parser.add_argument("--timeline", metavar="PASSES", help="forward, backward, or forward+backward")
    options = parser.parse_intermixed_args(arguments)
    if (options.config is None) == (options.load is None):
        parser.error("give either a config or --load")
    try:
        trace = pickle.loads(options.load.read_bytes()) if options.load else _record(options)
        if options.save:
            options.save.write_bytes(pickle.dumps(trace))
        _report(trace, options)
    except (K3Error, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
