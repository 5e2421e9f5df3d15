"""The stand-in's HTTP routes, with vLLM 0.32's paths, bodies and conditions for having them."""

import asyncio
import base64
import importlib
import inspect
import io
import itertools
import os
import uuid

import numpy as np
import torch
from fastapi import FastAPI
from fastapi.responses import JSONResponse, PlainTextResponse, Response

from tests.support.vllm_stand_in.images import images_in

# vLLM's own key guards only these. Every other route obeys anyone.
GUARDED_PREFIXES = ("/v1", "/v2", "/inference", "/cohere")


def _error(status, message):
    kind = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}[status]
    return JSONResponse({"error": {"message": message, "type": kind, "param": None, "code": status}}, status)


def _is_on(variable):
    return os.environ.get(variable, "0").lower() in ("1", "true")


def _flag(request, name, default):
    return request.query_params.get(name, str(default)).lower() in ("1", "true")


class _KeyCheck:
    def __init__(self, app, keys):
        self._app = app
        self._headers = [f"Bearer {key}".encode() for key in keys]

    async def __call__(self, scope, receive, send):
        is_guarded = scope["type"] == "http" and scope["path"].startswith(GUARDED_PREFIXES)
        if is_guarded and dict(scope["headers"]).get(b"authorization") not in self._headers:
            return await JSONResponse({"error": "Unauthorized"}, 401)(scope, receive, send)
        return await self._app(scope, receive, send)


