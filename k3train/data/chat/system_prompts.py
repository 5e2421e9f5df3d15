"""The wording of the option messages, and the file ``chat_style.json`` that stores it beside a model.

Option messages are the system messages by which tools, the thinking effort, ``tool_choice`` and ``response_format``
reach the model. The texts of the Kimi K3 release are not ours to ship, so a user supplies them in a file.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace

from k3train.data.manifest import ChatStyle
from k3train.errors import InputError, did_you_mean, some
from k3train.storage import StoragePath

STYLE_FILE = "chat_style.json"
_BODIES = "option_message_bodies"
_VERSION = 1
# {} stands for the effort level, or for JSON. A dataset and a run keep the wording that they were made with.
DEFAULT_WORDING = {
    "tool-declare": "Tools: {}",
    "tool-declare (mid-conversation)": "More tools: {}",
    "thinking-effort": "Effort: {}",
    "tool-choice required": "Call a tool in your next message.",
    "tool-choice none": "Call no tool in your next message.",
    "response-format json_object": "Answer with bare JSON.",
    "response-format json_schema": "Answer with bare JSON of this schema: {}",
}


def read_style(file: StoragePath) -> ChatStyle:
    """Reads a ``chat_style.json`` or a ``--wording`` file.

    A message that the file leaves out has the default wording. Like the release, a model thinks unless the file says
    otherwise.
    """
    if not file.is_file():
        raise InputError(f"{file} is not a file. It should be JSON with the messages' texts under {_BODIES}.")
    content = file.read_json()
    if content.get("chat_style_version", _VERSION) != _VERSION:
        raise InputError(f"{file} has a newer format than this k3train reads. Upgrade k3train.")
    bodies = content.get(_BODIES)
    if not isinstance(bodies, dict) or not bodies:
        raise InputError(f"{file} needs an object {_BODIES}, with a text for any of: {', '.join(DEFAULT_WORDING)}")
    for name, text in bodies.items():
        if name not in DEFAULT_WORDING:
            raise InputError(f"{file}: there is no option message {name!r}.{did_you_mean(name, DEFAULT_WORDING)}")
        if not isinstance(text, str) or text.count("{}") != DEFAULT_WORDING[name].count("{}"):
            wanted = "one {}, for its value" if "{}" in DEFAULT_WORDING[name] else "no {}"
            raise InputError(f"{file}: {name!r} must be a text with {wanted}")
    return ChatStyle(
        DEFAULT_WORDING | bodies, content.get("thinking") is not False, content.get("can_think") is not False
    )


def style_in_folder(folder: StoragePath) -> ChatStyle | None:
    """Returns the style in a model's folder. Only an export that was tuned on conversations has one."""
    return read_style(folder / STYLE_FILE) if (folder / STYLE_FILE).is_file() else None


def style_of_run(own: ChatStyle | None, model_files: StoragePath) -> ChatStyle | None:
    """Returns the chat style of a run's model: `own`, which is that of its data, or else the one in `model_files`.

    `model_files` is the folder of the model that the run began from. If that model could think, the run's model still
    can, even if its own data has no thinking.
    """
    earlier = style_in_folder(model_files)
    if own is None or own.can_think:
        return own or earlier
    # The Kimi K3 release can think, but has no ``chat_style.json``. It is recognized by its ``encoding_k3.py``.
    could_think = earlier.can_think if earlier else (model_files / "encoding_k3.py").is_file()
    return replace(own, can_think=could_think)


def style_bytes(style: ChatStyle) -> bytes:
    """Returns the contents of a ``chat_style.json``, which `read_style` reads."""
    content = {"chat_style_version": _VERSION, "thinking": style.thinking, _BODIES: style.wording}
    if not style.can_think:
        content["can_think"] = False
    return json.dumps(content, indent=1).encode() + b"\n"


def default_wording_warning(wording: Mapping[str, str], used: Iterable[str]) -> str | None:
    """Returns a warning if any of the `used` option messages has k3train's default wording."""
    ours = [name for name in sorted(used) if wording[name] == DEFAULT_WORDING[name]]
    if not ours:
        return None
    return (
        f"the option messages ({some(ours, 3)}) are in k3train's wording, not in the one that Kimi K3 was trained "
        "and is served with. For the released weights, prepare or prompt with --wording FILE"
    )
