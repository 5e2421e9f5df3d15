"""Compiles driver.cpp against the installed torch, once for each version of either."""

import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

LIBRARY_VARIABLE = "SIMULATED_CUDA_DRIVER"
SOURCE = Path(__file__).with_name("driver.cpp")
BUILD = Path(__file__).parents[2] / "build" / "simulated-cuda"
_FLAGS = ("-std=c++20", "-O1", "-shared", "-fPIC", "-DNDEBUG")  # Torch's own structures differ without NDEBUG.


def torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def driver_library():
    """The path of the compiled driver."""
    torch = torch_folder()
    version = importlib.metadata.version("torch")
    if (torch / "lib" / "libtorch_cuda.so").exists():
        sys.exit(
            f"error: the simulated device takes the place of torch's own CUDA support, and this torch {version} has "
            "that built in. Install the CPU build of torch, or on a machine with a GPU run make gpu."
        )
    key = hashlib.sha256(f"{torch} {version} {_FLAGS} {SOURCE.read_text()}".encode()).hexdigest()[:16]
    library = BUILD / f"driver-{key}.so"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        compiling = ["g++", *_FLAGS, "-isystem", torch / "include", SOURCE]
        linking = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
        # Under this name it also answers a program that loads CUDA's driver to ask whether CUDA has started.
        subprocess.run([*compiling, *linking, "-Wl,-soname,libcuda.so.1", "-o", unfinished], check=True)
        unfinished.rename(library)
    return library
