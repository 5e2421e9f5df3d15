"""The messages of vLLM's token API, ``/inference/v1/generate``, and the figures that are read from its ``/metrics``."""

from __future__ import annotations

import base64
import io
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from k3train.data.dataset import MediaItem
from k3train.posttrain.engines.image_features import image_features

GENERATE_PATH = "/inference/v1/generate"
ABORT_PATH = "/inference/v1/abort_requests"
_ENGINE_ID_PREFIX = "generate-tokens-"  # The server puts it before a request's id, and an abort needs the result.
_NOT_FINITE = -9999.0  # What vLLM reports for a log-probability that is NaN or -inf.
_METRIC = re.compile(r"^vllm:(\w+)(?:\{.*\})? (\S+)$", re.MULTILINE)


@dataclass(frozen=True)
class GenerateRequest:
    """A request to continue `tokens`. Only `stop_ids` and `max_tokens` end it, whatever the server's defaults are."""

    tokens: Sequence[int]
    max_tokens: int
    temperature: float = 1.0
    seed: int | None = None
    stop_ids: Sequence[int] = ()
    top_k: int | None = None
    top_p: float = 1.0
    model: str | None = None  # The name of an adapter. None is the server's base model.
    experts_from: int | None = None  # The first position for which the reply is to have the chosen experts.
    images: Sequence[tuple[int, MediaItem]] = ()  # Each with the index in `tokens` of its first placeholder.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def body(self) -> dict[str, Any]:
        sampling = {
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_k": self.top_k or 0,
            "top_p": self.top_p,
            "seed": self.seed,
            "stop_token_ids": list(self.stop_ids),
            "ignore_eos": True,
            "logprobs": 0,  # Those of the sampled token alone.
            "detokenize": False,
        }
        if self.experts_from:
            sampling["routed_experts_prompt_start"] = self.experts_from
        body = {"request_id": self.id, "token_ids": list(self.tokens), "sampling_params": sampling}
        if self.model:
            body["model"] = self.model
        if self.images:
            body["features"] = image_features(self.images)
        return body


def abort_body(requests: Sequence[GenerateRequest]) -> dict[str, Any]:
    """Returns the message that ends these requests. Each then returns its tokens so far."""
    return {"request_ids": [_ENGINE_ID_PREFIX + request.id for request in requests]}


class VersionSpan(NamedTuple):
    """The new tokens from `start` up to `end` were sampled by the weights with the label `version`."""

    version: str
    start: int
    end: int


@dataclass(frozen=True)
class GenerateReply:
    """The new tokens of a request.

    `log_probs` are after temperature on a server with ``--logprobs-mode processed_logprobs``. `experts` is
    [positions, layers, experts for each token], from the request's `experts_from` to the last token but one.
    """

    tokens: list[int]
    log_probs: list[float]
    finish: str  # "stop", "length" or "abort".
    versions: list[VersionSpan]
    experts: np.ndarray | None

    @classmethod
    def parse(cls, body: Any, request: GenerateRequest) -> GenerateReply:
        """Reads a reply's JSON value. Raises `ValueError`, with the reason, for one that cannot be used."""
        try:
            (choice,) = body["choices"]
            tokens = [int(token) for token in choice["token_ids"] or ()]
            log_probs = [float(entry["logprob"]) for entry in (choice.get("logprobs") or {}).get("content") or ()]
            spans = choice.get("weight_versions") or ()
            versions = [VersionSpan(span["version"], span["start"], span["end"]) for span in spans]
            experts = None
            if request.experts_from is not None and choice.get("routed_experts"):
                experts = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])), allow_pickle=False)
            finish = str(choice["finish_reason"])
        except (ValueError, LookupError, TypeError, AttributeError, EOFError):
            raise ValueError("its reply is not that of vLLM's token API") from None
        if len(log_probs) != len(tokens):
            raise ValueError(f"its reply has {len(tokens)} tokens and {len(log_probs)} log-probabilities")
        if not all(value > _NOT_FINITE for value in log_probs):
            raise ValueError("its log-probabilities are not finite")
        if not tokens and finish != "abort":
            raise ValueError("its reply has no tokens")
        return cls(tokens, log_probs, finish, versions, experts)


class ReplicaStatus(NamedTuple):
    """What a replica says of itself."""

    version: str  # The label of its weights.
    cache_use: float  # The share of its KV cache that requests hold.
    requests: int  # Those that run or wait.
    progress: float | None  # The tokens that it has read and generated since its start, if it reports them.

    @classmethod
    def parse(cls, version: str, metrics: str) -> ReplicaStatus:
        """Reads Prometheus's text format. A server with data parallelism has several lines for each metric."""
        values: dict[str, list[float]] = {}
        for name, value in _METRIC.findall(metrics):
            values.setdefault(name, []).append(float(value))
        requests = values.get("num_requests_running", []) + values.get("num_requests_waiting", [])
        tokens = values.get("prompt_tokens_total", []) + values.get("generation_tokens_total", [])
        cache_use = max(values.get("kv_cache_usage_perc", [0.0]))
        return cls(version, cache_use, int(sum(requests)), sum(tokens) if tokens else None)
