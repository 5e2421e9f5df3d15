"""An HTTPS gateway in front of the real S3 server, for the answers of other stores that it cannot give itself."""

import contextlib
import http.client
import http.server
import re
import ssl
import threading
from urllib.parse import urlsplit

from tests.support.services import CERTIFICATE, SECRET_KEY


class Gateway(http.server.ThreadingHTTPServer):
    """`refuse` gets each request's handler, and gives a status and a code for one that is not to be passed on."""

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Handler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(CERTIFICATE)
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.url = f"https://127.0.0.1:{self.server_port}"
        self.upstream = urlsplit(server.plain_endpoint).netloc
        self.refuse = lambda request: None
        self.expired_keys = set()
        self.passed = []  # The method and path of each request.

    def handle_error(self, *_):
        """Ranks are killed in the middle of their requests."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        key = re.search(r"Credential=([^/]+)", self.headers.get("Authorization", ""))
        if self.headers.get("Content-Encoding") == "aws-chunked":  # As GCS answers.
            while size := int(self.rfile.readline(), 16):
                self.rfile.read(size + 2)
            self.rfile.readline()
            return self.answer_error(403, "SignatureDoesNotMatch")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if key and key[1] in self.server.expired_keys:
            return self.answer_error(400, "ExpiredToken")
        if refusal := self.server.refuse(self):
            return self.answer_error(*refusal)
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            answer = upstream.getresponse()
            content = answer.read()
        self.server.passed.append((self.command, self.path))
        headers = {name: value for name, value in answer.getheaders() if name != "Transfer-Encoding"}
        self.answer(answer.status, {"Content-Length": len(content)} | headers, content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def answer_error(self, status, code):
        content = f"<Error><Code>{code}</Code><Message>The gateway refuses this.</Message></Error>".encode()
        self.answer(status, {"Content-Length": len(content)}, content)

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def gateway_to(server):
    with Gateway(server) as gateway:
        threading.Thread(target=gateway.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield gateway
        finally:
            gateway.shutdown()


def write_credentials(file, number):
    """Gives the access key, one of those that the server knows."""
    key = f"key-{number}"
    draft = file.with_suffix(".new")
    draft.write_text(f"[default]\naws_access_key_id = {key}\naws_secret_access_key = {SECRET_KEY}\n")
    draft.replace(file)
    return key


def use_credentials_file(file, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
