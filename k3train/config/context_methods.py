"""The choices within context parallelism that follow from sizes alone. The planner makes them too."""

from __future__ import annotations

from k3train.config import Config
from k3train.config.parallel_checks import uses_ulysses

# A block of latent context parallelism. For K3, this many heads and keys expand to 0.5 GB in bfloat16.
_MOST_BLOCK_HEADS = 24
_FEWEST_BLOCK_KEYS = 8192
_QUERIES_THAT_FILL_A_GPU = 1 << 16  # Over all heads: four tiles of 128 for each of an H100's multiprocessors.


def exchanges_kda_heads(config: Config) -> bool:
    """Whether KDA's context parallelism trades tokens for heads too, for segments that `is_short_kda_segment`."""
    return uses_ulysses(config) and config.model.kda_num_heads % (config.parallel.tp * config.parallel.cp) == 0


def is_short_kda_segment(tokens: int, head_dim: int) -> bool:
    """Whether a segment's tokens have no more values in each head than the state and transition that summarize it."""
    return tokens <= 2 * head_dim


def latent_block(queries: int, heads: int) -> tuple[int, int]:
    """Returns how many of `heads`, and how many keys, latent context parallelism expands at a time on a GPU.

    Merging a block costs the same whatever its keys. So it has as few heads as fill the GPU with a segment's `queries`.
    """
    heads = min(heads, _MOST_BLOCK_HEADS, -(-_QUERIES_THAT_FILL_A_GPU // queries))
    return heads, _FEWEST_BLOCK_KEYS * (_MOST_BLOCK_HEADS // heads)
