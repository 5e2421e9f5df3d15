"""The GPU that this process uses. It may use one only, and may not inherit it through a fork."""

import os
import signal
import threading

from tests.simulated_cuda import driver
from tests.simulated_cuda.findings import Kind, refuse

# The machine's numbers of the GPUs that this process sees.
VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",")

# After a process has been sent this, its GPU never finishes its next matrix product.
HANG_SIGNAL = signal.SIGRTMIN

_hang_request = threading.Event()
_started_by = None
_index = None


def is_started():
    return _started_by == os.getpid()


def hang_is_requested():
    return _hang_request.is_set()


def start():
    global _started_by
    if _started_by is None:
        _started_by = os.getpid()
        driver.start()
        if threading.current_thread() is threading.main_thread():
            signal.signal(HANG_SIGNAL, lambda *_: _hang_request.set())
    elif not is_started():
        refuse(Kind.REFUSED, "Cannot re-initialize CUDA in forked subprocess")


def use(index):
    """Notes work on a GPU. Work on a second one would take memory and time from that GPU's own rank."""
    global _index
    start()
    if _index is None:
        _index = index
    elif index != _index:
        refuse(Kind.MIXED_DEVICES, f"a process that computes on cuda:{_index} also uses cuda:{index}")
