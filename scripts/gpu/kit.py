"""The kit: wheels for a GPU machine that has torch and the common scientific packages, but no network."""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
KIT = ROOT / ".gpu-kit"
LARGEST_BYTES = 40_000_000

# These come with their dependencies. hjson is DeepSpeed's.
_WITH_DEPENDENCIES = [
    "backports.zstd",
    "cachetools",
    "google-crc32c",
    "hjson",
    "omegaconf",
    "orjson",
    "pydantic",
    "submitit",
    "zarr",
]
# These come alone, since they depend on torch.
_ALONE = ["fla-core", "megatron-core", "torchao"]
# Published only as source. Its wheel is pure Python, so one that is built here suits any machine.
_FROM_SOURCE = ["deepspeed"]
# Dependencies that the machine has. A copy in the kit would hide the one that its torch was installed with.
_ON_THE_MACHINE = ["cloudpickle", "numpy", "packaging", "pyyaml"]
# pip matches each tag exactly. These are for glibc 2.28 and earlier, as torch's own wheels are.
_PLATFORMS = ["manylinux1", "manylinux2010", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]


class KitError(Exception):
    """The kit cannot be made or used."""


def requirements(names: list[str]) -> list[str]:
    """Each name with the versions that pyproject.toml allows, if it is named there."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    named = [*project["dependencies"], *project["optional-dependencies"]["fp8"]]
    by_name = {re.split(r"[^\w.-]", requirement)[0]: requirement for requirement in named}
    return [by_name.get(name, name) for name in names]


def _pip(*arguments: str | Path) -> None:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise KitError(f"pip {arguments[0]} failed: {done.stderr.strip()}")


def download(folder: Path, python: str, processor: str) -> None:
    """Puts the kit's wheels for that version of Python and that processor into `folder`."""
    target = ["--only-binary=:all:", f"--python-version={python}", "--implementation=cp", f"--dest={folder}"]
    target += [f"--platform={platform}_{processor}" for platform in _PLATFORMS]
    _pip("download", *target, *requirements(_WITH_DEPENDENCIES))
    _pip("download", *target, "--no-deps", *requirements(_ALONE))
    _pip("wheel", "--no-deps", f"--wheel-dir={folder}", *requirements(_FROM_SOURCE))
    for wheel in folder.glob("*.whl"):
        if wheel.name.split("-")[0].lower() in _ON_THE_MACHINE:
            wheel.unlink()


def replace_kit(kit: Path, folder: Path) -> int:
    """Makes the wheels in `folder` the kit, unless they are too large. Returns their size in bytes."""
    wheels = sorted(folder.glob("*.whl"), key=lambda wheel: wheel.stat().st_size, reverse=True)
    size = sum(wheel.stat().st_size for wheel in wheels)
    if size >= LARGEST_BYTES:
        largest = ", ".join(f"{wheel.name} ({wheel.stat().st_size / 1e6:.1f} MB)" for wheel in wheels[:3])
        raise KitError(
            f"the wheels take {size / 1e6:.1f} MB, and must stay under {LARGEST_BYTES / 1e6:.0f} MB. "
            f"The largest are {largest}"
        )
    shutil.rmtree(kit, ignore_errors=True)
    shutil.copytree(folder, kit)
    kit.chmod(0o755)  # A temporary folder is private to its owner.
    return size


def unpack(kit: Path, folder: Path) -> None:
    """Installs the kit into `folder`, with no network, and changes nothing else."""
    wheels = sorted(kit.glob("*.whl"))
    try:
        _pip("install", "--isolated", "--no-index", "--no-deps", "--no-compile", f"--target={folder}", *wheels)
    except KitError as error:
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        raise KitError(
            f"{error}\nMake a kit for this Python with python3 -m scripts.gpu.kit --python {version}, "
            f"or delete {kit} if k3train's dependencies are installed."
        ) from None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m scripts.gpu.kit", description=__doc__)
    parser.add_argument("--python", default="3.12", help="the GPU machine's Python (default: %(default)s)")
    parser.add_argument("--processor", default="x86_64", choices=["x86_64", "aarch64"], help="and its processor")
    options = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as folder:
            download(Path(folder), options.python, options.processor)
            size = replace_kit(KIT, Path(folder))
    except KitError as error:
        sys.exit(f"error: {error}")
    names = sorted(wheel.name for wheel in KIT.iterdir())
    print(*names, sep="\n")
    print(f"{KIT} has {len(names)} wheels for Python {options.python}, of {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
