"""Triton's interpreter on the device, with the rules of its real launcher."""

import dataclasses

import torch
from triton.runtime.interpreter import GridExecutor
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.simulated_cuda import driver
from tests.simulated_cuda.findings import Kind, refuse
from tests.simulated_cuda.memory import host_view, launch
from tests.simulated_cuda.operators import tensors_in

_interpret = GridExecutor.__call__


def _on_host(value, views):
    if isinstance(value, tuple):
        return tuple(_on_host(member, views) for member in value)
    if isinstance(value, TensorDescriptor):
        return dataclasses.replace(value, base=views[id(value.base)])
    return views.get(id(value), value)


def _bytes_of(view):
    return view.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def _launch(executor, *args, **kwargs):
    """A kernel does not say what it writes, so the tensors that it changes are taken for that."""
    tensors = tensors_in([x.base if isinstance(x, TensorDescriptor) else x for x in (*args, *kwargs.values())])
    if not tensors or all(tensor.is_cpu for tensor in tensors):
        return _interpret(executor, *args, **kwargs)
    for tensor in tensors:
        if tensor.device != torch.device("cuda", driver.get_device()):
            where = f"on {tensor.device}, and the current GPU is {driver.get_device()}"
            refuse(Kind.MIXED_DEVICES, f"Pointer argument cannot be accessed from Triton: it is {where}", ValueError)
    views = {id(tensor): host_view(tensor) for tensor in tensors}
    before = {key: _bytes_of(view) for key, view in views.items()}
    _interpret(executor, *_on_host(args, views), **{name: _on_host(value, views) for name, value in kwargs.items()})
    launch(tensors, [x for x in tensors if not torch.equal(_bytes_of(views[id(x)]), before[id(x)])])


def install():
    GridExecutor.__call__ = _launch
