"""Generates on a running vLLM server, for ``k3 generate --engine``. It changes nothing on the server."""

from __future__ import annotations

import os
import re
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from k3train.checkpoint.store.export_record import ExportRecord
from k3train.checkpoint.store.tiers import Checkpoint
from k3train.config.engine import EngineConfig, server_url
from k3train.config.loader import from_dict
from k3train.data.dataset import MediaItem
from k3train.data.prepare.encode import Encoded
from k3train.errors import InputError, K3Error
from k3train.orchestrator.pretrained_source import PretrainedSource
from k3train.posttrain.engines.check import Server, check_key, inspect_server
from k3train.posttrain.engines.client import EngineClient, EngineError
from k3train.posttrain.engines.protocol import GenerateReply, GenerateRequest
from k3train.storage import locate

_FIRST_VERSION = "default"  # vLLM's label for the weights with which it started.
_START_TIME = re.compile(r"^process_start_time_seconds(?:\{.*\})? ([\d.e+]+)$", re.MULTILINE)
_START_TIME_ERROR_SECONDS = 2.0


class ServedModel:
    """The server at `url`, which must have the weights of `source`. The user called those `name`."""

    def __init__(self, url: str, source: PretrainedSource, name: str) -> None:
        try:
            self._url = server_url(url, "--engine")
        except ValueError as error:
            raise InputError(str(error)) from None
        self._source = source
        self._name = name
        self._state = source.checkpoint.state() if source.checkpoint else {}
        self._settings = from_dict(self._state["config"]).rl.engine if self._state else EngineConfig()

    def generate(self, prompt: Encoded, sampling: dict[str, Any]) -> GenerateReply:
        """Continues `prompt`. `sampling` has the arguments of `Generator.add`."""
        images = [(position, item) for position, item in prompt.items if isinstance(item, MediaItem)]
        if any(item.grid[0] > 1 for _, item in images):
            raise InputError("vLLM's K3 takes no video. Leave out the video, or --engine.")
        variable = self._settings.key_variable
        key = os.environ.get(variable, "").strip()
        check_key(key, variable)
        with closing(EngineClient(key, self._settings.timeout_seconds)) as client:
            try:
                server = inspect_server(client, self._url, variable)
                request = GenerateRequest(
                    tokens=prompt.tokens.tolist(),
                    max_tokens=sampling["max_new_tokens"],
                    images=images,
                    model=self._model_name(client, server),
                    **{name: sampling[name] for name in ("temperature", "seed", "stop_ids", "top_k", "top_p")},
                )
                reply = client.generate(self._url, request).result()
            except EngineError as error:
                kind = InputError if error.status == 400 else K3Error
                raise kind(f"the engine at {self._url} failed: {error}") from None
        if reply.finish == "abort" or any(span.version != server.status.version for span in reply.versions):
            raise K3Error(f"the engine at {self._url} was paused or given other weights during the reply. Try again.")
        return reply

    def _model_name(self, client: EngineClient, server: Server) -> str | None:
        """Returns the adapter to ask for, if any. Raises `InputError` unless the server has the source's weights."""
        version = server.status.version
        if version == self._state.get("engine_version"):  # The run itself has sent them.
            return version if self._source.lora else None  # It names an adapter after its version.
        folder = Path(str(server.models[0].get("root")))
        if version != _FIRST_VERSION:
            served = f"the weights that a run has sent it ({version})"
        elif not self._is_source(folder):
            served = str(folder)
        elif self._changed_since_start(client, folder):
            served = f"an earlier content of {folder}"
        else:
            return None
        export = "Export it with k3 checkpoint export, and serve that" if self._state else "Serve that folder"
        raise InputError(f"the engine at {self._url} has {served}, and not the weights of {self._name}. {export}.")

    def _is_source(self, folder: Path) -> bool:
        """Returns whether `folder` is the source itself, or an export of its checkpoint."""
        if self._source.checkpoint:
            return self._is_export_of(folder, self._source.checkpoint)
        with suppress(OSError):
            return folder.samefile(self._source.path)
        return False

    def _is_export_of(self, folder: Path, checkpoint: Checkpoint) -> bool:
        with suppress(InputError, OSError):
            found = ExportRecord.read(locate(folder))
            wanted = ExportRecord.of(checkpoint, self._state, from_dict(self._state["config"]), found.weights)
            return all(
                getattr(found, key) == getattr(wanted, key) for key in ("run_dir", "run_id", "step", "rollbacks")
            )
        return False

    def _changed_since_start(self, client: EngineClient, folder: Path) -> bool:
        started = _START_TIME.search(str(client.call(self._url, "GET", "/metrics").result()))
        written = max((file.stat().st_mtime for file in folder.glob("*.safetensors")), default=0.0)
        return bool(started and written > float(started[1]) + _START_TIME_ERROR_SECONDS)
