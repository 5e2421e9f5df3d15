"""The stand-in's engine: continuous batching, a prefix cache, pauses, weight versions and adapters.

As in vLLM, new weights do not empty the prefix cache: only a pause or a reset does.
"""

import asyncio
import math
import os
import random
from dataclasses import dataclass, field

import torch

from k3train.model.generation.sampling import Sampling, choose_tokens, distributions
from tests.support.vllm_stand_in.model import BatchedModel, load_served, new_cache, with_adapter

_ARRIVAL_SECONDS = 0.002  # A step waits while requests arrive this fast, since a pass costs as much for one as for all.
_MOST_PREFIXES = 4096


@dataclass(eq=False)
class Sequence:
    """One choice of a request. `params` are vLLM's sampling parameters, and `adapter` is an adapter's folder."""

    request_id: str
    prompt: list
    params: dict
    adapter: str | None
    salt: str | None
    done: asyncio.Future
    sampling: Sampling
    tokens: list = field(default_factory=list)
    log_probs: list = field(default_factory=list)
    versions: list = field(default_factory=list)  # The weights' version for each of `tokens`.
    experts: list = field(default_factory=list)  # [tokens, layers, k] for each chunk that has been read.
    cached_tokens: int = 0
    slot: object = None
    images: list = field(default_factory=list)

    def prefix_key(self, length):
        """Returns the prefix cache's key for the first `length` tokens. It knows an image only by its hash."""
        hashes = [image.hash for image in self.images if image.offset < length]
        return (self.adapter, self.salt, *hashes, *(self.prompt + self.tokens)[:length])


