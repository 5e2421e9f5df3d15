"""``k3 generate``: samples from a model, and prints the tokens as they come."""

from __future__ import annotations

import math
import re
import sys
from enum import StrEnum
from typing import Annotated

import typer
from typer import Option

from k3train.cli.common import Json, Step, inform, print_json, warn
from k3train.errors import InputError
from k3train.text import decode_text

# The label that is printed before each channel (kind of part) of a chat reply. A plain completion's channel is "text".
_LABELS = {"think": "[thinking] ", "response": "[response] ", "call": "[tool call] "}


class Effort(StrEnum):
    """The values of ``--effort``."""

    low = "low"
    high = "high"
    max = "max"


class Precision(StrEnum):
    """The values of ``--dtype``."""

    float64 = "float64"
    float32 = "float32"
    bfloat16 = "bfloat16"


def generate(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A run, a checkpoint, or a Hugging Face folder.")],
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="Text to go on from, or a question. By default, stdin.")
    ] = None,
    prompt_option: Annotated[str | None, Option("--prompt", help="The same as PROMPT.")] = None,
    step: Step = None,
    chat: Annotated[
        bool | None, Option("--chat/--no-chat", help="Use K3's chat format. By default, if it was tuned in it.")
    ] = None,
    messages: Annotated[
        str | None, Option(metavar="FILE", help="A conversation in JSON, with any tools, to which it replies.")
    ] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    image: Annotated[
        list[str] | None,
        Option("--image", "--video", metavar="FILE", help="An image or a video, before the text or at <image>."),
    ] = None,
    think: Annotated[
        bool | None, Option("--think/--no-think", help="By default, as in most of what it was tuned on.")
    ] = None,
    effort: Annotated[Effort | None, Option(help="Think, with this effort.")] = None,
    wording: Annotated[str | None, Option(metavar="FILE", help="The texts of the option messages.")] = None,
    max_new_tokens: Annotated[int, Option("--max-new-tokens", "--max-tokens", min=1, help="Stop after these.")] = 512,
    temperature: Annotated[
        float | None, Option(min=0, help="0 takes the likeliest token. By default 0, or 1 with --top-k or --top-p.")
    ] = None,
    top_k: Annotated[int | None, Option(min=1, help="Draw from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Draw from the likeliest that have this much probability.")] = None,
    seed: Annotated[int, Option(help="The same seed draws the same tokens.")] = 0,
    qat: Annotated[
        bool | None, Option("--qat/--no-qat", help="Quantize the routed experts. By default, if the run did.")
    ] = None,
    draft_tokens: Annotated[
        int | None,
        Option(min=0, max=64, help="Verify this many drafted tokens at a time. By default, as the draft was tuned."),
    ] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[Precision | None, Option(help="By default, the run's or the folder's.")] = None,
    engine: Annotated[
        str | None, Option(metavar="URL", help="A vLLM server that has SOURCE's weights, and samples in its place.")
    ] = None,
    tokenizer: Annotated[str | None, Option(help="For a model that has none beside it.")] = None,
    split_pattern: Annotated[str | None, Option(help="For a tiktoken file. By default, K3's.")] = None,
    max_patches: Annotated[int, Option(min=4, max=65536, help="Shrink larger images to this many patches.")] = 65536,
    json: Json = False,
) -> None:
    """Continue a text, or reply in a conversation, token by token."""
    from k3train.data.chat.prompts import Prompt
    from k3train.workflows.generate import ModelSource

    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", device):
        raise InputError(f"--device {device} must be auto, cpu, cuda or cuda:N")
    if not (top_p is None or 0 < top_p <= 1) or not math.isfinite(temperature or 0):
        raise InputError("--top-p must be above 0 and at most 1, and --temperature must be finite")
    if prompt is not None and prompt_option is not None:
        raise InputError("give the prompt once: as PROMPT or with --prompt")
    if effort and think is False:
        raise InputError("--effort says how much to think, so it cannot go with --no-think")
    if engine is not None and (device != "auto" or dtype or qat is not None or draft_tokens is not None):
        raise InputError("--device, --dtype, --qat and --draft-tokens are for this process, not for --engine")
    model = ModelSource(source, step, warn, draft_tokens, device=device, dtype=dtype, qat=qat, engine=engine)
    text = prompt_option if prompt is None else prompt
    if text == "-" or (text is None and not (messages or image)):
        text = _read_stdin()
        if not text:
            raise InputError(f'there is no prompt. Give one, as in k3 generate {source} "Hello", or --messages FILE.')
    full_prompt = Prompt(text, image or (), messages, system, think, effort and effort.value, max_patches)
    if chat is False and (full_prompt.needs_chat or wording):
        raise InputError("--messages, --system, --think, --effort and --wording are for chat, not for --no-chat")
    if chat is None:
        # A model has a `style` if it was tuned in the chat format.
        chat = bool(model.style or full_prompt.needs_chat or wording)
    if temperature is None:
        temperature = 1.0 if top_k or top_p else 0.0
    sampling = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p or 1.0,
        "seed": seed,
    }
    printer = _StreamPrinter("" if chat else text or "")
    style = model.chat_style(wording) if chat else None
    show = (lambda *_: None) if json else printer.show
    result = model.answer(full_prompt, model.tokenizer(tokenizer, split_pattern), style, sampling, show)
    if json:
        print_json(result)
        return
    print(flush=True)
    if accepted := result["accepted_length"]:
        inform(f"accepted length {accepted:.2f}: the tokens for each pass of the model")
    if chat and result["finish_reason"] == "length":
        warn(f"the reply was cut at --max-new-tokens {max_new_tokens}")


def _read_stdin() -> str:
    """Returns piped text without its last newline. On a terminal it returns nothing, and does not wait for input."""
    if sys.stdin.isatty():
        return ""
    try:
        text = decode_text(sys.stdin.buffer.read())
    except UnicodeError:
        raise InputError("the prompt on stdin begins as UTF-16 text does, but is not valid UTF-16") from None
    return re.sub(r"\r?\n\Z", "", text)


class _StreamPrinter:
    """Prints generated text as it comes, with a label wherever the channel changes.

    A reply that has only a response gets no label. A plain completion is printed after its `prompt`.
    """

    def __init__(self, prompt: str) -> None:
        self._channel: str | None = None
        self._prompt = prompt

    def show(self, channel: str, text: str) -> None:
        from k3train.monitoring.format import printable

        if self._channel is None:
            text = (self._prompt if channel in ("text", "response") else _LABELS[channel]) + text
        elif channel != self._channel or channel == "call":
            text = f"\n{_LABELS[channel]}{text}"
        self._channel = channel
        print(printable(text), end="", flush=True)
