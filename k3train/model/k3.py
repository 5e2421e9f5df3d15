"""The whole model, or one pipeline stage's range of its layers.

K3 has no single residual stream. Under Block Attention Residuals (AttnRes), a layer reads the summed outputs of each
earlier block of layers and the running sum of the current one. These tensors are the *AttnRes blocks*
(`residual_blocks`); see `backbone.py`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from k3train.config import ModelConfig
from k3train.config.parameters import MERGE, PATCH, parameter_specs, table_differences
from k3train.errors import InputError, some
from k3train.kernels.documents import Documents
from k3train.model.backbone import DecoderLayer, FinalNorm, LMHead, MTPLayer, ResidualBlocks
from k3train.model.layers import Embedding
from k3train.model.moe import ExpertOverride
from k3train.model.vision import Grid, Vision


class K3(nn.Module):
    """Kimi K3. With `layers`, it has only that range; the first range has the embeddings, and the last has the head.

    Every tensor has the same name in a range as in the whole model. The weights start uninitialized.
    """

    def __init__(self, config: ModelConfig, layers: range | None = None) -> None:
        super().__init__()
        self.config = config
        layers = range(config.num_hidden_layers) if layers is None else layers
        self.is_first = layers.start == 0
        self.is_last = layers.stop == config.num_hidden_layers
        if self.is_first:
            self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.vision = Vision(config.vision, config.hidden_size) if config.vision and self.is_first else None
        mla_layers = config.mla_layers
        self.layers = nn.ModuleDict(
            {
                str(index): DecoderLayer(
                    config,
                    mla=index in mla_layers,
                    dense=index < config.first_k_dense_replace,
                    opens_block=config.opens_block(index),
                )
                for index in layers
            }
        )
        if self.is_last:
            self.readout = FinalNorm(config)
            self.lm_head = LMHead(config)
        self.mtp = MTPLayer(config) if config.num_nextn_predict_layers and self.is_last else None
        # If a tuned draft is loaded, the number of steps for which it was unrolled. Generation drafts that many tokens.
        self.draft_tokens = 0
        self._check_parameters(layers)

    def _check_parameters(self, layers: range) -> None:
        """Raises an error if the modules and the table of parameters disagree."""
        shapes = {name: tuple(tensor.shape) for name, tensor in self.state_dict(keep_vars=True).items()}
        differences = table_differences(parameter_specs(self.config, layers), shapes)
        if differences:
            raise RuntimeError(
                f"the model differs from the table of parameters: {some(differences)}. "
                "Change k3train/config/parameters.py to match, so that each is sharded, optimized and exported."
            )

    def forward(
        self,
        input_ids: Tensor,
        *,
        cu_seqlens: Tensor | Sequence[int] | None = None,
        pixel_values: Tensor | None = None,
        grid_thws: Tensor | Sequence[Sequence[int]] | None = None,
    ) -> Tensor:
        """Returns the logits [B, T, V] for `input_ids` [B, T].

        `cu_seqlens` gives the document boundaries in the B·T tokens. No token sees across a boundary or the end of its
        sequence. The embeddings of `pixel_values` [Σ t·h·w, 3, 14, 14] with `grid_thws` [items, 3] replace the media
        placeholder ids, of which each image or video has h·w/4.
        """
        self.check_ids(input_ids)
        documents = Documents.from_cu_seqlens(cu_seqlens, input_ids.shape[0], input_ids.shape[1], input_ids.device)
        x = self.embed_tokens(input_ids.long())
        media = self.media_embeddings(input_ids, pixel_values, grid_thws)
        if media is not None:
            x = x.masked_scatter(input_ids.eq(self.config.media_placeholder_token_id or 0)[..., None], media)
        _, hidden = self.readout(self.run_layers((x,), documents))
        return self.lm_head(hidden)

    def run_layers(
        self,
        residual_blocks: ResidualBlocks,
        documents: Documents,
        overrides: Mapping[int, ExpertOverride] | None = None,
    ) -> ResidualBlocks:
        """Runs this range of layers, and returns the AttnRes blocks and the running sum after it.

        `overrides` replace the routers' choices of experts, by the index of the layer.
        """
        for index, layer in self.layers.items():
            assert isinstance(layer, DecoderLayer)
            override = overrides.get(int(index)) if overrides else None
            residual_blocks = (*layer.blocks(residual_blocks), layer(residual_blocks, documents, override))
        return residual_blocks

    def check_ids(self, input_ids: Tensor) -> None:
        """Raises `InputError` unless `input_ids` is [B, T] and within the vocabulary."""
        if input_ids.ndim != 2 or input_ids.is_floating_point() or not input_ids.numel():
            raise InputError(f"input_ids must be integers [B, T]; got {input_ids.dtype} {list(input_ids.shape)}")
        for token in map(int, input_ids.aminmax()):
            if not 0 <= token < self.config.vocab_size:
                raise InputError(f"input_ids holds {token}, outside the vocabulary of {self.config.vocab_size}")

    def media_embeddings(
        self, input_ids: Tensor, pixels: Tensor | None, grid_thws: Tensor | Sequence[Sequence[int]] | None
    ) -> Tensor | None:
        """Returns an embedding for each media placeholder in `input_ids`, or None without images or videos."""
        if pixels is None and grid_thws is None:
            return None
        if pixels is None or grid_thws is None:
            raise InputError("pixel_values and grid_thws go together")
        grids: list[Grid] = [(t, h, w) for t, h, w in torch.as_tensor(grid_thws).reshape(-1, 3).tolist()]
        if not grids:
            return None
        if self.vision is None:
            raise InputError("this model has no vision tower, so it cannot take pixel_values")
        if any(min(grid) < 1 or grid[1] % MERGE or grid[2] % MERGE for grid in grids):
            raise InputError(f"grid_thws must hold positive (t, h, w) with even h and w; got {grids}")
        expected = [sum(t * h * w for t, h, w in grids), 3, PATCH, PATCH]
        if list(pixels.shape) != expected:
            raise InputError(f"grid_thws needs pixel_values of shape {expected}; got {list(pixels.shape)}")
        assert self.config.media_placeholder_token_id is not None
        is_media = input_ids == self.config.media_placeholder_token_id
        tokens = sum(h * w for _, h, w in grids) // MERGE**2
        if int(is_media.sum()) != tokens:
            raise InputError(
                f"input_ids holds the media id {int(is_media.sum())} times, but grid_thws makes {tokens} media tokens"
            )
        return self.vision(pixels.to(self.vision.patch_proj.weight.device), grids)
