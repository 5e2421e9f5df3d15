"""Generates from a run's checkpoint or a released folder, in this process. Torch is loaded once the input is sound."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil

from k3train.checkpoint.store.catalog import choose
from k3train.config.flops import parameters
from k3train.data.chat.parser import ReplyParser
from k3train.data.chat.prompts import Prompt, thinks
from k3train.data.chat.system_prompts import OUR_WORDING, own_wording_warning, read_style
from k3train.data.detokenizer import StreamingDetokenizer
from k3train.data.manifest import ChatStyle
from k3train.data.prepare.encode import Encoded
from k3train.data.tokenizer import END_OF_MESSAGE, Tokenizer, load_tokenizer
from k3train.errors import InputError
from k3train.launch.common.compile_caches import use_local_caches
from k3train.launch.common.threads import default_to_fitting_threads
from k3train.monitoring.format import amount
from k3train.orchestrator.pretrained_source import PretrainedSource
from k3train.storage import locate

if TYPE_CHECKING:
    from k3train.model.generation.sequence import Generation
    from k3train.model.k3 import K3

_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2}


class ModelSource:
    """`dtype`, `qat`, `style` and `device` start as the model was trained, and may be changed before `answer`."""

    def __init__(
        self, path: str, step: int | None, warn: Callable[[str], None], draft_tokens: int | None = None
    ) -> None:
        self._path = path
        self._warn = warn
        self.device = "auto"
        exported = (locate(path) / "config.json").is_file()
        if exported and step is not None:
            raise InputError(f"--step {step} applies to a run, and {path} is a model in the released layout")
        self._origin = origin = (
            PretrainedSource.of_release(locate(path))
            if exported
            else PretrainedSource.of_checkpoint(choose(path, step))
        )
        self.dtype = origin.dtype
        self.qat = origin.qat
        self.style = origin.style
        self._model, tuned = (origin.model, 0) if draft_tokens == 0 else origin.with_draft()
        self._draft_tokens = tuned if draft_tokens is None else draft_tokens
        if self._draft_tokens and not self._model.num_nextn_predict_layers:
            raise InputError(
                f"--draft-tokens {draft_tokens} needs a draft or an MTP layer, and {path} has neither. "
                "A run with draft.tune=true makes one."
            )
        if not (self._draft_tokens or exported):
            self._model = self._model.without_mtp

    def tokenizer(self, name: str | None, split_pattern: str | None) -> Tokenizer:
        name = name or self._origin.tokenizer_name()
        trained_with = self._origin.trained_with
        if name is None:
            raise InputError(f"{self._path} has no tokenizer beside it. Name one with --tokenizer, such as bytes.")
        tokenizer = load_tokenizer(name, split_pattern, stored=trained_with)
        if trained_with and trained_with.fingerprint != tokenizer.info.fingerprint:
            raise InputError(
                f"{self._path} was trained with the tokenizer {trained_with.name}, and {name} is another. "
                "Give the --tokenizer and --split-pattern with which its data was prepared."
            )
        return tokenizer

    def chat_style(self, wording: str | None) -> ChatStyle:
        """A model that has no style of its own is taken for the release."""
        own = self.style or ChatStyle(OUR_WORDING, thinking=True)
        return ChatStyle(read_style(locate(wording)).wording, own.thinking) if wording else own

    def answer(
        self,
        prompt: Prompt,
        tokenizer: Tokenizer,
        style: ChatStyle | None,
        sampling: dict[str, Any],
        show: Callable[[str, str], None],
    ) -> dict[str, Any]:
        """`show` gets each channel's text as it comes: think, response and call, or text if there is no `style`."""
        encoded = prompt.encode(tokenizer, style)
        stops = [tokenizer.info.eos_id]
        self._check(encoded, tokenizer)
        if style:
            stops.append(tokenizer.special[END_OF_MESSAGE])
            if not self.style and (warning := own_wording_warning(style.wording, encoded.chat.keys() & style.wording)):
                self._warn(f"warning: {warning}")
        reply = ReplyParser(tokenizer, show, thinking=thinks(encoded))
        stream = StreamingDetokenizer(tokenizer)

        def take(token: int) -> None:
            if style:
                reply.add(token)
            elif token not in stops:
                show("text", stream.add(token))

        sequence = self._generate(encoded, sampling | {"stop_ids": stops}, take)
        tokens = sequence.tokens
        checkpoint = self._origin.checkpoint
        stopped = bool(tokens) and tokens[-1] in stops
        result = {
            "step": checkpoint.step if checkpoint else None,
            "text": tokenizer.decode(tokens[: len(tokens) - stopped]),
            "finish_reason": "stop" if stopped else "length",
            "prompt_tokens": encoded.tokens.tolist(),
            "tokens": tokens,
            "log_probs": sequence.log_probs,
            "accepted_length": sequence.accepted_length,
        }
        if style:
            return result | {"message": reply.message()}
        show("text", stream.flush())
        return result

    def _check(self, prompt: Encoded, tokenizer: Tokenizer) -> None:
        model = self._model
        if not len(prompt.tokens):
            raise InputError("the prompt is empty, and the model needs at least one token to go on from")
        if (largest := int(prompt.tokens.max())) >= model.vocab_size:
            raise InputError(
                f"the prompt has token id {largest}, outside the model's vocabulary of {model.vocab_size}. "
                f"Is {tokenizer.info.name} its tokenizer?"
            )
        if prompt.items and not model.vision:
            raise InputError(f"{self._path} has no vision tower, so it cannot take a picture")
        self._check_fits(_free_memory(), "this machine")

    def _check_fits(self, free: int, where: str) -> None:
        counts = parameters(self._model)
        count = counts.total + counts.mtp
        if (needed := count * _BYTES[self.dtype]) > free:
            narrower = "--dtype bfloat16 would fit" if count * _BYTES["bfloat16"] <= free else None
            raise InputError(
                f"{self._path} has {amount(count)} parameters, which take {amount(needed, 'B')} in {self.dtype}, but "
                f"{where} has {amount(free, 'B')} free. k3 generate holds the whole model in one process: "
                f"{narrower or 'give its export to a serving engine instead'}."
            )

    def _generate(self, prompt: Encoded, sampling: dict[str, Any], take: Callable[[int], None]) -> Generation:
        if "torch" not in sys.modules:
            default_to_fitting_threads(self._model, 1)
        use_local_caches()  # torch has Triton kernels of its own.

        import torch

        from k3train.model.generation.generator import Generator

        generator = Generator(self._load(), draft_tokens=self._draft_tokens)
        pictures = dict[str, Any]()
        if items := [item for _, item in prompt.items]:
            patches = torch.from_numpy(np.concatenate([item.patches for item in items]))
            pictures = {"pixel_values": (patches / 255 - 0.5) / 0.5, "grid_thws": [item.grid for item in items]}
        sequence = generator.add(prompt.tokens.tolist(), **sampling, **pictures)
        while len(generator):
            shown = len(sequence.tokens)
            generator.step()
            for token, log_prob in zip(sequence.tokens[shown:], sequence.log_probs[shown:], strict=True):
                if math.isnan(log_prob):
                    raise InputError(
                        f"the logits of {self._path} are not finite: its weights hold NaN or have diverged"
                    )
                take(token)
        return sequence

    def _load(self) -> K3:
        import torch

        from k3train.checkpoint.export import MODEL_PREFIX
        from k3train.checkpoint.reader import CheckpointReader
        from k3train.model.hf.load_save import filled_model
        from k3train.model.hf.reader import HFReader

        name = self.device if self.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
        if (device := torch.device(name)).type == "cuda":
            if (device.index or 0) >= (visible := torch.cuda.device_count()):
                raise InputError(f"--device {name}: torch {torch.__version__} sees {visible} CUDA GPUs")
            self._check_fits(torch.cuda.mem_get_info(device)[0], name)
        if checkpoint := self._origin.checkpoint:
            reader = CheckpointReader(checkpoint)

            def fill(pieces: dict[str, Any]) -> None:
                reader.fill({MODEL_PREFIX + key: piece for key, piece in pieces.items()})

        read = fill if checkpoint else HFReader(self._origin.files, self._model).fill
        return filled_model(self._model, read, getattr(torch, self.dtype), qat=self.qat).to(device)


def _free_memory() -> int:
    """Within the limit of a Slurm job or a container, if there is one."""
    free = psutil.virtual_memory().available
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            root, limit = ("memory", "memory.limit_in_bytes") if controllers == "memory" else ("", "memory.max")
            for group in (Path(name), *Path(name).parents):
                with suppress(OSError, ValueError):
                    free = min(free, int(Path(f"/sys/fs/cgroup/{root}{group}", limit).read_text()))
    return free
