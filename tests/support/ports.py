"""What a test's own processes listen on, and bad input for those ports."""

import contextlib
import json
import os
import socket
import struct

import psutil

# What torch's TCPStore takes for a valid client that asks for the number of keys.
_TCPSTORE_REQUEST = struct.pack("=BIB", 0, 0x3C85F7CE, 7)
BAD_INPUT = [
    b"[" * 2000 + b"\n",
    b'{"a":' * 100000 + b"\n",
    b"[1]\n",
    b"null\n",
    json.dumps({"type": "Hello", "name": [], "token": {}}).encode() + b"\n",
    '{"type": "Hello", "name": "a", "token": "é\u2603"}\n'.encode(),
    b'{"type": "StopSignal", "number": 15}\n',
    b"\xff\xfe\x00\n",
    b"x" * (4 << 20),
    b"GET /step-00000001/rank-00000.safetensors HTTP/1.1\r\nRange: bytes=0-9\r\n\r\n",
    b"PUT /step-00000001/rank-00000.safetensors HTTP/1.1\r\nContent-Length: 1\r\n\r\nx",
    _TCPSTORE_REQUEST,
    b"k3train1" + os.urandom(48),
    b"k3train1",
]


def listeners(root, with_children=True):
    """The addresses and ports on which the process `root` and its descendants listen."""
    process = psutil.Process(root)
    found = set()
    for member in [process, *(process.children(recursive=True) if with_children else ())]:
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= {tuple(each.laddr) for each in member.net_connections() if each.status == "LISTEN"}
    return sorted(found)


def reply_to(endpoint, data):
    """Sends `data`, and returns all that the server sends before it closes."""
    reply = b""
    with socket.create_connection(endpoint, 30) as connection, contextlib.suppress(ConnectionError):
        connection.sendall(data)
        with contextlib.suppress(OSError):  # It may have closed already.
            connection.shutdown(socket.SHUT_WR)
        while block := connection.recv(1 << 16):
            reply += block
    return reply


@contextlib.contextmanager
def idle_connections(endpoint, count):
    """Holds `count` connections open. Half of them send nothing, and half the start of a greeting."""
    with contextlib.ExitStack() as stack:
        for number in range(count):
            connection = stack.enter_context(socket.create_connection(endpoint, 30))
            if number % 2:
                connection.sendall(b"k3")
        yield
