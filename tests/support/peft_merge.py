"""Has the peft package load an adapter and merge it. Usage: ``python -m tests.support.peft_merge BASE ADAPTER OUT``.

transformers has no K3, so the base is a tree of modules under the folder's own names, in which each matrix is linear.
"""

import sys
import warnings
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file


def modules_of(tensors):
    root = torch.nn.Module()
    root.prepare_inputs_for_generation = None  # PEFT expects it of a causal LM.
    for name, tensor in tensors.items():
        *path, own_name = name.split(".")
        module = root
        for depth, part in enumerate(path, 1):
            if not hasattr(module, part):
                is_linear = depth == len(path) and own_name == "weight" and tensor.ndim == 2
                module.add_module(part, torch.nn.Linear(*tensor.shape[::-1], False) if is_linear else torch.nn.Module())
            module = getattr(module, part)
        setattr(module, own_name, torch.nn.Parameter(tensor))
    return root


def main(base, adapter, out):
    tensors = {name: tensor for file in Path(base).glob("*.safetensors") for name, tensor in load_file(file).items()}
    warnings.filterwarnings("error", ".*(missing adapter keys|Unexpected keyword)")
    model = peft.PeftModel.from_pretrained(modules_of(tensors), adapter)
    save_file(model.merge_and_unload().state_dict(), out)


if __name__ == "__main__":
    main(*sys.argv[1:])
