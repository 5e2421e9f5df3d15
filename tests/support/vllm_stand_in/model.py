"""A K3 that advances many cached sequences at once. The stand-in and the plugin for the real vLLM both run it."""

import copy
import itertools
import json
from pathlib import Path

import safetensors.torch
import torch

from k3train.config.parameters import parameter_specs
from k3train.model.generation.cache import Cache
from k3train.model.generation.chunked_forward import ChunkedForward
from k3train.model.hf.load_save import load_model
from k3train.model.hf.names import expert_name
from k3train.model.moe import LatentMoE


def load_served(folder, dtype="auto"):
    """Loads a folder as an engine serves it: in its own dtype, and with MXFP8 inputs to experts in MXFP4."""
    config = json.loads((Path(folder) / "config.json").read_text())
    text = config.get("text_config", config)
    if dtype == "auto":
        dtype = config.get("dtype") or text["dtype"]
    packed = "quantization_config" in config or "quantization_config" in text
    return load_model(folder, getattr(torch, dtype), qat=packed, draft=False).eval()


def new_cache(model):
    return Cache(model.config, model.lm_head.weight.dtype, torch.device("cpu"))


@torch.no_grad()
def with_adapter(base, folder):
    """Returns a copy of `base` into which the adapter in `folder`, in PEFT's layout, is merged."""
    settings = json.loads((Path(folder) / "adapter_config.json").read_text())
    scale = settings["lora_alpha"] / (settings["r"] ** 0.5 if settings.get("use_rslora") else settings["r"])
    model = copy.deepcopy(base)
    state = model.state_dict()
    matrices = {}
    for name, spec in parameter_specs(model.config).items():
        if spec.is_expert_stack:
            matrices |= {expert_name(spec, expert): matrix for expert, matrix in enumerate(state[name])}
        else:
            matrices[spec.hf_name] = state[name]
    tensors = safetensors.torch.load_file(Path(folder) / "adapter_model.safetensors")
    for name, down in tensors.items():
        if ".lora_A." in name:
            up = tensors[name.replace(".lora_A.", ".lora_B.")]
            matrix = matrices[name.removeprefix("base_model.model.").replace(".lora_A.", ".")]
            matrix.copy_(matrix.float() + scale * up.float() @ down.float())
    return model


class BatchedModel:
    """Runs a model on chunks of cached sequences, and records the experts that each token chose."""

    def __init__(self, model, cache):
        self._model = model
        self._forward = ChunkedForward(model, cache)

    @torch.no_grad()
    def read(self, chunks, images=None):
        """Advances each cache slot by its ids. `images` has those of each slot's prompt.

        Returns for each slot the head's inputs [tokens, d] and the experts [tokens, layers, k], which are zeros in a
        dense layer.
        """
        model = self._model
        ordered = dict(sorted(chunks.items(), key=lambda item: len(item[1])))
        lengths = [len(ids) for ids in ordered.values()]
        experts = torch.zeros(sum(lengths), len(model.layers), model.config.num_experts_per_token, dtype=torch.long)
        hooks = [
            module.gate.register_forward_hook(lambda _, __, output, i=index: _record(experts[:, i], output[0]))
            for index, layer in enumerate(model.layers.values())
            for module in layer.children()
            if isinstance(module, LatentMoE)
        ]
        blocks = self._forward.read(ordered, self._embed(ordered, images or {}))
        for hook in hooks:
            hook.remove()
        hidden = model.readout(tuple(x[0] for x in blocks))[1]
        spans = itertools.starmap(slice, itertools.pairwise(itertools.accumulate(lengths, initial=0)))
        return {slot: (hidden[span], experts[span]) for slot, span in zip(ordered, spans, strict=True)}

    def _embed(self, chunks, images):
        embeddings = self._forward.embed(chunks)
        for slot, rows in zip(chunks, embeddings[0].split([len(ids) for ids in chunks.values()]), strict=True):
            for image in images.get(slot, ()):
                indices = image.offset - slot.length + torch.arange(image.grid[1] * image.grid[2] // 4)
                inside = (indices >= 0) & (indices < len(rows))
                if inside.any():
                    rows[indices[inside]] = self._model.vision(image.pixel_values, [image.grid])[inside]
        return embeddings

    @torch.no_grad()
    def logits(self, hidden):
        return self._model.lm_head(hidden).float()


def _record(table, chosen):
    table.copy_(chosen)
