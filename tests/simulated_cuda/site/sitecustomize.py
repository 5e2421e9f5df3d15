"""Installs the simulated device when a process imports torch, so that commands without torch stay without it."""

import importlib.machinery
import os
import sys


class TorchFinder:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        import_torch = spec.loader.exec_module

        def import_torch_with_device(module):
            importlib.import_module("tests.simulated_cuda.driver")
            import_torch(module)
            importlib.import_module("tests.simulated_cuda.api").install()

        spec.loader.exec_module = import_torch_with_device
        return spec


if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    sys.meta_path.insert(0, TorchFinder())
