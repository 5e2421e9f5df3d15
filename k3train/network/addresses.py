"""Chooses the one address of this machine on which a job listens."""

from __future__ import annotations

import ipaddress
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress

import psutil

from k3train.errors import InputError

LOOPBACK = "127.0.0.1"
INTERFACE = "K3_SOCKET_IFNAME"
# All nodes or ranks connect at once. The kernel caps this, whereas socket.SOMAXCONN is 128 in some builds of Python.
_BACKLOG = 65535
_ANY_PORT = 9  # Only for finding a route. Nothing is sent to it.


def listen(address: str) -> socket.socket:
    """Opens a free port on that address alone."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family, backlog=_BACKLOG)
    if hasattr(socket, "TCP_DEFER_ACCEPT"):  # A connection that has sent nothing stays in the kernel, for 5 s.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 5)
    return listener


def reachable_address(hosts: Sequence[str]) -> str:
    """Returns this machine's address on its route to the first of `hosts` that is not reached by loopback.

    Without one, it is the address of the first interface that is up. ``K3_SOCKET_IFNAME`` overrides both. Resolving the
    host's own name is not enough: Debian and Ubuntu resolve it to 127.0.1.1.
    """
    if wanted := os.environ.get(INTERFACE):
        return _address_of(wanted)
    for host in hosts:
        for address in _sources_towards(host):
            if _is_routable(address):
                return address
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return next((address for name, address in _interfaces() if name in up and _is_routable(address)), LOOPBACK)


def interface_of(address: str) -> str | None:
    """Returns the name of this machine's interface that has the address."""
    return next((name for name, own in _interfaces() if own == address), None)


def _address_of(interface: str) -> str:
    interfaces = _interfaces()
    for name, address in interfaces:
        if name == interface:
            return address
    names = ", ".join(sorted({name for name, _ in interfaces}))
    raise InputError(
        f"{INTERFACE}={interface} is no interface with an address on {socket.gethostname()}. Choose from: {names}."
    )


def _sources_towards(host: str) -> Iterator[str]:
    """Yields the addresses from which this machine would reach `host`, IPv4 first. It sends no packet."""
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, _ANY_PORT))
            yield probe.getsockname()[0]


def _is_routable(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return not (parsed.is_loopback or parsed.is_link_local)


def _interfaces() -> list[tuple[str, str]]:
    """Returns each interface's name with each of its addresses, IPv4 first."""
    entries = psutil.net_if_addrs()
    return [
        (name, entry.address)
        for family in (socket.AF_INET, socket.AF_INET6)
        for name in entries
        for entry in entries[name]
        if entry.family == family and "%" not in entry.address
    ]
