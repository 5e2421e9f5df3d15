"""Errors as torch, CUDA, NCCL and Triton word them, with the advice and frames that follow."""

_FRAMES = (
    "Exception raised from {function} at /pytorch/{file} (most recent call first):\n"
    "frame #0: c10::Error::Error(c10::SourceLocation, std::string) + 0x80 (0x7f3009ed9eb0 in /venv/lib/libc10.so)\n"
    "frame #1: c10d::ProcessGroupNCCL::Watchdog::runLoop() + 0x77c (0x7fc91a8545ac in /venv/lib/libtorch_cuda.so)\n"
    "frame #2: <unknown function> + 0x94ac3 (0x7fc967a94ac3 in /lib/x86_64-linux-gnu/libc.so.6)\n"
)
_NCCL_RESULTS = {
    "cuda": (
        "unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
        "ncclUnhandledCudaError: Call to CUDA function failed.",
    ),
    "system": (
        "unhandled system error (run with NCCL_DEBUG=INFO for details)",
        "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error. ",
    ),
    "remote": (
        "remote process exited or there was a network error",
        "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.",
    ),
}
TIMEOUT = (
    "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=8812, OpType=_ALLGATHER_BASE, "
    "NumelIn=1835008, NumelOut=14680064, Timeout(ms)=1800000) ran for 1800041 milliseconds before timing out."
)
FAILED_ASSERTION = (
    "/pytorch/aten/src/ATen/native/cuda/IndexKernelUtils.cu:16: vectorized_gather_kernel: block: [37,0,0], "
    'thread: [96,0,0] Assertion `ind >=0 && ind < ind_dim_size && "vectorized gather kernel index out of bounds"` '
    "failed.\n"
)
WARNING = "[rank0]:[W512 09:14:01.118272941 ProcessGroupNCCL.cpp:5023] [PG ID 0 PG GUID 0 Rank 0]  using GPU 0\n"
HEARTBEAT_MONITOR = (
    "[rank0]:[E512 09:22:03.402117312 ProcessGroupNCCL.cpp:1858] [PG ID 0 PG GUID 0(default_pg) Rank 0] "
    "ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress in monitoring enqueued "
    "collectives. This typically indicates a NCCL/CUDA API (e.g., CudaEventDestroy) hang blocking the watchdog\n"
    "[rank0]:[F512 09:30:03.403581004 ProcessGroupNCCL.cpp:1595] [PG ID 0 PG GUID 0(default_pg) Rank 0] "
    "[PG ID 0 PG GUID 0(default_pg) Rank 0] Terminating the process after attempting to dump debug info, due to "
    "ProcessGroupNCCL watchdog hang.\n"
)


def cuda_error(words):
    return (
        f"CUDA error: {words}\n"
        "CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be "
        "incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
    )


def nccl_error(result, last_error):
    name, meaning = _NCCL_RESULTS[result]
    where = "/pytorch/torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp:3690"
    return f"NCCL error in: {where}, {name}, NCCL version 2.28.9\n{meaning}\nLast error:\n{last_error}"


def uncaught(message, kind="c10::AcceleratorError"):
    """What C++ prints for an exception that leaves a thread or a destructor. It names no rank."""
    frames = _FRAMES.format(function="c10_cuda_check_implementation", file="c10/cuda/CUDAException.cpp:44")
    return f"terminate called after throwing an instance of '{kind}'\n  what():  {message}\n{frames}\n"


def by_watchdog(message, group=0):
    """What NCCL's watchdog prints before it aborts the process."""
    frames = _FRAMES.format(function="run", file="torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp:2099")
    text = (
        f"[PG ID {group} PG GUID {group} Rank 0] Process group watchdog thread terminated with exception: "
        f"{message}\n{frames}"
    )
    logged = f"[rank0]:[E512 09:14:07.530981234 ProcessGroupNCCL.cpp:2093] {text}\n"
    return logged + uncaught(text, "c10::DistBackendError")
