"""The model that vLLM runs: k3train's K3, behind the interfaces of one of vLLM's own."""

import copy
import itertools
import shutil
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from vllm import ModelRegistry
from vllm.forward_context import get_forward_context
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.interfaces import SupportsLoRA

from k3train.config import hf_config
from k3train.config.lora import LoraConfig
from k3train.config.lora_parameters import adapted_names
from k3train.config.parameters import parameter_specs
from k3train.storage import locate
from tests.support.real_vllm.paged_states import Chunk, PagedStates
from tests.support.vllm_stand_in.model import BatchedModel, load_served

_ATTENTION = "model.layers.0.attn"
_WIDTH = 64


def register():
    ModelRegistry.register_model("PluginK3", PluginK3)


class PluginK3(torch.nn.Module, SupportsLoRA):
    """Its "hidden states" are the logits. The attention layer only makes vLLM hand out blocks.

    With LoRA it also has a linear layer for each matrix of attention and the shared experts, into which vLLM loads
    adapters. Those of the routed experts would need vLLM's own layer for them.
    """

    packed_modules_mapping = {}  # noqa: RUF012

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.config = vllm_config.model_config.hf_config
        self.attention = Attention(1, _WIDTH, 1.0, cache_config=vllm_config.cache_config, prefix=_ATTENTION)
        self._vllm_config = vllm_config
        self._states = None
        self._models = {}  # The base under -1, and each of vLLM's adapter slots with its matrices.
        self._adapted = {}  # The name of vLLM's layer for each of our matrices.
        if vllm_config.lora_config:
            self._add_linear_layers(hf_config.read_config(locate(vllm_config.model_config.model)))

    def _add_linear_layers(self, config):
        for name in adapted_names(config, LoraConfig(rank=1, targets=("attention", "shared_experts"))):
            spec = parameter_specs(config)[name]
            self._adapted[name] = path = spec.hf_name.removesuffix(".weight")
            *parents, last = path.split(".")
            module = self
            for part in parents:
                if not hasattr(module, part):
                    module.add_module(part, torch.nn.Module())
                module = getattr(module, part)
            module.add_module(last, ReplicatedLinear(spec.shape[1], spec.shape[0], bias=False, prefix=path))

    def load_weights(self, weights):
        """Takes the tensors that vLLM has read. The model keeps the dtype and quantization that it started with."""
        with tempfile.TemporaryDirectory() as folder:
            safetensors.torch.save_file({name: x.clone() for name, x in weights}, Path(folder, "model.safetensors"))
            shutil.copy(Path(self._vllm_config.model_config.model, "config.json"), folder)
            loaded = load_served(folder)
        if self._states:
            self._base[0].load_state_dict(loaded.state_dict())
            return
        self._base = [loaded]  # In a list, so that vLLM does not take it for a submodule.
        self._states = PagedStates(loaded, self._vllm_config.cache_config.block_size)
        self._models[-1] = (BatchedModel(loaded, self._states.cache), None)

    def embed_input_ids(self, input_ids):
        return torch.zeros(len(input_ids), _WIDTH)

    def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None):
        logits = torch.zeros(len(input_ids), self.config.vocab_size)
        if not (metadata := get_forward_context().attn_metadata):  # A trial run.
            return logits
        metadata = metadata[_ATTENTION]
        size = self._vllm_config.cache_config.block_size
        ids = input_ids.tolist()
        starts = positions.tolist()
        models = self._model_of_each_token(len(ids))
        chunks = []
        for request, (first, end) in enumerate(itertools.pairwise(metadata.query_start_loc.tolist())):
            blocks = metadata.block_table[request, : starts[end - 1] // size + 1].tolist()
            chunks.append(Chunk(models[first], ids[first:end], starts[first], blocks, first))
        self._states.read(chunks, logits)
        return logits

    def _model_of_each_token(self, tokens):
        indices = [-1] * tokens
        if self._adapted:
            layer = next(module for module in self.modules() if isinstance(module, BaseLayerWithLoRA))
            indices = layer.punica_wrapper.token_lora_indices.tolist()
        for index in set(indices) - {-1}:
            self._merge(index)
        return [self._models[index][0] for index in indices]

    def _merge(self, index):
        """Keeps a copy of the base with the adapter that vLLM has in its slot `index`. vLLM has scaled its B."""
        layers = {name: self.get_submodule(path) for name, path in self._adapted.items()}
        changes = {name: x.lora_b_stacked[0][index, 0] @ x.lora_a_stacked[0][index, 0] for name, x in layers.items()}
        if index in self._models and all(map(torch.equal, changes.values(), self._models[index][1].values())):
            return
        model = copy.deepcopy(self._base[0])
        for name, change in changes.items():
            model.get_parameter(name).data += change
        self._models[index] = (BatchedModel(model, self._states.cache), changes)

    def compute_logits(self, hidden_states):
        return hidden_states
