"""Compiles, without a GPU, every Triton kernel that a call would launch, specialized as that launch would be."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

SHARED_MEMORY = {90: 232448, 100: 232448}  # The bytes that one program may use, on Hopper and on Blackwell.


@dataclass(frozen=True)
class Compiled:
    """The resources that one compiled kernel uses."""

    name: str
    architecture: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    multiplies: bool
    tensor_core_instructions: int


def launches_of(call):
    """Returns the kernel, arguments and keywords of each launch that `call` makes, without running any.

    `call` works on the meta device, so anything in it that waits for a value is an error.
    """
    launches = []

    def record(kernel, *arguments, grid, warmup, **keywords):
        sizes = grid(keywords) if callable(grid) else grid
        assert sizes[0] < 2**31 and all(size < 2**16 for size in sizes[1:]), f"{kernel.__name__} has the grid {sizes}"
        launches.append((kernel, arguments, keywords))

    with mock.patch.object(JITFunction, "run", record):
        call()
    assert launches, "no kernel was launched; is TRITON_INTERPRET set?"
    return launches


def compile_launch(kernel, arguments, keywords, architecture):
    """Compiles one recorded launch for a CUDA `architecture`, and returns the resources that it uses."""
    target = GPUTarget("cuda", architecture, 32)
    backend = make_backend(target)
    bound, specialisation, options = create_function_from_signature(kernel.signature, kernel.params, backend)(
        *arguments, **keywords
    )
    options, signature, constants, attributes = kernel._pack_args(backend, keywords, bound, specialisation, options)
    compiled = triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.run(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], capture_output=True, text=True, check=True
        ).stdout
    registers, stack, local = (int(re.search(rf"{field}:(\d+)", usage)[1]) for field in ("REG", "STACK", "LOCAL"))
    instructions = len(re.findall(r"wgmma\.mma_async|tcgen05\.mma|mma\.sync", compiled.asm["ptx"]))
    multiplies = "tt.dot" in compiled.asm["ttir"]
    return Compiled(
        kernel.__name__, architecture, registers, stack + local, compiled.metadata.shared, multiplies, instructions
    )


def assert_fit(call, architectures=tuple(SHARED_MEMORY), spilled_bytes=0):
    """Asserts that each kernel of `call` fits shared memory and registers, and uses tensor cores if it can."""
    results = {compile_launch(*launch, architecture) for launch in launches_of(call) for architecture in architectures}
    print(*sorted(map(str, results)), sep="\n")
    assert [
        kernel
        for kernel in results
        if kernel.spilled_bytes > spilled_bytes
        or (kernel.multiplies and kernel.registers < 16)  # One that overflows tensor memory is built as a bare trap.
        or kernel.shared_bytes > SHARED_MEMORY[kernel.architecture]
        or (kernel.multiplies and not kernel.tensor_core_instructions)
    ] == []
    return results