class Scheduler:
    def __init__(self, arguments):
        self._arguments = arguments
        self._step_seconds = float(os.environ.get("STAND_IN_STEP_SECONDS", "0"))
        self._base = load_served(arguments.model, arguments.dtype)
        self.config = self._base.config
        self._cache = new_cache(self._base)
        self._models = {None: BatchedModel(self._base, self._cache)}
        self._prefixes = {}
        self._wake = asyncio.Event()
        self._arrivals = 0
        self.version = "default"
        self.pause_mode = None
        self.waiting = []
        self.running = []
        self.prefix_queries = 0
        self.prefix_hits = 0
        self.generated = 0

    def submit(self, request_id, prompt, params, adapter, salt):
        """Queues a request, and returns a sequence for each of its choices."""
        room = self._arguments.max_model_len - len(prompt)
        seed = random.getrandbits(60) if params.get("seed") is None else params["seed"]
        sequences = []
        for index in range(params.get("n", 1)):
            sampling = Sampling(
                max_new_tokens=min(params.get("max_tokens") or room, room),
                temperature=params.get("temperature", 1.0),
                top_k=max(params.get("top_k", 0), 0) or None,
                top_p=params.get("top_p", 1.0),
                seed=seed + index,
                stop_ids=tuple(params.get("stop_token_ids") or ()),
            )
            done = asyncio.get_running_loop().create_future()
            sequences.append(Sequence(request_id, prompt, params, adapter, salt, done, sampling))
        self.waiting += sequences
        self._arrivals += 1
        self._wake.set()
        return sequences

    def abort(self, request_ids=None):
        """Ends the sequences of some requests, or of all, and returns their number."""
        ended = [each for each in self.waiting + self.running if request_ids is None or each.request_id in request_ids]
        self._finish(dict.fromkeys(ended, "abort"))
        return len(ended)

    async def pause(self, mode, clear_cache):
        self.pause_mode = mode
        if mode == "abort":
            self.abort()
        while mode == "wait" and self.running:
            await asyncio.sleep(0.01)
        if clear_cache:
            self.reset_prefix_cache(preempt=True)

    def resume(self):
        self.pause_mode = None
        self._wake.set()

    def reset_prefix_cache(self, preempt):
        """Empties the prefix cache, unless sequences are running and may not be preempted. Returns whether it did."""
        if self.running and not preempt:
            return False
        for sequence in self.running:
            self._cache.close(sequence.slot)
            sequence.slot = None
        self.waiting = self.running + self.waiting
        self.running = []
        self._prefixes.clear()
        return True

    def reload(self, folder):
        """Copies a folder's weights into the model, which keeps the dtype and the quantization that it started with."""
        dtype = str(self._base.lm_head.weight.dtype).removeprefix("torch.")
        self._base.load_state_dict(load_served(folder, dtype).state_dict())

    def load_adapter(self, folder):
        self._models[folder] = BatchedModel(with_adapter(self._base, folder), self._cache)

    def keep_adapters(self, folders):
        """Frees every adapter that is neither among `folders` nor in use."""
        kept = {None, *folders, *(each.adapter for each in self.waiting + self.running)}
        self._models = {folder: model for folder, model in self._models.items() if folder in kept}

    @property
    def cache_usage(self):
        return sum(map(self._blocks, self.running)) / self._arguments.num_gpu_blocks_override

    def _blocks(self, sequence):
        return math.ceil((len(sequence.prompt) + len(sequence.tokens)) / self._arguments.block_size)

    async def run(self):
        while True:
            while self._arrivals and len(self.waiting) < self._arguments.max_num_seqs:
                self._arrivals = 0
                await asyncio.sleep(_ARRIVAL_SECONDS)
            if self.pause_mode is None:
                self._admit()
            if self.running and self.pause_mode != "keep":
                for adapter in {each.adapter for each in self.running}:
                    self._step(self._models[adapter], [each for each in self.running if each.adapter == adapter])
                await asyncio.sleep(self._step_seconds)
            else:
                self._wake.clear()
                await self._wake.wait()

    def _admit(self):
        free = self._arguments.num_gpu_blocks_override - sum(map(self._blocks, self.running))
        while self.waiting and len(self.running) < self._arguments.max_num_seqs:
            free -= self._blocks(self.waiting[0])
            if free < 0 and self.running:
                return
            sequence = self.waiting.pop(0)
            self._open(sequence)
            self.running.append(sequence)

    def _open(self, sequence):
        """Gives a sequence a cache slot, which holds its longest prefix that the prefix cache has."""
        ids = sequence.prompt + sequence.tokens
        self.prefix_queries += len(ids)
        for length in range(self._last_boundary(ids), 0, -self._arguments.block_size):
            if found := self._prefixes.get(sequence.prefix_key(length)):
                sequence.slot = self._cache.restore(found[0], length)
                sequence.experts = list(found[1])
                sequence.cached_tokens = length
                self.prefix_hits += length
                return
        sequence.slot = self._cache.open()
        sequence.experts = []

    def _last_boundary(self, ids):
        """Returns the length of the whole blocks before the last of `ids`, or 0 without a prefix cache."""
        block = self._arguments.block_size
        return (len(ids) - 1) // block * block if self._arguments.enable_prefix_caching else 0

    def _step(self, model, sequences):
        chunks = {}
        for sequence in sequences:
            ids = sequence.prompt + sequence.tokens
            # KDA's state is known only where a chunk ends, so a prefill stops at its last block's end.
            boundary = self._last_boundary(ids)
            chunks[sequence.slot] = ids[sequence.slot.length : boundary if sequence.slot.length < boundary else None]
        outputs = model.read(chunks, {each.slot: each.images for each in sequences})
        for sequence in sequences:
            sequence.experts.append(outputs[sequence.slot][1])
            self._remember(sequence)
        ready = [each for each in sequences if each.slot.length == len(each.prompt) + len(each.tokens)]
        if ready:
            self._sample(ready, model.logits(torch.stack([outputs[each.slot][0][-1] for each in ready])))

    def _remember(self, sequence):
        length = sequence.slot.length
        if self._arguments.enable_prefix_caching and length % self._arguments.block_size == 0:
            key = sequence.prefix_key(length)
            self._prefixes[key] = (self._cache.read(sequence.slot), list(sequence.experts))
            if len(self._prefixes) > _MOST_PREFIXES:
                del self._prefixes[next(iter(self._prefixes))]

    def _sample(self, sequences, logits):
        settings = [each.sampling for each in sequences]
        tokens, log_probs = choose_tokens(logits, settings, [len(each.tokens) for each in sequences])
        rows = [row for row, each in enumerate(settings) if each.temperature]
        if rows and self._arguments.logprobs_mode == "processed_logprobs":
            probabilities = distributions(logits[rows], [settings[row] for row in rows])
            log_probs[rows] = probabilities.gather(1, tokens[rows, None])[:, 0].log()
        reasons = {}
        for sequence, token, log_prob in zip(sequences, tokens.tolist(), log_probs.tolist(), strict=True):
            sequence.tokens.append(token)
            sequence.log_probs.append(log_prob)
            sequence.versions.append(self.version)
            if token in sequence.sampling.stop_ids:
                reasons[sequence] = "stop"
            elif len(sequence.tokens) >= sequence.sampling.max_new_tokens:
                reasons[sequence] = "length"
        self.generated += len(sequences)
        self._finish(reasons)

    def _finish(self, reasons):
        if slots := [each.slot for each in reasons if each.slot]:
            self._cache.close(*slots)
        self.running = [each for each in self.running if each not in reasons]
        self.waiting = [each for each in self.waiting if each not in reasons]
        for sequence, reason in reasons.items():
            if not sequence.done.done():
                sequence.done.set_result(reason)
