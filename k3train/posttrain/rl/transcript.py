"""Converts between an episode's messages and its tokens. What the model wrote is never tokenized again."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import orjson
from cachetools import LRUCache

from k3train.config import Config
from k3train.data.chat.parser import ReplyParser
from k3train.data.chat.system_prompts import DEFAULT_WORDING
from k3train.data.chat.template import Conversation
from k3train.data.dataset import MediaItem
from k3train.data.manifest import ChatStyle, TokenizerInfo
from k3train.data.prepare.encode import DatasetKind, Encoded, Encoder
from k3train.data.prepare.parsing.conversations import read_conversation
from k3train.data.prepare.parsing.tracking import TrackedObject
from k3train.data.prepare.records import BrokenRecord, Media, ParseOptions, check_encoding
from k3train.data.tokenizer import END_OF_MESSAGE, Tokenizer, load_tokenizer
from k3train.errors import InputError
from k3train.orchestrator.pretrained_source import read_held_pretrained
from k3train.posttrain.environments.protocol import EnvironmentFault, Message, ResetResult, all_calls
from k3train.storage import StoragePath, locate

_KEPT_PROMPTS = 16  # Of those with images. The answers to a prompt begin together, and share its patches.


class EncodedPrompt(NamedTuple):
    """A problem's prompt, up to where the model's first turn begins."""

    text: str | list[Message]  # For the judge and for people. It has "<image>" in place of each image.
    ids: list[int]
    images: Sequence[tuple[int, MediaItem]] = ()  # Each with the index of its first placeholder token.


class TurnParser:
    """Parses one reply of the model as its tokens come. Parsing a long reply at its end would stall every rank."""

    def __init__(self, tokenizer: Tokenizer, effort: str | None) -> None:
        self.reply = ReplyParser(tokenizer, lambda *_: None, thinking=effort is not None)
        self.length = 0  # The tokens so far.
        self.thought = 0  # Those of them that were thinking.

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self.reply.is_thinking:
                self.thought += 1
            self.reply.add(token)
        self.length += len(tokens)


class Transcript:
    """A run's tokenizer and chat style. An invalid message from an environment raises `EnvironmentFault`."""

    def __init__(self, tokenizer: Tokenizer, style: ChatStyle | None) -> None:
        self.tokenizer = tokenizer
        self.style = style
        self._fields = ParseOptions("text", True, locate("."))
        self._with_images = LRUCache[bytes, EncodedPrompt](_KEPT_PROMPTS)
        self._plain_stops = {tokenizer.info.eos_id}
        self._chat_stops = self._plain_stops | {tokenizer.special.get(END_OF_MESSAGE, tokenizer.info.eos_id)}

    @classmethod
    def at_first(cls, config: Config) -> Transcript:
        """Builds the transcript of a run without a checkpoint, from ``rl.tokenizer`` and ``model.pretrained``."""
        try:
            source = read_held_pretrained(config, config.model.pretrained) if config.model.pretrained else None
        except InputError as error:
            raise InputError(f"model.pretrained: {error}") from None
        name = config.rl.tokenizer
        if name is None and source:
            name = source.tokenizer_name()
            if name is None:
                raise InputError(
                    f"model.pretrained={source.path} has no tokenizer beside it. Name one in rl.tokenizer."
                )
        try:
            tokenizer = load_tokenizer(name or "bytes", stored=source.trained_with if source else None)
        except InputError as error:
            raise InputError(str(error).replace("--tokenizer ", "rl.tokenizer=")) from None
        if source and source.trained_with and source.trained_with.fingerprint == tokenizer.info.fingerprint:
            tokenizer.info = replace(tokenizer.info, name=source.trained_with.name)
        return cls(tokenizer, source.style if source else None)

    @classmethod
    def resumed(cls, config: Config, state: dict[str, Any], files: StoragePath) -> Transcript:
        """Builds the transcript from a checkpoint's `state` and model `files`, so ``model.pretrained`` may be gone."""
        before = TokenizerInfo.from_json(state["tokenizer"])
        named = config.rl.tokenizer
        tokenizer = None
        # If ``rl.tokenizer`` is unchanged, the checkpoint's files are tried first, and the named tokenizer second.
        if named and named == state["config"]["rl"]["tokenizer"]:
            with suppress(InputError):  # The files are those of model.pretrained, if that had any.
                tokenizer = load_tokenizer(str(files), stored=before)
        if tokenizer is None or tokenizer.info.fingerprint != before.fingerprint:
            tokenizer = load_tokenizer(named or str(files), stored=before)
        if tokenizer.info.fingerprint != before.fingerprint:
            raise InputError(
                f"the checkpoint of step {state['step']} was trained with the tokenizer {before.name}, and "
                f"{tokenizer.info.name} is another. Leave rl.tokenizer as it was."
            )
        tokenizer.info = replace(tokenizer.info, name=before.name)
        return cls(tokenizer, before.chat)

    def stop_ids(self, *, chat: bool) -> set[int]:
        return self._chat_stops if chat else self._plain_stops

    def ends_turn(self, token: int, *, chat: bool) -> bool:
        return token in self.stop_ids(chat=chat)

    def encode_prompt(self, problem: ResetResult, effort: str | None, config: Config) -> EncodedPrompt:
        """Encodes a problem's prompt. One with images is refused unless the run of `config` can read them."""
        if isinstance(problem.prompt, str):
            if effort or problem.tools:
                raise EnvironmentFault("a prompt of plain text has no effort and no tools: those need messages")
            return EncodedPrompt(problem.prompt, self._encode_plain(problem.prompt))
        conversation = self._conversation(problem.prompt, problem.tools)
        if not any(isinstance(part, Media) for message in conversation.messages for part in message.content):
            return EncodedPrompt(problem.prompt, self._encode_chat(conversation, effort).tokens.tolist())
        if not config.rl.engine.enabled:
            raise EnvironmentFault("the prompt has an image, and only rl.engine can sample from one")
        if config.model.vision is None:
            raise EnvironmentFault("the prompt has an image, and the model has no vision tower (model.vision)")
        key = orjson.dumps([problem.prompt, problem.tools, effort])
        if key not in self._with_images:
            encoded = self._encode_chat(conversation, effort, max_patches=config.rl.engine.max_patches)
            images = [(position, item) for position, item in encoded.items if isinstance(item, MediaItem)]
            self._with_images[key] = EncodedPrompt(_as_text(problem.prompt), encoded.tokens.tolist(), images)
        return self._with_images[key]

    def decode_plain_reply(self, tokens: Sequence[int]) -> Message:
        """Returns the model's continuation of a plain-text prompt as a message, without its stop token."""
        text = tokens[:-1] if self.ends_turn(tokens[-1], chat=False) else tokens
        return {"role": "assistant", "content": self.tokenizer.decode(text)}

    def encode_between_turns(
        self, reply: Message, messages: list[Message], *, chat: bool, effort: str | None
    ) -> list[int]:
        """Returns the tokens from the end of `reply`, through the environment's `messages`, to the next reply."""
        if not chat:
            return self._encode_plain("".join(message["content"] for message in messages))
        # Tool results are rendered from the calls that they answer. So a stub of the reply is parsed, and then removed.
        calls = [call | {"function": {"name": call["function"]["name"] or "?"}} for call in all_calls(reply)]
        conversation = self._conversation([{"role": "assistant", "content": ".", "tool_calls": calls}, *messages], [])
        del conversation.messages[0]
        return self._encode_chat(conversation, effort, options=False).tokens.tolist()

    def _encode_plain(self, text: str) -> list[int]:
        try:
            check_encoding(text)
        except BrokenRecord as error:
            raise EnvironmentFault(str(error)) from None
        return self.tokenizer.encode([text])[0].tolist()

    def _conversation(self, messages: list[Message], tools: list[Message]) -> Conversation:
        try:
            return read_conversation(messages, {"tools": tools}, self._fields)
        except BrokenRecord as error:
            raise EnvironmentFault(str(error)) from None

    def _encode_chat(
        self, conversation: Conversation, effort: str | None, *, options: bool = True, max_patches: int = 0
    ) -> Encoded:
        """Encodes a conversation as a prompt.

        With `options`, it includes the message that declares the thinking effort. Later turns do not repeat that.
        """
        conversation.thinking = effort is not None
        conversation.effort = effort or "max"
        conversation.declares_options = options
        wording = self.style.wording if self.style else DEFAULT_WORDING
        try:
            return Encoder(self.tokenizer, max_patches, DatasetKind.CHAT, wording).prompt(conversation)
        except BrokenRecord as error:  # An image cannot be read.
            raise EnvironmentFault(str(error).replace("; see --no-images", "")) from None
        except UnicodeError as error:
            raise EnvironmentFault(f"a message is not valid text: {error}") from None


def _as_text(prompt: list[Message]) -> list[Message]:
    """Returns the messages with "<image>" in place of each image."""
    from k3train.posttrain.environments.problem_file import prompt_messages  # It is slow to import.

    messages = prompt_messages(prompt, TrackedObject({}), "prompt", locate("."))
    for message in messages:
        if isinstance(message["content"], list):
            message["content"] = "".join(part.get("text", "<image>") for part in message["content"])
    return messages
