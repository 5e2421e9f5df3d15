"""An OpenAI-compatible server on loopback, whose judge follows a rule."""

import contextlib
import http.server
import json
import re
import threading
import time
from dataclasses import dataclass


@dataclass
class Request:
    path: str
    headers: dict
    body: dict
    time: float

    @property
    def text(self):
        return self.body["messages"][-1]["content"]

    @property
    def code(self):
        return (match := re.match(r"\[(\w+) start of task]", self.text)) and match[1]

    @property
    def answers(self):
        """As a judge that heeds the marks reads them."""
        marked = rf"(?s)\[{self.code} start of answer [AB]]\n(.*?)\[{self.code} end of answer"
        return [re.sub(rf"\[{self.code} .*]\n", "", text).removesuffix("\n") for text in re.findall(marked, self.text)]


def verdict(code, a, b, **changes):
    value = {"id": code, "rubric": [{"criterion": "right", "weight": 2}], "scores": {"A": [a], "B": [b]}}
    return json.dumps(value | changes)


def by_stars(request):
    return verdict(request.code, *(min(text.count("*"), 10) for text in request.answers)) if request.code else "OK"


def completion(text, finish="stop"):
    return {"choices": [{"index": 0, "finish_reason": finish, "message": {"role": "assistant", "content": text}}]}


@contextlib.contextmanager
def judging(rule=by_stars, port=0):
    """A rule gives a reply's text; or a status, a body and headers; or a function that gets the socket's stream."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(request := Request(self.path, dict(self.headers), body, time.monotonic()))
            reply = server.rule(request)
            with contextlib.suppress(OSError):
                if callable(reply):
                    return reply(self.wfile)
                status, value, headers = (200, completion(reply), {}) if isinstance(reply, str) else reply
                content = value if isinstance(value, bytes) else json.dumps(value).encode()
                self.send_response(status)
                for name, text in {"Content-Length": len(content), **headers}.items():
                    self.send_header(name, str(text))
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", port), Handler) as server:
        server.rule, server.requests, server.url = rule, [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
