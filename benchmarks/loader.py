"""one rank's packed batches from two blended datasets of 32M uint32 tokens, beside zarr reading as many windows"""

from __future__ import annotations

from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import zarr

from benchmarks.measure import report, side_by_side
from benchmarks.prepare import tiktoken_file
from k3train import load_config
from k3train.data.loader import Loader
from k3train.data.state import DataState
from tests.support.corpora import prepare, sentences, write_jsonl

_TOKENS = 4 << 20


def read(sources: str, seq_len: int) -> None:
    """Reads `_TOKENS` tokens as data-parallel rank 300 of 512."""
    rows = (1 << 17) // seq_len
    settings = [
        f"data.sources=[{sources}]",
        f"data.seq_len={seq_len}",
        f"train.global_batch={512 * rows}",
        "train.steps=99",
    ]
    with closing(Loader(load_config("tiny", settings), DataState(), 0, 300, 512)) as loader:
        for step in range(1, _TOKENS // (rows * seq_len) + 1):
            loader.batch(step).hash_terms(0)


def main(folder: Path) -> None:
    tokenizer = tiktoken_file(folder, {bytes([byte]): 100000 + byte for byte in range(256)})
    for name in "ab":
        prepare(write_jsonl(folder / f"{name}.jsonl", sentences(1000, ord(name), 400) * 32), folder / name, tokenizer)
    array = zarr.open_array(folder / "a/part-00000-00000/tokens", mode="r")

    def through_zarr(seq_len: int) -> None:
        for start in np.random.default_rng(0).integers(0, array.shape[0] - seq_len, 100).tolist():
            array[start : start + seq_len]

    for seq_len in (512, 2048, 8192):
        ours, theirs = side_by_side(partial(read, f"{folder}/a,{folder}/b", seq_len), partial(through_zarr, seq_len))
        rate = _TOKENS / ours
        report(
            f"sequences of {seq_len}",
            f"{rate / 1e6:.1f}M tokens/s, {rate * theirs / (100 * seq_len):.0f} times zarr's",
            "5M",
        )
