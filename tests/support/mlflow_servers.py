"""A faulty proxy in front of an MLflow server, and a reader for a run's branches on that server."""

import contextlib
import http.client
import http.server
import math
import threading

import pytest

from k3train.monitoring.mlflow.client import connect

# For a test of many requests. The older server checks a password at each, which is slow.
older_server_is_slow = pytest.mark.parametrize(
    "any_mlflow_server", ["mlflow_server", pytest.param("old_mlflow_server", marks=pytest.mark.slow)], indirect=True
)


@contextlib.contextmanager
def relay(uri, host=None, loses=lambda count: False, largest=math.inf):
    """Yields the URL of a proxy for the server at `uri`.

    It sends `host` as the Host header, refuses a request of more than `largest` bytes, and drops the answer to each
    request for whose number `loses` is true, after the server has acted on it.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        def forward(self):
            upstream = http.client.HTTPConnection(uri.removeprefix("http://"))
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if len(body) > largest:
                return self.send_error(413)
            upstream.request(self.command, self.path, body, dict(self.headers) | ({"Host": host} if host else {}))
            answer = upstream.getresponse()
            server.count += 1
            content = answer.read()
            if not loses(server.count):
                self.send_response(answer.status)
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_POST = do_PUT = forward

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.count = 0
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def runs_of(uri, fake):
    """Returns the experiment's MLflow runs, oldest first, and a function that gives a run's chart of a key."""
    client = connect(uri)
    experiment = client.get_experiment_by_name(fake.config.mlflow.experiment).experiment_id
    found = sorted(client.search_runs([experiment]), key=lambda run: run.info.run_name)
    return found, lambda run, key: sorted((p.step, p.value) for p in client.get_metric_history(run.info.run_id, key))
