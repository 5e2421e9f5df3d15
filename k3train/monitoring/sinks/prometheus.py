"""The built-in sink that exposes the newest metrics to Prometheus."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from k3train.errors import InputError
from k3train.monitoring.sinks.base import MetricSink, RunInfo, require_extra

if TYPE_CHECKING:
    from wsgiref.simple_server import WSGIServer

    from prometheus_client import Metric

_DEFAULT_PORT = 9733
Port = Annotated[int, Field(ge=1, le=65535)]


class PrometheusSink(MetricSink):
    """Keeps the newest value of each metric as a gauge: ``loss/train`` is ``k3_loss_train{metric="loss/train"}``.

    It serves them over HTTP at `host` and `port`, by default on loopback. With `textfile` it writes that file for
    node-exporter's textfile collector instead, and listens only if `port` is given too.
    """

    def __init__(self, port: Port | None = None, host: str | None = None, textfile: str | None = None) -> None:
        require_extra("prometheus", "prometheus_client")
        if textfile and not textfile.endswith(".prom"):
            raise InputError("textfile must end in .prom, since node-exporter reads no other files")
        if textfile and host and not port:
            raise InputError("with textfile the sink does not listen, so host has no effect. Give port too, or no host")
        self._port = port if textfile else port or _DEFAULT_PORT
        self._host = host or "127.0.0.1"
        self._textfile = textfile
        self._server: WSGIServer | None = None
        self._step = 0
        self._newest: dict[str, float] = {}

    def start(self, run: RunInfo) -> None:
        from prometheus_client import CollectorRegistry, start_http_server

        self._run = run
        self._registry = CollectorRegistry()
        self._registry.register(self)
        if self._port:
            self._server, _ = start_http_server(self._port, self._host, self._registry)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._newest = self._newest | metrics  # A new dict, since the server's thread may be reading the old one.
        self._step = step

    def flush(self) -> None:
        from prometheus_client import write_to_textfile

        if self._textfile:
            write_to_textfile(str(self._run.dir / Path(self._textfile).expanduser()), self._registry)

    def close(self) -> None:
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    def collect(self) -> Iterable[Metric]:
        """Returns the gauges. prometheus_client calls this for each scrape."""
        from prometheus_client import Metric

        gauges: dict[str, Metric] = {}
        labels = {"run": self._run.name, "run_id": self._run.id}
        for metric, value in {"step": self._step, "rollbacks": self._run.branch, **self._newest}.items():
            # Two metrics can get the same name here. Their `metric` labels keep them apart.
            name = "k3_" + re.sub(r"[^a-zA-Z0-9]", "_", metric)
            gauge = gauges.setdefault(name, Metric(name, f"The newest {metric} of a k3train run", "gauge"))
            gauge.add_sample(name, labels | {"metric": metric}, value)
        return gauges.values()
