"""Torch's operators on the device. Each runs the CPU's kernel on host views, after the checks of CUDA's."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from tests.simulated_cuda import context, copies, driver, streams
from tests.simulated_cuda.findings import Kind, refuse
from tests.simulated_cuda.gpu_products import GPU_PRODUCTS
from tests.simulated_cuda.memory import (
    HOST,
    POISON,
    block_of,
    host_view,
    launch,
    move_to_device,
    resize_storage,
)

# Other composite operators are made of those with a CPU kernel, as on a GPU. These have CUDA kernels of their own.
_WHOLE = {"_grouped_mm", "convolution", "convolution_backward"}
_INDEXING = {"index", "_index_put_impl_"}
# These take a host tensor without dimensions as a number, as the pointwise operators do.
_TAKES_NUMBERS = {"fill_", "masked_fill_", "index_fill_", "where", "floor_divide", "floor_divide_", "_index_put_impl_"}
_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "addmv", "dot"}
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_HEADERS = Path(torch.__file__).parent / "include" / "ATen" / "ops"

_library = torch.library.Library("aten", "IMPL")


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for member in value for tensor in tensors_in(member)]
    return []


def replace_tensors(value, replacements):
    """`value` with each tensor in it replaced by the entry for its id, if there is one."""
    if isinstance(value, list | tuple):
        return [replace_tensors(member, replacements) for member in value]
    return replacements.get(id(value), value)


class Kernel:
    """One operator's kernel for the device."""

    def __init__(self, operator):
        self._operator = operator
        self._name = operator._opname
        arguments = operator._schema.arguments
        self._names = [argument.name for argument in arguments]
        self._written = [argument.name for argument in arguments if argument.is_write]
        self._tensor_positions = [index for index, x in enumerate(arguments) if x.type == torch.TensorType.get()]
        self._takes_numbers = torch.Tag.pointwise in operator.tags or self._name in _TAKES_NUMBERS
        self._reads_values = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operator.tags)

    def __call__(self, *args, **kwargs):
        named = dict(zip(self._names, args, strict=False)) | kwargs
        given = tensors_in(list(named.values()))
        on_device = [tensor for tensor in given if tensor.is_cuda]
        written = tensors_in([named.get(name) for name in self._written])
        self._check_devices(named, given, written)
        self._check_operands(named)

        views = {id(tensor): host_view(tensor) for tensor in on_device}
        host_kwargs = {name: replace_tensors(value, views) for name, value in kwargs.items()}
        if kwargs.get("device"):
            host_kwargs["device"] = HOST
        result = self._compute(replace_tensors(args, views), host_kwargs)

        index = _device_index(kwargs.get("device"), on_device)
        for tensor in written:
            view = views[id(tensor)]
            if view.shape != tensor.shape:  # An empty out= argument, which the kernel has given its size.
                tensor.set_(move_to_device(view, index))
        originals = {id(views[id(tensor)]): tensor for tensor in written}
        made = [tensor for tensor in tensors_in(result) if id(tensor) not in originals]
        if self._name.startswith("empty"):
            result.untyped_storage().fill_(POISON)
            return move_to_device(result, index)
        if self._name in _PRODUCTS and context.hang_is_requested():
            streams.current().hang()
        launch(on_device, written + [move_to_device(tensor, index) for tensor in made])
        if self._synchronises(named):
            streams.current().synchronize()
        result = replace_tensors(result, originals)
        return tuple(result) if len(self._operator._schema.returns) > 1 else result

    def _compute(self, args, kwargs):
        if product := GPU_PRODUCTS.get(self._operator.name()):
            return product(*args, **kwargs)
        if self._name == "mm" and args[0].dtype == torch.float16 and not kwargs:
            return (args[0].float() @ args[1].float()).half()  # As tensor cores do. A CPU would take minutes.
        # A number that torch had wrapped in a tensor reaches Python as a number, and few operators take it back so.
        if not torch._C._should_allow_numbers_as_tensors(self._name):
            for index in self._tensor_positions:
                if index < len(args) and isinstance(args[index], int | float):
                    args[index] = torch.tensor(args[index], dtype=torch.result_type(*args[:2]), device=HOST)
        return self._operator(*args, **kwargs)

    def _check_devices(self, named, given, written):
        indices = tensors_in(named["indices"]) if self._name in _INDEXING else []
        for tensor in given:
            if tensor.is_cuda or any(tensor is index for index in indices):
                continue
            is_number = self._takes_numbers and tensor.ndim == 0 and not any(tensor is other for other in written)
            if not is_number:
                message = f"Expected all tensors to be on the same device, but {self._operator} got cuda and cpu"
                refuse(Kind.MIXED_DEVICES, message)

    def _check_operands(self, named):
        """The limits of CUDA's kernels that the CPU's lack."""
        if self._name in _PRODUCTS and not named["self"].is_floating_point():
            refuse(Kind.REFUSED, f"{self._name} on CUDA is not implemented for {named['self'].dtype}")
        if self._name == "_grouped_mm":
            if named.get("offs") is not None and len(named["offs"]) >= 1024:
                refuse(Kind.REFUSED, "grouped_mm on CUDA cannot process 1024 groups or more")
            if named["self"].data_ptr() % 16 or named["mat2"].data_ptr() % 16:
                refuse(Kind.REFUSED, "grouped_mm on CUDA expects data_ptr to be aligned to 16 bytes")
        if self._name == "_fused_adamw_":
            lists = (named[name] for name in ("self", "grads", "exp_avgs", "exp_avg_sqs"))
            if not all(_laid_out_alike(tensors) for tensors in zip(*lists, strict=True)):
                refuse(Kind.REFUSED, "fused AdamW on CUDA needs dense tensors with the same layout")

    def _synchronises(self, named):
        """Whether CUDA's kernel makes the host wait: for a value, for a size, or to upload an index."""
        if self._name in _INDEXING:
            return any(index.is_cpu or index.dtype == torch.bool for index in tensors_in(named["indices"]))
        if self._name == "repeat_interleave":
            return named.get("output_size") is None
        if self._name == "_grouped_mm":  # In any other dtype it loops over the groups on the host.
            return named["self"].dtype != torch.bfloat16
        return bool(self._reads_values)


