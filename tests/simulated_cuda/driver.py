"""Loads the compiled driver.cpp. That must happen before torch is imported, which looks for CUDA's hooks only once."""

import ctypes
import os
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p

from tests.simulated_cuda.build import LIBRARY_VARIABLE


class Callbacks(ctypes.Structure):
    """The Python functions that the driver calls. An exception cannot pass through them."""

    _fields_ = (
        ("new_stream", CFUNCTYPE(c_int64)),
        ("record_event", CFUNCTYPE(c_int64, c_int64, c_bool)),
        ("wait_event", CFUNCTYPE(None, c_int64, c_int64)),
        ("query_event", CFUNCTYPE(c_bool, c_int64)),
        ("synchronize_event", CFUNCTYPE(None, c_int64)),
        ("synchronize_device", CFUNCTYPE(None)),
        ("elapsed_milliseconds", CFUNCTYPE(c_double, c_int64, c_int64)),
        ("host_access", CFUNCTYPE(None, c_char_p, c_size_t, c_size_t)),
    )


_library = ctypes.PyDLL(os.environ[LIBRARY_VARIABLE])
_callbacks = Callbacks()


def _function(name, result, *arguments):
    function = getattr(_library, name)
    function.restype = result
    function.argtypes = arguments
    return function


start = _function("start", None)
get_device = _function("get_device", c_int)
get_stream = _function("get_stream", c_int64)
pin = _function("pin", c_bool, c_size_t, c_size_t)
unpin = _function("unpin", c_bool, c_size_t)
label_storage = _function("label_storage", None, c_void_p, c_int)
label_tensor = _function("label_tensor", None, c_void_p, c_int)


def configure(devices, **callbacks):
    for name, signature in Callbacks._fields_:
        setattr(_callbacks, name, signature(callbacks[name]))
    _library.configure(devices, ctypes.byref(_callbacks))
