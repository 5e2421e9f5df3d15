"""Two hosts on one link: network namespaces that a veth joins."""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import uuid
from pathlib import Path

import torch.distributed as dist

from tests.support.services import unavailable

LINK = "link0"  # The veth's name in both namespaces.
_CLONE_NEWNET = 0x40000000


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@contextlib.contextmanager
def linked_hosts():
    """Gives the two namespaces' names. Their addresses are 10.0.0.1 and 10.0.0.2."""
    names = [f"k3-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    if not shutil.which("ip") or os.geteuid() != 0:
        unavailable("this needs iproute2, and root to make network namespaces")
    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add {LINK} netns {names[0]} type veth peer name {LINK} netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.0.0.{number}/24 dev {LINK}")
            ip(f"-n {name} link set lo up")
            ip(f"-n {name} link set {LINK} up")
        yield names


def run_on_both(hosts, command):
    """Runs a command, such as ``tc qdisc add dev link0 …``, on each of the `linked_hosts`."""
    for name in hosts:
        ip(f"netns exec {name} {command}")


def _join(hosts, store, rank, count):
    with open(f"/run/netns/{hosts[rank * len(hosts) // count]}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
    os.environ["GLOO_SOCKET_IFNAME"] = LINK
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count)


def join_on(hosts):
    """A `join` for `on_ranks`, which puts the first half of the ranks on one of the `linked_hosts`."""
    return functools.partial(_join, hosts)


def bytes_on_link():
    """What has crossed the veth in both directions, headers included. A rank on either host calls it."""
    line = next(line for line in Path("/proc/self/net/dev").read_text().splitlines() if f"{LINK}:" in line)
    counters = line.partition(":")[2].split()
    return int(counters[0]) + int(counters[8])