class Routes:
    def __init__(self, arguments, scheduler):
        self._arguments = arguments
        self._scheduler = scheduler
        self._names = arguments.served_model_name or [arguments.model]
        self._adapters = {}  # Each adapter's folder, by its name.

    def app(self):
        arguments = self._arguments
        scheduler = self._scheduler
        routes = {
            "GET /health": lambda _: Response(),
            "GET /version": lambda _: JSONResponse({"version": "0.32.0"}),
            "GET /metrics": self._metrics,
            "GET /v1/models": self._models,
        }
        if arguments.enable_scale_out or arguments.tokens_only:
            routes["POST /inference/v1/generate"] = self._generate
            routes["POST /inference/v1/abort_requests"] = self._abort_named
        if _is_on("VLLM_SERVER_DEV_MODE"):
            routes |= {
                "POST /pause": self._pause,
                "POST /resume": self._resume,
                "GET /is_paused": lambda _: JSONResponse({"is_paused": scheduler.pause_mode is not None}),
                "POST /abort_requests": self._abort,
                "POST /reset_prefix_cache": self._reset_prefix_cache,
                "POST /collective_rpc": self._collective_rpc,
                "POST /update_weight_version": self._update_weight_version,
                "GET /weight_info": lambda _: JSONResponse({"weight_version": scheduler.version}),
            }
        if _is_on("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
            routes["POST /v1/load_lora_adapter"] = self._load_adapter
            routes["POST /v1/unload_lora_adapter"] = self._unload_adapter
        app = FastAPI()
        for route, handler in routes.items():
            method, path = route.split()
            app.router.add_route(path, handler, [method])
        if keys := [key for key in arguments.api_key or [os.environ.get("VLLM_API_KEY")] if key]:
            app.add_middleware(_KeyCheck, keys=keys)
        for name in arguments.middleware:
            module, _, attribute = name.rpartition(".")
            middleware = getattr(importlib.import_module(module), attribute)
            if inspect.isclass(middleware):
                app.add_middleware(middleware)
            else:
                app.middleware("http")(middleware)
        return app

    def _refusal(self, body):
        """Returns the error for a request that vLLM would refuse, or None."""
        prompt = body.get("token_ids")
        longest = self._arguments.max_model_len
        if not prompt or "sampling_params" not in body:
            return _error(400, "token_ids and sampling_params are required")
        if body.get("model") and body["model"] not in [*self._names, *self._adapters]:
            return _error(404, f"The model `{body['model']}` does not exist.")
        if len(prompt) >= longest:
            return _error(
                400, f"The prompt (length {len(prompt)}) leaves no room in the maximum model length {longest}"
            )
        if min(prompt) < 0:  # Without a tokenizer vLLM checks no upper bound, and an id above it ends the server.
            return _error(400, "token_ids must not contain negative values")
        if body["sampling_params"].get("max_tokens") == 0:
            return _error(400, "max_tokens must be at least 1, got 0.")
        if unknown := [key for key in ("stream", "content_parts") if body.get(key)]:
            return _error(400, f"the stand-in does not implement {unknown[0]}")
        return None

    async def _generate(self, request):
        body = await request.json()
        if refusal := self._refusal(body):
            return refusal
        given_id = request.headers.get("X-Request-Id") or body.get("request_id") or uuid.uuid4().hex
        request_id = f"generate-tokens-{given_id}"
        prompt = body["token_ids"]
        adapter = self._adapters.get(body.get("model"))
        sequences = self._scheduler.submit(request_id, prompt, body["sampling_params"], adapter, body.get("cache_salt"))
        for sequence in sequences:
            sequence.images = images_in(body.get("features"))
        finished = asyncio.gather(*(each.done for each in sequences))
        disconnected = asyncio.ensure_future(request.receive())
        await asyncio.wait([finished, disconnected], return_when=asyncio.FIRST_COMPLETED)
        disconnected.cancel()
        if not finished.done():
            self._scheduler.abort({request_id})
        await finished
        generated = sum(len(each.tokens) for each in sequences)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": generated, "total_tokens": len(prompt) + generated}
        details = {"cached_tokens": sequences[0].cached_tokens}
        usage["prompt_tokens_details"] = details if self._arguments.enable_prompt_tokens_details else None
        choices = list(itertools.starmap(self._choice, enumerate(sequences)))
        model = body["model"] if adapter else self._names[0]
        return JSONResponse({"request_id": request_id, "model": model, "usage": usage, "choices": choices})

    def _choice(self, index, sequence):
        reason = sequence.done.result()
        spans = []
        for version, alike in itertools.groupby(sequence.versions):
            start = spans[-1]["end"] if spans else 0
            spans.append({"version": version, "start": start, "end": start + len(list(alike))})
        pairs = zip(sequence.tokens, sequence.log_probs, strict=True)
        content = [{"token_id": token, "logprob": max(log_prob, -9999.0)} for token, log_prob in pairs]
        return {
            "index": index,
            "finish_reason": reason,
            "stop_reason": sequence.tokens[-1] if reason == "stop" else None,
            "token_ids": sequence.tokens,
            "logprobs": None if sequence.params.get("logprobs") is None else {"content": content},
            "weight_versions": spans,
            "routed_experts": self._routed_experts(sequence),
        }

    def _routed_experts(self, sequence):
        """Returns the experts of every token but the last, as a ``.npy`` file in base64."""
        if not (self._arguments.enable_return_routed_experts and sequence.tokens and sequence.experts):
            return None
        experts = torch.cat(sequence.experts)[sequence.params.get("routed_experts_prompt_start", 0) :].numpy()
        stream = io.BytesIO()
        np.save(stream, experts.astype(np.uint8 if self._scheduler.config.num_experts <= 256 else np.uint16))
        return base64.b64encode(stream.getvalue()).decode()

    async def _abort_named(self, request):
        request_ids = (await request.json()).get("request_ids")
        if request_ids is None:
            return _error(400, "Missing 'request_ids' in request body")
        self._scheduler.abort(set(request_ids))
        return Response()

    async def _abort(self, request):
        request_ids = (await request.json()).get("request_ids")
        count = self._scheduler.abort(set(request_ids) if request_ids else None)
        return JSONResponse({"status": "aborted", "aborted": len(request_ids) if request_ids else count})

    async def _pause(self, request):
        await self._scheduler.pause(request.query_params.get("mode", "abort"), _flag(request, "clear_cache", True))
        return JSONResponse({"status": "paused"})

    async def _resume(self, _):
        self._scheduler.resume()
        return JSONResponse({"status": "resumed"})

    async def _reset_prefix_cache(self, request):
        preempt = _flag(request, "reset_running_requests", False)
        return JSONResponse({"success": self._scheduler.reset_prefix_cache(preempt)})

    async def _collective_rpc(self, request):
        body = await request.json()
        if body.get("method") != "reload_weights":
            return _error(500, f"Method {body.get('method')!r} is not implemented.")
        try:
            self._scheduler.reload(body.get("kwargs", {}).get("weights_path") or self._arguments.model)
        except Exception as error:
            return _error(500, f"Call to collective_rpc method failed: {error}")
        return JSONResponse({"results": [None]})

    async def _update_weight_version(self, request):
        version = (await request.json()).get("new_version")
        if not isinstance(version, str):
            return _error(400, "new_version: Input should be a valid string")
        self._scheduler.version = version
        return JSONResponse({"success": True, "new_version": version})

    async def _load_adapter(self, request):
        body = await request.json()
        name = body["lora_name"]
        if not self._arguments.enable_lora:
            return _error(500, "LoRA is not enabled. Use --enable-lora to enable LoRA.")
        if name in self._names or (name in self._adapters and not body.get("load_inplace")):
            return _error(400, f"The lora adapter '{name}' has already been loaded.")
        try:
            self._scheduler.load_adapter(body["lora_path"])
        except FileNotFoundError:
            return _error(404, f"Loading lora {name} failed: No adapter found for {body['lora_path']}")
        self._adapters[name] = body["lora_path"]
        self._scheduler.keep_adapters(self._adapters.values())
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    async def _unload_adapter(self, request):
        name = (await request.json())["lora_name"]
        if self._adapters.pop(name, None) is None:
            return _error(404, f"The lora adapter '{name}' cannot be found.")
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    async def _models(self, _):
        longest = self._arguments.max_model_len
        base = [{"id": name, "root": self._arguments.model, "max_model_len": longest} for name in self._names]
        adapters = [{"id": name, "root": folder, "parent": self._names[0]} for name, folder in self._adapters.items()]
        return JSONResponse({"object": "list", "data": base + adapters})

    async def _metrics(self, _):
        scheduler = self._scheduler
        values = {
            "num_requests_running": len(scheduler.running),
            "num_requests_waiting": len(scheduler.waiting),
            "kv_cache_usage_perc": scheduler.cache_usage,
            "prefix_cache_queries_total": scheduler.prefix_queries,
            "prefix_cache_hits_total": scheduler.prefix_hits,
            "prompt_tokens_total": scheduler.prefix_queries,
            "generation_tokens_total": scheduler.generated,
        }
        labels = f'engine="0",model_name="{self._names[0]}"'
        lines = [f"vllm:{name}{{{labels}}} {float(value)}\n" for name, value in values.items()]
        blocks = f'block_size="{self._arguments.block_size}",num_gpu_blocks="{self._arguments.num_gpu_blocks_override}"'
        return PlainTextResponse("".join(lines) + f'vllm:cache_config_info{{{blocks},engine="0"}} 1.0\n')
