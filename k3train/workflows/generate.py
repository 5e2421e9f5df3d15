"""``k3 generate``: loads a checkpoint or a Hugging Face folder, and generates from it in this process.

torch is imported only after the input has been checked, so that a mistake is reported at once.
"""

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
from k3train.data.chat.system_prompts import DEFAULT_WORDING, default_wording_warning, read_style
from k3train.data.detokenizer import StreamingDetokenizer
from k3train.data.manifest import ChatStyle
from k3train.data.prepare.encode import Encoded
from k3train.data.tokenizer import END_OF_MESSAGE, Tokenizer, load_tokenizer
from k3train.errors import InputError
from k3train.launch.common.compile_caches import use_local_caches
from k3train.launch.common.threads import set_default_threads
from k3train.monitoring.format import amount
from k3train.orchestrator.pretrained_source import PretrainedSource
from k3train.storage import locate

if TYPE_CHECKING:
    from k3train.model.generation.sequence import Generation
    from k3train.model.k3 import K3
    from k3train.posttrain.engines.protocol import GenerateReply

_BYTES_PER_PARAMETER = {"float64": 8, "float32": 4, "bfloat16": 2}


class ModelSource:
    """A model to generate from: a run, one of its checkpoints, or a Hugging Face folder.

    `dtype` and `qat` default to how the model was trained, and `draft_tokens` (the tokens that speculative decoding
    proposes at a time) to how its draft was tuned. The attribute `style` is the chat format in which it was tuned, or
    None. The weights are read only in `answer`, and not at all if the vLLM server at the URL `engine` has them.
    """

    def __init__(
        self,
        path: str,
        step: int | None,
        warn: Callable[[str], None],
        draft_tokens: int | None = None,
        *,
        device: str = "auto",
        dtype: str | None = None,
        qat: bool | None = None,
        engine: str | None = None,
    ) -> None:
        self._engine = engine
        self._path = path
        self._warn = warn
        self._device = device
        is_exported = (locate(path) / "config.json").is_file()
        if is_exported and step is not None:
            raise InputError(f"--step {step} applies to a run, and {path} is a model in the released layout")
        if is_exported:
            self._source = PretrainedSource.of_hf_folder(locate(path))
        else:
            self._source = PretrainedSource.of_checkpoint(choose(path, step))
        self._dtype = dtype or self._source.dtype
        self._qat = self._source.qat if qat is None else qat
        self.style = self._source.style
        if draft_tokens == 0:
            self._model_config = self._source.model
            self._draft_tokens = 0
        else:
            self._model_config, tuned_for = self._source.with_draft()
            self._draft_tokens = tuned_for if draft_tokens is None else draft_tokens
        if self._draft_tokens and not self._model_config.num_nextn_predict_layers:
            raise InputError(
                f"--draft-tokens {draft_tokens} needs a draft or an MTP layer, and {path} has neither. "
                "A run with draft.tune=true makes one."
            )
        if not self._draft_tokens and not is_exported:
            self._model_config = self._model_config.without_mtp

    def tokenizer(self, name: str | None, split_pattern: str | None) -> Tokenizer:
        """Loads the named tokenizer, or else the model's own. It must be the one with which the model was trained."""
        name = name or self._source.tokenizer_name()
        trained_with = self._source.trained_with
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
        """Returns the chat format to use, with the option texts of the file `wording` if one is given.

        A model that does not record a format is treated as the released K3, which thinks before it answers.
        """
        own = self.style or ChatStyle(DEFAULT_WORDING, thinking=True)
        return ChatStyle(read_style(locate(wording)).wording, own.thinking) if wording else own

    def answer(
        self,
        prompt: Prompt,
        tokenizer: Tokenizer,
        style: ChatStyle | None,
        sampling: dict[str, Any],
        show: Callable[[str, str], None],
    ) -> dict[str, Any]:
        """Generates a reply or a completion, and returns it as ``k3 generate --json`` prints it.

        With a `style` the prompt is a conversation, and otherwise plain text. `sampling` has arguments of
        `Generator.add`. `show` is called with a channel and its text as tokens come. The channels are think, response
        and call in a conversation, and text otherwise.
        """
        encoded = prompt.encode(tokenizer, style)
        stop_ids = [tokenizer.info.eos_id]
        self._check_prompt(encoded, tokenizer)
        if self._engine is None:
            self._check_fits(_free_memory(), "this machine")
        if style:
            stop_ids.append(tokenizer.special[END_OF_MESSAGE])
            warning = default_wording_warning(style.wording, encoded.chat.keys() & style.wording)
            if warning and not self.style:
                self._warn(warning)
        reply = ReplyParser(tokenizer, show, thinking=thinks(encoded))
        stream = StreamingDetokenizer(tokenizer)

        def on_token(token: int) -> None:
            if style:
                reply.add(token)
            elif token not in stop_ids:
                show("text", stream.add(token))

        generate = self._generate if self._engine is None else self._generate_on_engine
        sequence = generate(encoded, sampling | {"stop_ids": stop_ids}, on_token)
        tokens = sequence.tokens
        checkpoint = self._source.checkpoint
        stopped = bool(tokens) and tokens[-1] in stop_ids
        result = {
            "step": checkpoint.step if checkpoint else None,
            "text": tokenizer.decode(tokens[:-1] if stopped else tokens),
            "finish_reason": "stop" if stopped else "length",
            "prompt_tokens": encoded.tokens.tolist(),
            "tokens": tokens,
            "log_probs": sequence.log_probs,
            "accepted_length": getattr(sequence, "accepted_length", None),
        }
        if style:
            return result | {"message": reply.message()}
        show("text", stream.flush())
        return result

    def _check_prompt(self, prompt: Encoded, tokenizer: Tokenizer) -> None:
        model = self._model_config
        if not len(prompt.tokens):
            raise InputError("the prompt is empty, and the model needs at least one token to go on from")
        largest = int(prompt.tokens.max())
        if largest >= model.vocab_size:
            raise InputError(
                f"the prompt has token id {largest}, outside the model's vocabulary of {model.vocab_size}. "
                f"Is {tokenizer.info.name} its tokenizer?"
            )
        if prompt.items and not model.vision:
            raise InputError(f"{self._path} has no vision tower, so it cannot take an image")

    def _check_fits(self, free: int, where: str) -> None:
        """Raises `InputError` if the weights need more than the `free` bytes of the device named `where`."""
        counts = parameters(self._model_config)
        count = counts.total + counts.mtp
        needed = count * _BYTES_PER_PARAMETER[self._dtype]
        if needed > free:
            smaller_dtype = "--dtype bfloat16 would fit" if count * _BYTES_PER_PARAMETER["bfloat16"] <= free else None
            raise InputError(
                f"{self._path} has {amount(count)} parameters, which take {amount(needed, 'B')} in {self._dtype}, but "
                f"{where} has {amount(free, 'B')} free. k3 generate holds the whole model in one process: "
                f"{smaller_dtype or 'serve its export with vLLM, and add --engine URL'}."
            )

    def _generate_on_engine(
        self, prompt: Encoded, sampling: dict[str, Any], on_token: Callable[[int], None]
    ) -> GenerateReply:
        """Has the engine sample one sequence, and then calls `on_token` with each token."""
        from k3train.workflows.served_model import ServedModel

        reply = ServedModel(self._engine or "", self._source, self._path).generate(prompt, sampling)
        for token in reply.tokens:
            on_token(token)
        return reply

    def _generate(self, prompt: Encoded, sampling: dict[str, Any], on_token: Callable[[int], None]) -> Generation:
        """Loads the model and samples one sequence, calling `on_token` with each token."""
        if "torch" not in sys.modules:
            set_default_threads(self._model_config, 1)
        use_local_caches()  # torch has Triton kernels of its own.

        import torch

        from k3train.model.generation.generator import Generator

        generator = Generator(self._load(), draft_tokens=self._draft_tokens)
        media: dict[str, Any] = {}
        if items := [item for _, item in prompt.items]:
            patches = torch.from_numpy(np.concatenate([item.patches for item in items]))
            # Scales the pixels from 0..255 to -1..1.
            media = {"pixel_values": (patches / 255 - 0.5) / 0.5, "grid_thws": [item.grid for item in items]}
        sequence = generator.add(prompt.tokens.tolist(), **sampling, **media)
        while len(generator):
            shown = len(sequence.tokens)
            generator.step()
            for token, log_prob in zip(sequence.tokens[shown:], sequence.log_probs[shown:], strict=True):
                if math.isnan(log_prob):
                    raise InputError(
                        f"the logits of {self._path} are not finite: its weights hold NaN or have diverged"
                    )
                on_token(token)
        return sequence

    def _load(self) -> K3:
        """Builds the model, reads its weights, and moves it to the device."""
        import torch

        from k3train.checkpoint.reader import CheckpointReader
        from k3train.checkpoint.weights import AdaptedWeights, weights_of
        from k3train.model.hf.load_save import filled_model
        from k3train.model.hf.reader import HFReader

        name = self._device
        if name == "auto":
            name = "cuda" if torch.cuda.is_available() else "cpu"
        device = torch.device(name)
        if device.type == "cuda":
            visible = torch.cuda.device_count()
            if (device.index or 0) >= visible:
                raise InputError(f"--device {name}: torch {torch.__version__} sees {visible} CUDA GPUs")
            self._check_fits(torch.cuda.mem_get_info(device)[0], name)
        fill: Callable[[dict[str, Any]], None]
        if checkpoint := self._source.checkpoint:
            weights = weights_of(CheckpointReader(checkpoint))
            fill = weights.fill_unmerged if isinstance(weights, AdaptedWeights) else weights.fill
        else:
            fill = HFReader(self._source.files, self._model_config).fill
        dtype = getattr(torch, self._dtype)
        return filled_model(self._model_config, fill, dtype, qat=self._qat, lora=self._source.lora).to(device)


def _free_memory() -> int:
    """Returns the host's available bytes, capped by the cgroup limit of a Slurm job or a container."""
    free = psutil.virtual_memory().available
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            is_cgroup_v1 = controllers == "memory"
            root = "memory" if is_cgroup_v1 else ""
            limit = "memory.limit_in_bytes" if is_cgroup_v1 else "memory.max"
            for group in (Path(name), *Path(name).parents):
                with suppress(OSError, ValueError):
                    free = min(free, int(Path(f"/sys/fs/cgroup/{root}{group}", limit).read_text()))
    return free
