"""The part of `torch.cuda` that the product and its libraries use."""

import contextlib
from types import SimpleNamespace

import torch

from tests.simulated_cuda import context, copies, driver, memory, nccl, operators, streams, triton_launches
from tests.simulated_cuda.memory import TOTAL_BYTES, allocator

NAME = "Simulated H100"
_SUCCESS = 0
_ALREADY_REGISTERED = 712
_NOT_REGISTERED = 713


def _index_of(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return driver.get_device() if index is None else index


def _set_device(device):
    context.start()
    torch.accelerator.set_device_index(_index_of(device))


def _exchange_device(index):
    """What `torch.cuda.device` is made of. A negative index changes nothing."""
    if index < 0:
        return -1
    before = driver.get_device()
    _set_device(index)
    return before


def _in_stream(stream):
    return contextlib.nullcontext() if stream is None else stream


def _synchronize(device=None):
    context.use(_index_of(device))
    torch.accelerator.synchronize(_index_of(device))


def _check_error(code):
    if code != _SUCCESS:
        raise RuntimeError(f"CUDA error: code {code}")


def _set_memory_fraction(fraction, device=None):
    context.use(_index_of(device))
    if not (isinstance(fraction, float) and 0 <= fraction <= 1):
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    allocator.limit = int(fraction * TOTAL_BYTES)


def _free_and_total_bytes(device=None):
    context.use(_index_of(device))
    return TOTAL_BYTES - allocator.allocated, TOTAL_BYTES


def _properties(device=None):
    uuid = f"GPU-{context.VISIBLE[_index_of(device)]}"
    return SimpleNamespace(name=NAME, uuid=uuid, total_memory=TOTAL_BYTES, major=9, minor=0, multi_processor_count=132)


def _reset_peak(device=None):
    allocator.peak = allocator.allocated


def install():
    devices = len(context.VISIBLE)
    driver.configure(devices, host_access=copies.check_host_access, **streams.CALLBACKS)
    streams.on_progress.append(copies.end_finished_transfers)
    operators.register()
    nccl.install()
    triton_launches.install()
    torch.UntypedStorage.resize_ = memory.resize_storage

    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: _SUCCESS if driver.pin(address, size) else _ALREADY_REGISTERED,
        cudaHostUnregister=lambda address: _SUCCESS if driver.unpin(address) else _NOT_REGISTERED,
    )
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: devices,
        init=context.start,
        _lazy_init=context.start,
        is_initialized=context.is_started,
        set_device=_set_device,
        current_device=lambda: driver.get_device(),  # Dynamo hashes it, which ctypes does not allow.
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        get_device_name=lambda device=None: NAME,
        get_device_capability=lambda device=None: (9, 0),
        get_device_properties=_properties,
        default_generators=tuple(torch.Generator() for _ in range(devices)),
        # Torch's generic streams and events go to the driver, and so do those of autograd's engine.
        Stream=torch.Stream,
        Event=torch.Event,
        stream=_in_stream,
        current_stream=torch.accelerator.current_stream,
        is_current_stream_capturing=lambda: False,
        synchronize=_synchronize,
        cudart=lambda: runtime,
        check_error=_check_error,
        empty_cache=lambda: None,
        mem_get_info=_free_and_total_bytes,
        memory_allocated=lambda device=None: allocator.allocated,
        memory_reserved=lambda device=None: allocator.allocated,
        max_memory_allocated=lambda device=None: allocator.peak,
        reset_peak_memory_stats=_reset_peak,
        set_per_process_memory_fraction=_set_memory_fraction,
    )
    torch.cuda.random._lazy_init = context.start
    torch._C._nccl_version = lambda: (2 << 32) | (28 << 16) | 9
    torch._C._nccl_version_suffix = lambda: b""
