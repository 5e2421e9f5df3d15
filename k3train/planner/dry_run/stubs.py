"""Stubs for the data and the GPU in a rehearsal. Each patch lasts as long as its process."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from k3train.config import Config
from k3train.data.batch import Batch, MediaSpan
from k3train.data.dataset import MediaItem
from k3train.kernels.registry import OPERATORS, ops
from k3train.model.vision import PATCH
from k3train.parallel.context.latent import LatentExchange
from k3train.planner.dry_run.fake_tensors import on_device
from k3train.planner.dry_run.options import IMAGE_PATCHES

_LARGEST_GRID = 2**31 - 1, 65535, 65535  # CUDA's limits on a launch grid.
OnLaunch = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]  # It gets a Triton kernel and its arguments.


class StubLoader:
    """A loader of constant batches. Each sequence is one document, whose images take `media_share` of its tokens."""

    def __init__(self, config: Config, rows: int, length: int, media_share: float) -> None:
        side = IMAGE_PATCHES
        image = MediaItem((1, side, side), np.zeros((side * side, 3, PATCH, PATCH), np.uint8))
        tokens = int(length * media_share) if config.model.vision else 0
        self._batch = Batch.empty(rows, length)
        self._batch.starts[:, 0] = True
        self._batch.targets[:, tokens:-1] = 0
        self._batch.media.extend(
            MediaSpan(image, row, column, 0, min(image.tokens, tokens - column))
            for row in range(rows)
            for column in range(0, tokens, image.tokens)
        )

    def batch(self, step: int) -> Batch:
        return self._batch

    def rows(self, step: int) -> range:
        return range(len(self._batch.ids))


def skip_like_blocks() -> None:
    """Makes latent context parallelism compute only two blocks of keys of each shape.

    A million tokens make hundreds of blocks, and further ones of a shape take no more memory.
    """
    blocks = LatentExchange.blocks

    def shape(entry: Any) -> tuple[int, ...]:
        _, keys, seeing = entry
        return tuple(part.stop - part.start for part in (keys, *(queries.local for queries in seeing)))

    def distinct(*arguments: Any) -> Iterator[Any]:
        for _, alike in itertools.groupby(blocks(*arguments), shape):
            yield from itertools.islice(alike, 2)

    LatentExchange.blocks = distinct  # type: ignore[method-assign,assignment]


def pass_for_a_gpu() -> None:
    """Makes fake tensors deny that they are on a CPU, so that the code takes its GPU paths and tile sizes."""
    Tensor.is_cpu = property(lambda x: not on_device(x))  # type: ignore[assignment]


def use_triton_without_launches(on_launch: OnLaunch | None = None) -> None:
    """Uses the Triton backends, but only checks and reports each launch. They allocate what they do on a GPU."""
    from triton.runtime.jit import JITFunction

    def check_grid(kernel: Any, *args: Any, grid: Any, **kwargs: Any) -> None:
        if not callable(grid) and any(size > most for size, most in zip(grid, _LARGEST_GRID, strict=False)):
            raise RuntimeError(f"the kernel {kernel.__name__} needs a grid of {list(grid)}, more than CUDA launches")
        if on_launch:
            on_launch(kernel, args, kwargs)

    JITFunction.run = check_grid
    ops.use(dict.fromkeys(OPERATORS, "triton"))
