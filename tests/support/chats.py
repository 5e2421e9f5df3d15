"""Builds chat messages, and spells out datasets of conversations as text that tests can compare."""

import itertools
import random

from k3train.data.tokenizer import load_tokenizer
from tests.support.corpora import prepare, write_jsonl

_SHORT = {"<|open|>": "‹", "<|close|>": "‹/", "<|sep|>": "›", "<|end_of_msg|>": "¶"}


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, arguments, id=None):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(content, id=None, **more):
    return {"role": "tool", "content": content, "tool_call_id": id, **more}


def spelled(tokens, trained=None):
    """Decodes byte tokens, with short signs for the chat format's special ids and «» around what is trained on."""
    tokenizer = load_tokenizer("bytes")
    text = ""
    marks = [False] * len(tokens) if trained is None else trained
    for mark, run in itertools.groupby(zip(map(int, tokens), marks, strict=True), lambda pair: pair[1]):
        pieces = itertools.groupby((token for token, _ in run), tokenizer.name_of)
        inner = "".join(
            _SHORT.get(name, name) * len(list(ids)) if name else bytes(ids).decode() for name, ids in pieces
        )
        text += f"«{inner}»" if mark else inner
    return text


def conversations(dataset):
    """Returns each conversation of a dataset as `spelled` writes it."""
    edges = itertools.pairwise(dataset.edges_from(0).tolist())
    return [spelled(dataset.tokens(*span), dataset.trained(*span)) for span in edges]


def numbered_chats(folder, count, seed=0, longest=200):
    """Prepares conversations that each say their own number, and have 93 to 93 + `longest` tokens."""
    generator = random.Random(seed)
    records = [
        {"messages": [user("?" * generator.randint(0, longest)), assistant(f"#{seed}{n:04d}")]} for n in range(count)
    ]
    return prepare(write_jsonl(folder / f"chats{seed}.jsonl", records), folder / f"chats{seed}")
