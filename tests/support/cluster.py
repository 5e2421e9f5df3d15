"""A real Slurm cluster, each of whose hosts has a network namespace of its own. See scripts/slurm-sandbox."""

import contextlib
import ctypes
import functools
import os
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.services import ROOT, unavailable, wait_for

SANDBOX = ROOT / "scripts" / "slurm-sandbox"
STORAGE_ADDRESS = "10.77.0.253"
_NETWORK_NAMESPACE = 0x40000000


class Cluster:
    """A running test cluster. Calling it runs a command, and returns the output.

    Each node has a disk of its own at `local`. Ranks talk over the fabric (``ib0``), and all else over the other
    network.
    """

    def __init__(self, folder, nodes, settings):
        self.folder = Path(folder)
        self.local = f"{folder}/local"
        self.nodes = [f"node{number}" for number in range(1, nodes + 1)]
        self._settings = {"SLURM_SANDBOX_DIR": folder, **settings}
        self.undo = contextlib.ExitStack()  # What a test has done to the cluster.

    def use(self, monkeypatch):
        monkeypatch.setenv("SLURM_CONF", f"{self.folder}/etc/slurm.conf")
        monkeypatch.setenv("PATH", f"{self.folder}/bin:{os.environ['PATH']}")

    def sandbox(self, *arguments):
        subprocess.run([SANDBOX, *map(str, arguments)], env=os.environ | self._settings, check=True)

    def __call__(self, *command):
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def on(self, node, *command):
        """The command line that runs `command` on a node, outside Slurm."""
        return ["env", f"SLURM_SANDBOX_DIR={self.folder}", str(SANDBOX), "exec", node, *map(str, command)]

    def disk_of(self, node):
        return self.folder / "nodes" / node / "local"

    def is_empty(self):
        return not self("squeue", "--noheader")

    def field(self, job, name):
        return self("scontrol", "show", "job", job).partition(f" {name}=")[2].split()[0]

    def pid_of(self, name):
        return int((self.folder / "pid" / name).read_text().split()[0])

    def processes_on(self, node):
        """Returns the jobs' processes on a node, without Slurm's daemons, whose names may end in Debian's -wlm."""
        found = []
        for process in psutil.Process(self.pid_of(node)).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [] if process.name().startswith(("slurmd", "slurmstepd")) else [process]
        return found

    def kill_all_processes(self):
        """Kills all jobs' processes. They are suspended first, so that none can act on another's death."""
        processes = [process for node in self.nodes for process in self.processes_on(node)]
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    action(process)

    def cut_power(self, node):
        self.sandbox("kill-node", node)

    def declare_down(self, node):
        """Marks a node as down, as Slurm does by itself after `SlurmdTimeout`."""
        self("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")

    @contextlib.contextmanager
    def _link(self, verb, host, *arguments):
        self.sandbox(verb, host, *arguments)
        try:
            yield
        finally:
            self.sandbox("heal-link", host)

    def link_cut(self, host, *interface):
        return self._link("cut-link", host, *interface)

    def link_slowed(self, host, rate):
        return self._link("slow-link", host, rate)

    @contextlib.contextmanager
    def hidden(self, node, folder):
        self.sandbox("hide", node, folder)
        try:
            yield
        finally:
            self.sandbox("reveal", node, folder)

    @contextlib.contextmanager
    def configured(self, line):
        file = self.folder / "etc/slurm.conf"
        before = file.read_text()
        try:
            file.write_text(f"{before}{line}\n")
            self("scontrol", "reconfigure")
            yield
        finally:
            file.write_text(before)
            self("scontrol", "reconfigure")

    def serve(self, url):
        """Lets the nodes reach a server of this machine's loopback by the same URL, through the host "storage"."""
        here = "127.0.0.1", urlsplit(url).port
        there = STORAGE_ADDRESS, here[1]
        self.undo.enter_context(_relay(self._socket_on("storage"), there, socket.socket, here))
        for node in self.nodes:
            self.undo.enter_context(
                _relay(self._socket_on(node), here, functools.partial(self._socket_on, node), there)
            )
        return url

    def _socket_on(self, host):
        """Returns a new socket in a host's network namespace. Only a short-lived thread has to enter that."""

        def make():
            with open(f"/proc/{self.pid_of(f'net-{host}')}/ns/net") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), _NETWORK_NAMESPACE) == 0
            return socket.socket()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(make).result()


@contextlib.contextmanager
def _relay(listener, address, new_socket, target):
    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def connect(caller):
        with caller, new_socket() as server, contextlib.suppress(OSError):
            server.connect(target)
            for end in (caller, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=copy, args=(caller, server), daemon=True).start()
            copy(server, caller)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=connect, args=(listener.accept()[0],), daemon=True).start()

    with listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(128)
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def started_cluster(nodes, **settings):
    """Starts a cluster. `settings` are the sandbox's, without their prefix. The nodes see this machine's current
    mounts.
    """
    if not Path("/opt/slurm-sandbox/24.11/.installed").exists() or os.geteuid() != 0:
        unavailable("this needs Slurm, and root to start it")
    with tempfile.TemporaryDirectory(prefix="k3-slurm-", dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        cluster = Cluster(folder, nodes, {f"SLURM_SANDBOX_{name}": value for name, value in settings.items()})
        cluster.sandbox("up", nodes)
        try:
            with cluster.undo:
                yield cluster
        finally:
            cluster.sandbox("down")


@pytest.fixture(scope="session")
def slurm_cluster():
    with started_cluster(4) as cluster:
        yield cluster


@pytest.fixture
def cluster(slurm_cluster, monkeypatch):
    """The session's cluster, with all nodes in service and no job."""
    slurm_cluster.use(monkeypatch)
    for node in slurm_cluster.nodes:
        slurm_cluster.sandbox("revive-node", node)

    def clear():
        """A job that is cancelled can still queue its watchdog."""
        slurm_cluster("scancel", "--user=root")
        return slurm_cluster.is_empty()

    wait_for(clear, "the last test's jobs to end", pause=0.5)
    with slurm_cluster.undo:
        yield slurm_cluster
    clear()


@pytest.fixture
def cluster_without_accounting(monkeypatch):
    """Three nodes, which Slurm leaves in a job through two minutes of silence."""
    with started_cluster(3, ACCOUNTING="0", CONF="SlurmdTimeout=120") as cluster:
        cluster.use(monkeypatch)
        yield cluster
