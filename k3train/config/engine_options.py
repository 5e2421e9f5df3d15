"""Reads ``rl.engine.command`` and ``rl.engine.options``, the user's part of vLLM's command line.

No error from here quotes a value, since it may be a secret.
"""

from __future__ import annotations

import os
import re
import shlex
from typing import Any

from k3train.config.secrets import assigned_secret

_ADDRESS = "the job chooses the address"
_NODES = "use rl.engine.nodes"
_SECRET = "it would be saved with the run, and any user can read a command line"
# vLLM's options that k3train has to control, and why.
_RESERVED = {
    "api-key": "each job draws a key of its own",
    "hf-token": _SECRET,
    **dict.fromkeys(("host", "port", "uds", "grpc", "grpc-port", "root-path", "ssl-keyfile", "ssl-certfile"), _ADDRESS),
    **dict.fromkeys(("nnodes", "node-rank", "master-addr", "master-port", "headless"), _NODES),
    **dict.fromkeys(("tensor-parallel-size", "tp"), "use rl.engine.tp"),
    **dict.fromkeys(("pipeline-parallel-size", "pp"), "use rl.engine.pp"),
    **dict.fromkeys(("data-parallel-size", "dp"), "it is a replica's GPUs over rl.engine.tp and rl.engine.pp"),
    "api-server-count": "one process has to know the version of the weights",
    "config": "its options would not be checked",
    "disable-log-stats": "rollouts are spread by the statistics",
    "logprobs-mode": "training needs log-probabilities after temperature",
    "max-model-len": "it follows from data.seq_len",
    "model": "the engines get the trainer's weights",
}


def command_words(value: Any) -> list[str]:
    """Returns the words of ``rl.engine.command``. A program's relative path becomes absolute, for a later resume."""
    words = _words(value, "rl.engine.command")
    if not words:
        raise ValueError("rl.engine.command is empty. Name the program vllm, such as /opt/vllm/bin/vllm")
    if words[-1] == "serve" or "--api-key" in (word.partition("=")[0] for word in words):
        raise ValueError("rl.engine.command stands for the word vllm alone: serve, the key and options are added")
    if re.match(r"\w+=", words[0]):
        raise ValueError("rl.engine.command is not run by a shell. To set a variable, begin it with env")
    program = os.path.abspath(os.path.expanduser(words[0])) if "/" in words[0] else words[0]
    return [program, *words[1:]]


def option_words(value: Any) -> list[str]:
    """Returns the words of ``rl.engine.options``: a line, a list of words, or a mapping from names to values."""
    if isinstance(value, dict):
        value = [_flag(str(name).lstrip("-"), setting) for name, setting in value.items()]
    words = [
        part
        for word in _words(value, "rl.engine.options")
        for part in (word.split(None, 1) if re.match(r"--[\w.-]+ ", word) else [word])
    ]
    if words and not words[0].startswith("-"):
        raise ValueError("rl.engine.options takes options of vllm serve, such as [--gpu-memory-utilization=0.9]")
    for word in (word for word in words if word.startswith("-")):
        name = word.lstrip("-").partition("=")[0].replace("_", "-")
        # vLLM takes any unambiguous beginning of an option's name.
        reserved = name if name in _RESERVED else next((key for key in _RESERVED if key.startswith(name)), None)
        if reserved:
            raise ValueError(f"rl.engine.options cannot have --{reserved}: {_RESERVED[reserved]}")
    return words


def _flag(name: str, value: Any) -> str:
    if isinstance(value, dict | list):
        raise ValueError(f"rl.engine.options needs the value of {name} as one text, such as JSON in quotes")
    switches = {"true": f"--{name}", "none": f"--{name}", "false": f"--no-{name}"}
    return switches.get(str(value).lower(), f"--{name}={value}")


def _words(value: Any, key: str) -> list[str]:
    if isinstance(value, str):
        try:
            value = shlex.split(value)
        except ValueError:
            raise ValueError(f"{key} has a quotation mark that is not closed") from None
    if not isinstance(value, list | tuple | None) or any(isinstance(word, dict | list | None) for word in value or ()):
        raise ValueError(f"{key} takes one line, or a list of words. Put JSON in quotes")
    words = [str(word) for word in value or ()]
    if not all(word.strip() and word.isprintable() for word in words):
        raise ValueError(f"{key} has a word that is empty, or not printable")
    if name := assigned_secret(" ".join(words)):
        raise ValueError(f"{key} sets {name}: {_SECRET}. Export it in your shell, which the engines inherit")
    return words
