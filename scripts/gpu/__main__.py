"""Proves an install on one GPU. See docs/gpu.md."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scripts.gpu.kit import KIT, ROOT, KitError, unpack
from scripts.gpu.parts import PARTS
from scripts.gpu.results import Results, ResultsError
from scripts.gpu.running import run_parts


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python3 -m scripts.gpu",
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {part.name:<12}{part.description}" for part in PARTS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="the parts to run, in this order (default: all)")
    parser.add_argument("--results", type=Path, default=ROOT / "gpu-results.json", help="the file to add results to")
    parser.add_argument("--allow-cpu", action="store_true", help="without a GPU, run what does not need one")
    options = parser.parse_args()
    by_name = {part.name: part for part in PARTS}
    if unknown := [name for name in options.parts if name not in by_name]:
        parser.error(f"there is no part {', '.join(unknown)}; there are {', '.join(by_name)}")
    options.parts = [by_name[name] for name in options.parts] or PARTS
    options.results = options.results.absolute()
    return options


def _environment(kit_packages: Path) -> dict[str, str]:
    """The parts' variables. Paths are absolute, since tests start commands in other folders."""
    paths = [str(ROOT), str(kit_packages), os.environ.get("PYTHONPATH")]
    # One cache for all parts and calls, so that each kernel is compiled once.
    defaults = {"TRITON_CACHE_DIR": str(ROOT / "build" / "triton-cache"), "NCCL_DEBUG": "WARN"}
    fixed = {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    return defaults | dict(os.environ) | fixed


def _describe_machine(environment: dict[str, str]) -> dict[str, Any]:
    """Asks another process, so that this one takes nothing of the GPU."""
    done = subprocess.run(
        [sys.executable, "-m", "scripts.gpu.machine"], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{done.stderr}error: {sys.executable} cannot use torch and the GPU. Name another with PYTHON=PATH.")
    return json.loads(done.stdout.splitlines()[-1])


def main() -> int:
    options = _parse()
    os.chdir(ROOT)
    with tempfile.TemporaryDirectory(prefix="k3-kit-") as kit_packages:
        if KIT.is_dir():
            unpack(KIT, Path(kit_packages))
        environment = _environment(Path(kit_packages))
        machine = _describe_machine(environment)
        if not machine["card"] and not options.allow_cpu:
            sys.exit(f"error: this needs a GPU, and torch {machine['torch']} in {sys.executable} sees none")
        print(", ".join(f"{name} {value}" for name, value in machine.items() if value), flush=True)
        passed = run_parts(options.parts, Results(options.results, machine), environment)
    return 0 if passed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (KitError, ResultsError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted")
