"""The ``rl.engine`` section. Its URLs are saved with the run, so the key comes from an environment variable."""

from __future__ import annotations

import re
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, model_validator

from k3train.config.engine_options import command_words, option_words
from k3train.config.fields import Count, Line, Positive, PositiveReal, Section, Share, listed

_KEY_FIX = "Export the key, and give rl.engine.key_variable the name of its variable"


class EngineConfig(Section):
    """The vLLM servers that sample in place of the trainer. URLs alone are short for ``{urls: URLS}``."""

    urls: Annotated[tuple[str, ...], BeforeValidator(listed)] = ()
    """The running vLLM servers that [do the sampling](engines.md), such as `http://host:8000`: one for each replica."""
    key_variable: Line = "VLLM_API_KEY"
    """The environment variable that holds their key."""
    replicas: Count = 0
    """In place of `urls`: how many servers [the job starts itself](engine-servers.md), and keeps alive."""
    nodes: Positive = 1
    """The nodes of one replica. `k3 submit` asks for them beside `slurm.nodes`."""
    tp: Positive | None = None
    """vLLM's tensor parallelism. By default a node's GPUs, and 1 under `k3 train`. The rest of a replica's GPUs are
    data-parallel, and share the experts.
    """
    pp: Positive = 1
    """vLLM's pipeline parallelism."""
    command: tuple[str, ...] = ("vllm",)
    """What stands for `vllm`, such as `/opt/vllm/bin/vllm` or `apptainer exec --nv vllm.sif vllm`."""
    options: tuple[str, ...] = ()
    """More options of `vllm serve`, such as `[--gpu-memory-utilization=0.9]`. They are saved with the run."""
    max_staleness: Count | None = None
    """No token is trained on more than this many updates after it was sampled. From 1, sampling runs on while the
    trainer steps. By default it does not, and a partial rollout may grow to any age.
    """
    replay_experts: bool = False
    """Trains each token [with the experts that the engine chose](engines.md#replaying-the-experts) for it."""
    max_patches: Positive = 65536
    """A prompt's image with more patches is shrunk. Four patches make one token."""
    max_rollouts: Positive = 256
    """The most rollouts that one replica has at a time, from all ranks together."""
    max_cache_use: Annotated[Share, Field(gt=0)] = 0.9
    """A replica gets no new rollouts while it uses more than this share of its KV cache."""
    timeout_seconds: PositiveReal = 120.0
    """A replica counts as down once it has not answered, or has had requests and made no progress, for this long."""
    wait_seconds: PositiveReal = 1800.0
    """The attempt fails once no replica has been up for this long. It has to cover an engine's start."""
    weights_dir: Line | None = None
    """Where the ranks write [new weights](engines.md#new-weights) for the engines, which must see it at the same path.
    By default it is in `run.dir`.
    """
    probe_tolerance: PositiveReal | None = None
    """The largest mean difference in log-probability that [the probe](engines.md#the-probe) allows between a replica
    and the trainer. By default it follows from the precision.
    """

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, value: Any) -> Any:
        """Expands the short form and checks the URLs. It validates the section, since a field's error quotes them."""
        if not isinstance(value, dict | cls):
            value = {"urls": value}
        if not isinstance(value, dict):
            return value
        name = value.get("key_variable")
        if isinstance(name, str) and not re.fullmatch(r"[A-Z_][A-Z\d_]*", name):
            raise ValueError(f"rl.engine.key_variable is not the name of a variable, in capitals. {_KEY_FIX}")
        if isinstance(folder := value.get("weights_dir"), str) and not folder.startswith("/"):
            raise ValueError("rl.engine.weights_dir must be an absolute path on a file system that the engines share")
        readers = {"command": command_words, "options": option_words}
        value = value | {key: read(value[key]) for key, read in readers.items() if key in value}
        if "urls" not in value:
            return value
        urls = [server_url(url, "rl.engine.urls") for url in listed(value["urls"])]
        if repeated := next((url for url in urls if urls.count(url) > 1), None):
            raise ValueError(f"rl.engine.urls has {repeated} twice")
        return value | {"urls": urls}

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.urls and self.replicas:
            raise ValueError(
                f"rl.engine.replicas={self.replicas} starts servers, and rl.engine.urls names running ones. "
                "Set rl.engine.replicas=0, or rl.engine.urls=[]"
            )
        return self

    @property
    def enabled(self) -> bool:
        """Whether engines do the sampling."""
        return bool(self.urls or self.replicas)


def server_url(url: Any, name: str) -> str:
    """Returns a server's URL without a final ``/v1``. Raises `ValueError`, naming the setting `name`, for a bad one."""
    try:
        parts = urlsplit(url if isinstance(url, str) else "")
        is_url = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_url = False
    if not (is_url and url.isprintable() and not re.search(r"[ ,]", url)):
        raise ValueError(f"{name} takes http:// or https:// URLs, such as [http://host1:8000, http://host2:8000]")
    if re.search("[@?#]", url):
        raise ValueError(f"{name} has a user name, a password or a query, which would be saved or logged. {_KEY_FIX}")
    return url.rstrip("/").removesuffix("/v1")
