"""k3 data prepare on all cores, beside the tokenizer's own batch call on texts that are already in memory"""

from __future__ import annotations

import base64
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import tiktoken
import tokenizers

from benchmarks.measure import added_memory, report, side_by_side
from k3train.data.dataset import Dataset
from k3train.data.prepare.files.inputs import find_inputs
from k3train.data.prepare.prepare import Preparation, PrepareOptions
from k3train.data.sources import prepared
from k3train.data.tokenizer import K3_PATTERN, load_tokenizer
from k3train.storage import locate
from tests.support.corpora import documents, write_jsonl
from tests.support.ranks import on_ranks

_FOLDERS = itertools.count()


def tiktoken_file(folder: Path, ranks: dict[bytes, int]) -> Path:
    (folder / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), r) for t, r in ranks.items()))
    return folder / "tiktoken.model"


def preparing(corpus: Path, tokenizer: str) -> Callable[[], object]:
    """Returns a function that prepares the corpus into a new folder each time."""
    loaded = load_tokenizer(tokenizer)

    def run() -> None:
        out = locate(corpus.parent / f"out-{os.getpid()}-{next(_FOLDERS)}")
        Preparation(find_inputs([str(corpus)], out)[0], out, loaded, PrepareOptions()).run()

    return run


def memory(corpus: Path, tokenizer: str) -> int:
    return added_memory(preparing(corpus, tokenizer))


def main(folder: Path) -> None:
    library = "".join(documents(Dataset(prepared("builtin:python-stdlib"))))
    texts = [library[start : start + 4000] for start in range(0, len(library), 4000)] * 5
    corpus = write_jsonl(folder / "a.jsonl", texts)
    tenfold = write_jsonl(folder / "b.jsonl", texts * 10)
    megabytes = corpus.stat().st_size / 1e6

    # A byte-pair vocabulary of the common words and their prefixes, in both libraries' forms.
    words = [word for word, _ in Counter(re.findall(r" ?[A-Za-z]+| +", library)).most_common(12000)]
    merged = list(dict.fromkeys(word[:end] for word in words for end in range(2, len(word) + 1)))
    ranks = {bytes([byte]): byte for byte in range(256)} | {word.encode(): 256 + n for n, word in enumerate(merged)}
    encoding = tiktoken.Encoding("ours", pat_str=K3_PATTERN, mergeable_ranks=ranks, special_tokens={})
    definition = json.loads(load_tokenizer("bytes").files["tokenizer.json"])
    spelled = [word.replace(" ", "Ġ") for word in merged]
    definition["pre_tokenizer"]["use_regex"] = True
    definition["model"]["vocab"] |= {word: 256 + n for n, word in enumerate(spelled)}
    definition["model"]["merges"] = [[word[:-1], word[-1]] for word in spelled]
    (folder / "hf.json").write_text(json.dumps(definition))
    hugging_face = tokenizers.Tokenizer.from_file(str(folder / "hf.json"))
    encode_batch = (
        hugging_face.compile().encode_batch if hasattr(hugging_face, "compile") else hugging_face.encode_batch_fast
    )

    peers = {
        f"tiktoken {tiktoken.__version__}": (
            tiktoken_file(folder, ranks),
            partial(encoding.encode_ordinary_batch, texts, num_threads=os.cpu_count()),
        ),
        f"tokenizers {tokenizers.__version__}": (
            folder / "hf.json",
            lambda: [encoded.ids for encoded in encode_batch(texts)],
        ),
    }
    for name, (file, batch_call) in peers.items():
        ours, theirs = side_by_side(preparing(corpus, str(file)), batch_call)
        report(name, f"{megabytes / ours:.0f} MB/s, {theirs / ours:.0%} of its batch speed", "80%")
    small, large = (on_ranks(1, memory, path, str(folder / "hf.json"))[0] / 1e6 for path in (corpus, tenfold))
    report(
        f"memory added for {megabytes:.0f} MB and for {10 * megabytes:.0f} MB",
        f"{small:.0f} MB and {large:.0f} MB",
        "the same",
    )
