"""Checks the experts that an engine reports for ``rl.engine.replay_experts``."""

from __future__ import annotations

from concurrent.futures import wait
from contextlib import closing

import numpy as np

from k3train.config import Config, ModelConfig
from k3train.errors import InputError
from k3train.posttrain.engines.addresses import engine_key
from k3train.posttrain.engines.client import EngineClient
from k3train.posttrain.engines.protocol import GenerateReply, GenerateRequest

_TIMEOUT_SECONDS = 10.0


def checked_experts(url: str, request: GenerateRequest, reply: GenerateReply, model: ModelConfig) -> np.ndarray:
    """Returns the experts of a reply with tokens. Raises `InputError` if they are missing, or cannot be the model's."""
    experts = reply.experts
    otherwise = "or set rl.engine.replay_experts=false"
    if experts is None:
        raise InputError(
            f"the engine at {url} does not report its experts. Start it with --enable-return-routed-experts, "
            f"{otherwise}."
        )
    # vLLM has a row for every token that it has read, also from its prefix cache, and zeros for a dense layer.
    positions = len(request.tokens) + len(reply.tokens) - 1 - (request.experts_from or 0)
    shape = [positions, model.num_hidden_layers, model.num_experts_per_token]
    if list(experts.shape) != shape or experts.dtype.kind not in "iu":
        problem = f"{experts.dtype} {list(experts.shape)}, where the tokens and the model need integers {shape}"
    else:
        in_order = np.sort(experts[:, model.first_k_dense_replace :])
        if (in_order[..., 0] < 0).any() or (in_order[..., -1] >= model.num_experts).any():
            problem = f"ids outside model.num_experts={model.num_experts}"
        elif (in_order[..., 1:] == in_order[..., :-1]).any():
            problem = "one id twice for a token, as where a layer's kernel does not record them"
        else:
            return experts
    raise InputError(f"the engine at {url} reports its experts as {problem}. Serve the run's model, {otherwise}.")


def check_reports_experts(config: Config) -> None:
    """Has each of ``rl.engine.urls`` sample one token, and checks its experts. One that does not answer passes."""
    with closing(EngineClient(engine_key(config), _TIMEOUT_SECONDS)) as client:
        request = GenerateRequest([0, 1], max_tokens=1, experts_from=0)
        replies = {url: client.generate(url, request) for url in config.rl.engine.urls}
        answered = wait(replies.values(), _TIMEOUT_SECONDS).done
        for url, reply in replies.items():
            if reply in answered and not reply.exception() and reply.result().tokens:
                checked_experts(url, request, reply.result(), config.model)