def _laid_out_alike(tensors):
    strides = {tuple(step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1) for x in tensors}
    return len(strides) == 1 and torch.ops.aten.is_non_overlapping_and_dense(tensors[0])


def _device_index(wanted, on_device):
    if wanted is not None and wanted.index is not None:
        return wanted.index
    return on_device[0].device.index if on_device else driver.get_device()


def _metadata_only(operator, *args, **kwargs):
    """The CPU's kernel of a view reads no value, and keeps the labels of the tensor that it is given."""
    return operator.redispatch(_CPU_KEY, *args, **kwargs)


def _resize(tensor, size, **kwargs):
    needed = (tensor.storage_offset() + torch.Size(size).numel()) * tensor.element_size()
    if needed > tensor.untyped_storage().nbytes():
        resize_storage(tensor.untyped_storage(), needed)
    return _metadata_only(torch.ops.aten.resize_.default, tensor, size, **kwargs)


def _record_stream(tensor, stream):
    block_of(tensor).recorded_streams.add(streams.numbered(stream.stream_id))


def _absent(operator, *args, **kwargs):
    refuse(Kind.REFUSED, f"{operator} has no kernel for CUDA", NotImplementedError)


def _exists_for_cuda(operator):
    """Every build of torch has a header for each operator with a CUDA kernel."""
    name = operator._opname
    if name.startswith("__"):  # As __ilshift__.
        name = name.strip("_").removeprefix("i")
    return (_HEADERS / f"{name.removesuffix('_')}_cuda_dispatch.h").exists()


def register():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    special = {"aten::copy_": copies.copy, "aten::resize_": _resize, "aten::record_stream": _record_stream}
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        is_listed = qualified in special or qualified in GPU_PRODUCTS or name in _WHOLE
        if namespace != "aten" or not (is_listed or has_kernel(qualified, "CPU")):
            continue
        operator = getattr(getattr(torch.ops.aten, name), overload or "default")
        if qualified in special:
            kernel = special[qualified]
        elif operator.is_view or torch.Tag.inplace_view in operator.tags or name == "is_set_to":
            kernel = functools.partial(_metadata_only, operator)
        elif name in _WHOLE or _exists_for_cuda(operator):
            kernel = Kernel(operator)
        elif has_kernel(qualified, "CompositeExplicitAutograd") or has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        else:
            kernel = functools.partial(_absent, operator)
        _library.impl(operator, kernel, "CUDA")
