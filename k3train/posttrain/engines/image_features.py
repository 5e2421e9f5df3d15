"""Encodes a prompt's images as the ``features`` of vLLM's token API.

The engine gets the patches that the trainer's vision tower gets, and neither resizes an image nor changes the tokens.
"""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np

from k3train.data.dataset import MediaItem

_RAW_BYTES = 3  # vLLM's msgpack extension type for the values of a tensor.


def image_features(images: Sequence[tuple[int, MediaItem]]) -> dict[str, Any]:
    """Returns the ``features`` for `images`, each of which comes with the index of its first placeholder token."""
    return {
        "mm_hashes": {"image": [_digest(item) for _, item in images]},
        "mm_placeholders": {"image": [{"offset": position, "length": item.tokens} for position, item in images]},
        "kwargs_data": {"image": [_tower_inputs(item) for _, item in images]},
    }


def _digest(item: MediaItem) -> str:
    """Returns the key of an image in the engine's caches. The prefix cache tells two images apart by nothing else."""
    return hashlib.sha256(str(item.grid).encode() + item.patches.tobytes()).hexdigest()


def _tower_inputs(item: MediaItem) -> str:
    """Returns the arguments of vLLM's K3 vision tower for one image, as its ``MultiModalKwargsItem`` in base64."""
    pixels = (item.patches.astype("<f4") / 255 - 0.5) / 0.5
    # A field says how vLLM joins the values of several images: along the patches, or stacked.
    along_patches = ["flat", {"keep_on_cpu": False, "slices": [[[0, len(pixels), None]]], "dim": 0}]
    arguments = {
        "pixel_values": {"data": _tensor(pixels), "field": along_patches},
        "grid_thws": {"data": _tensor(np.array(item.grid, "<i8")), "field": ["batched", {"keep_on_cpu": True}]},
    }
    return base64.b64encode(msgpack.packb(arguments)).decode()


def _tensor(values: np.ndarray) -> list[Any]:
    return [values.dtype.name, values.shape, msgpack.ExtType(_RAW_BYTES, values.tobytes())]
