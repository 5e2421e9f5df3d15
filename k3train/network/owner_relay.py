"""A port on loopback that passes its own user's connections on to a Unix socket, and closes those of other users."""

from __future__ import annotations

import os
import socket
import socketserver
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from k3train.network.addresses import LOOPBACK

_CONNECTIONS = Path("/proc/net/tcp")
_ESTABLISHED = "01"  # Only this TCP state counts, because a socket that has been closed is listed as root's.
_BLOCK = 1 << 16


class OwnerRelay(socketserver.ThreadingTCPServer):
    """Relays connections on a loopback `port` to the Unix socket `target`, if they come from this process's user.

    ``ssh -L`` connects as the user who logged in. Root is let in too, and so is everyone on a system other than Linux.
    """

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port: int, target: Path) -> None:
        super().__init__((LOOPBACK, port), _Handler)
        self.target = target

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return sys.platform != "linux" or _owner(client_address, request.getsockname()) in (os.geteuid(), 0)


def _owner(client: tuple[str, int], server: tuple[str, int]) -> int | None:
    """Returns the id of the user who owns the client's end of a connection on this machine."""
    wanted = [_as_listed(client), _as_listed(server), _ESTABLISHED]
    for line in _CONNECTIONS.read_text().splitlines():
        columns = line.split()
        if columns[1:4] == wanted:  # The local address, the remote address and the state. Column 7 is the uid.
            return int(columns[7])
    return None


def _as_listed(endpoint: tuple[str, int]) -> str:
    """Formats an address and port as ``/proc/net/tcp`` does."""
    return f"{int.from_bytes(socket.inet_aton(endpoint[0]), sys.byteorder):08X}:{endpoint[1]:04X}"


class _Handler(socketserver.BaseRequestHandler):
    server: OwnerRelay

    def handle(self) -> None:
        with suppress(OSError), socket.socket(socket.AF_UNIX) as target:
            target.connect(str(self.server.target))
            requests = threading.Thread(target=_copy, args=(self.request, target), daemon=True)
            requests.start()
            _copy(target, self.request)
            requests.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(_BLOCK):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
