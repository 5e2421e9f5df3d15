"""Measures the activations that a forward pass saves for the backward pass."""

import torch

from k3train.parallel.mesh import Mesh
from k3train.planner.dry_run.measuring import build_measured_module
from k3train.planner.dry_run.measuring_mode import MeasuringMode


def with_memory(config, policies):
    return config.replace(memory=dict(policy.split("=") for policy in policies.split()))


def saved_bytes(config):
    """Returns the bytes that the first micro-batch's forward pass leaves on device and host, and the module.

    They are counted once the offload window has moved on.
    """
    mesh = Mesh(config.parallel, torch.device("cpu"))
    readings = []
    with MeasuringMode(mesh.device) as meter:
        train_module = build_measured_module(config, mesh, meter)
        train_module.start()

        def read(*_):
            for sublayer in train_module.model._window._on_device:
                sublayer.leave_device()
            trackers = meter.device, meter.host
            readings.append([sum(b.size for b in x.live.values() if b.use == "temporaries") for x in trackers])

        stage = next(iter(train_module.model._stages.values())).module
        with stage.register_forward_pre_hook(read), stage.register_forward_hook(read):
            train_module.forward_backward()
    (device_before, host_before), (device, host) = readings[:2]
    return device - device_before, host - host_before, train_module
