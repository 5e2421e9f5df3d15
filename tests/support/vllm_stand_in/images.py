"""Reads the images in a request's ``features``."""

import base64
from typing import NamedTuple

import msgpack
import torch


class Image(NamedTuple):
    """An image, whose embeddings replace those of the prompt's tokens from `offset` on."""

    hash: str
    offset: int
    pixel_values: torch.Tensor
    grid: tuple


def images_in(features):
    if not features:
        return []
    images = []
    lists = (features[key]["image"] for key in ("mm_hashes", "mm_placeholders", "kwargs_data"))
    for digest, placeholder, encoded in zip(*lists, strict=True):
        tensors = {name: _tensor(*each["data"]) for name, each in msgpack.unpackb(base64.b64decode(encoded)).items()}
        grid = tuple(tensors["grid_thws"].tolist())
        assert placeholder["length"] == grid[1] * grid[2] // 4
        images.append(Image(digest, placeholder["offset"], tensors["pixel_values"], grid))
    return images


def _tensor(dtype, shape, values):
    return torch.frombuffer(bytearray(values.data), dtype=getattr(torch, dtype)).view(shape)
