"""No port of a job obeys a connection that lacks the job's token."""

import contextlib
import json
import os
import shutil
import socket
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

import k3train
from k3train.errors import InputError, K3Error
from k3train.launch.common.messages import Heartbeat, Hello, Shutdown, encode
from k3train.launch.common.rpc import SUPERVISOR_VARIABLE, Connection, SupervisorAddress
from k3train.launch.job_environment import AddressFile, JobEnvironment
from k3train.launch.supervisor.rpc_server import RpcServer
from k3train.network.addresses import INTERFACE, LOOPBACK, interface_of, listen, reachable_address
from k3train.network.handshake import MOST_UNPROVEN, ClientHandshake, ServerHandshake
from k3train.network.owner_relay import OwnerRelay
from k3train.rundir import RunDir
from tests.support.commands import K3, events, k3, last_step, started, submission, training, wait_for_step
from tests.support.faults import ENDLESS, agents_of, assert_as_if_unbroken, ranks_of
from tests.support.namespaces import ip, linked_hosts
from tests.support.ports import BAD_INPUT, idle_connections, listeners, reply_to
from tests.support.services import running, unavailable, wait_for

TORCHRUN = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
NOBODY = 65534


@pytest.fixture
def rpc_server():
    with contextlib.closing(RpcServer(private=True)) as rpc_server:
        yield rpc_server


def endpoint_of(rpc_server):
    return rpc_server.address.host, rpc_server.address.port


def polled_during(rpc_server, work):
    """What `work` gives, and what the supervisor hears meanwhile."""
    messages = []
    with ThreadPoolExecutor() as pool:
        future = pool.submit(work)
        while not future.done():
            messages += rpc_server.poll(0.01)
    return future.result(), messages


def test_the_supervisor_neither_hears_nor_answers_bad_input(rpc_server):
    replies, messages = polled_during(
        rpc_server, lambda: [reply_to(endpoint_of(rpc_server), data) for data in BAD_INPUT]
    )
    assert set(replies) == {b""} and messages == []


def test_idle_connections_are_bounded_and_keep_no_agent_out(rpc_server):
    process = psutil.Process()
    before = process.num_fds()
    with idle_connections(endpoint_of(rpc_server), 6 * MOST_UNPROVEN):
        agents = [Connection.to_supervisor(f"node{number}", rpc_server.address) for number in range(128)]
        messages = [item for _ in range(8) for item in rpc_server.poll(0.01)]
        assert sorted(name for name, _ in messages) == sorted(f"node{number}" for number in range(128))
        assert process.num_fds() - before <= 6 * MOST_UNPROVEN + 2 * len(agents) + MOST_UNPROVEN
    for agent in agents:
        agent.close()


def test_an_agent_whose_connection_was_dropped_dials_again():
    listener = listen(LOOPBACK)
    host, port = listener.getsockname()
    agent = Connection.to_supervisor("a", SupervisorAddress(host, port, "token"))
    listener.accept()[0].close()
    with contextlib.closing(ServerHandshake(listener, "token")) as handshake, ThreadPoolExecutor() as pool:
        heard = pool.submit(wait_for, lambda: agent.receive(1), "the answer", 30, 0)
        (connection,) = wait_for(lambda: handshake.admit(0.1), "the second call", 30, 0)
        supervisor = Connection(connection)
        assert supervisor.receive(30) == [Hello("a", os.getpid(), is_reconnect=False)]
        supervisor.send(Heartbeat())
        assert heard.result() == [Heartbeat()]
    supervisor.close()
    agent.close()


def test_whoever_has_taken_over_a_port_gives_no_order_and_learns_no_token(rpc_server):
    with listen(LOOPBACK) as listener:
        agent = Connection.to_supervisor("a", replace(rpc_server.address, port=listener.getsockname()[1]))
        with listener.accept()[0] as impostor:
            greeting = impostor.recv(4096)
            impostor.sendall(encode(Shutdown(0)) * 10)
            assert agent.receive(30) == [] and agent.closed
    assert rpc_server.address.token.encode() not in greeting
    assert polled_during(rpc_server, lambda: reply_to(endpoint_of(rpc_server), greeting)) == (b"", [])


def test_a_greeting_may_come_in_pieces(monkeypatch):
    sent = []
    with contextlib.closing(ServerHandshake(listen(LOOPBACK), "token")) as handshake:
        with monkeypatch.context() as patch:
            patch.setattr(socket.socket, "sendall", lambda _, data: sent.append(data))
            call = ClientHandshake(handshake.endpoint, "token", 30)
        for piece in (sent[0][:3], sent[0][3:30]):
            call.connection.sendall(piece)
            assert handshake.admit(30) == []
        call.connection.sendall(sent[0][30:] + b"more")
        (connection,) = handshake.admit(30)
        with connection, call.confirm():
            assert connection.recv(10) == b"more"


def test_the_address_file_is_private_and_one_that_is_not_is_ignored(rpc_server, tmp_path):
    job_env = JobEnvironment.inherited(TORCHRUN)
    address_file = AddressFile(job_env, tmp_path)
    file = tmp_path / f".rendezvous-{job_env.launch_id}.json"
    for planted in (file, file.with_suffix(".tmp")):
        planted.write_text(rpc_server.address.to_json())
        planted.chmod(0o666)
    with pytest.raises(K3Error, match="rank 0 has not appeared"):
        polled_during(rpc_server, lambda: address_file.read(0.1))
    address_file.write(rpc_server.address)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert polled_during(rpc_server, lambda: address_file.read(30)) == (rpc_server.address, [])


def test_a_job_whose_master_is_loopback_stays_on_loopback():
    assert JobEnvironment.inherited(TORCHRUN).stays_on_this_machine()
    assert not JobEnvironment.inherited(TORCHRUN | {"MASTER_ADDR": "node1"}).stays_on_this_machine()


def test_the_interface_can_be_named(monkeypatch):
    monkeypatch.setenv(INTERFACE, interface_of(LOOPBACK))
    assert reachable_address([]) == LOOPBACK
    monkeypatch.setenv(INTERFACE, "none0")
    with pytest.raises(InputError, match=r"K3_SOCKET_IFNAME=none0 is no interface .* Choose from: .*lo"):
        reachable_address([])


def test_the_relay_of_k3_ui_serves_only_its_own_user(tmp_path, monkeypatch):
    if sys.platform != "linux" or os.geteuid() != 0:
        unavailable("this needs root, to connect as another user")
    monkeypatch.chdir(tmp_path)

    def connected_as(user):
        os.seteuid(user)
        try:
            connection = socket.socket()
        finally:
            os.seteuid(0)
        connection.settimeout(10)
        connection.connect(relay.server_address)
        return connection

    with socket.create_server("page", family=socket.AF_UNIX) as server, OwnerRelay(0, "page") as relay:
        server.settimeout(10)
        with connected_as(NOBODY) as hasty:  # It has closed by the time that it is looked up.
            hasty.sendall(b"delete")
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        with connected_as(NOBODY) as other:
            assert other.recv(10) == b""
        monkeypatch.setattr(os, "geteuid", lambda: NOBODY)
        with connected_as(NOBODY) as own, server.accept()[0] as page:
            own.sendall(b"get")
            assert page.recv(10) == b"get"
            page.sendall(b"page")
            assert own.recv(10) == b"page"
        relay.shutdown()


def ports_of_gloo(launcher):
    """All of the ranks' but the shard servers', which close a connection that sends them a byte."""

    def stays_open(endpoint):
        with socket.create_connection(endpoint, 3) as connection:
            connection.sendall(b"x")
            try:
                return connection.recv(1) != b""
            except TimeoutError:
                return True

    own = [endpoint for rank in ranks_of(launcher) for endpoint in listeners(rank.pid, with_children=False)]
    with ThreadPoolExecutor(len(own)) as pool:
        return {endpoint for endpoint, is_open in zip(own, pool.map(stays_open, own), strict=True) if is_open}


@pytest.mark.slow
def test_a_live_run_that_gets_bad_input_on_every_port_has_the_same_losses(text_data, tmp_path):
    run = tmp_path / "run"
    settings = [*ENDLESS, "parallel.dp=2", "checkpoint.every_steps=5"]
    local = [f"checkpoint.local_dir={tmp_path}/local", "checkpoint.local_every_steps=1"]
    with started(*training(run, text_data, *settings, *local)) as launcher, contextlib.ExitStack() as stack:
        wait_for_step(run, 1)
        endpoints = listeners(launcher.pid)
        assert {host for host, _ in endpoints} == {LOOPBACK}
        ours = set(endpoints) - ports_of_gloo(launcher.pid)
        assert len(ours) == 4  # The supervisor, the store, and two shard servers.
        for endpoint in endpoints:
            stack.enter_context(idle_connections(endpoint, 2 * MOST_UNPROVEN + 10 if endpoint in ours else 2))
            for data in BAD_INPUT:
                if endpoint in ours:
                    assert reply_to(endpoint, data) == b""
                else:
                    with socket.create_connection(endpoint, 30) as connection:
                        connection.sendall(data[:2048])
        wait_for_step(run, last_step(run, 1) + 6)

        (agent,) = agents_of(launcher.pid)
        token = json.loads(agent.environ()[SUPERVISOR_VARIABLE])["token"]
        family = psutil.Process(launcher.pid).children(recursive=True)
        assert not [process for process in family if token in " ".join(process.cmdline())]
        k3("stop", run)
        assert launcher.wait(60) == 75 and token not in launcher.stdout.read()
    assert not events(run, "fault")
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and token.encode() in file.read_bytes()]
    k3("resume", run, f"train.steps={last_step(run, 1) + 1}")
    assert_as_if_unbroken(run, text_data, *settings)


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
def test_a_submitted_job_keeps_its_token_out_of_command_lines_and_files(cluster, text_data, tmp_path):
    run = tmp_path / "run"
    local = [f"checkpoint.local_dir={cluster.local}", "checkpoint.local_every_steps=1"]
    k3(*submission(run, text_data, *ENDLESS, *local, "mlflow.enabled=false"))
    wait_for_step(run, 3)
    nodes = [cluster.pid_of(node) for node in cluster.nodes]
    for number in (1, 2):
        sockets = cluster(*cluster.on(f"node{number}", "ss", "--listening", "--tcp", "--numeric", "--processes"))
        ours = [line.split()[3] for line in sockets.splitlines() if '"python' in line]
        assert {endpoint.partition(":")[0] for endpoint in ours} == {f"10.77.0.{number}"}
    agents = [agent for node in nodes for agent in agents_of(node)]
    (token,) = {json.loads(agent.environ()[SUPERVISOR_VARIABLE])["token"] for agent in agents}
    for node in nodes:
        for process in psutil.Process(node).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                assert token not in " ".join(process.cmdline())
    k3("stop", run)
    assert k3train.Run(run).status()["state"] == "stopped" and not events(run, "fault")
    files = [*run.rglob("*"), *(cluster.folder / "log").iterdir()]
    assert not [file for file in files if file.is_file() and token.encode() in file.read_bytes()]


@pytest.fixture
def two_hosts():
    """Network namespaces on one link, by address. Each also has an address that the other cannot reach."""
    with linked_hosts() as names:
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.{number}.0.1/32 dev lo")
        yield {f"10.0.0.{number}": ["ip", "netns", "exec", name] for number, name in enumerate(names, 1)}


@pytest.mark.slow
def test_on_two_hosts_a_job_listens_only_on_its_link_and_restarts(two_hosts, text_data, tmp_path):
    run = tmp_path / "run"
    local = [f"checkpoint.local_dir={tmp_path}/$SLURMD_NODENAME", "checkpoint.local_every_steps=1"]
    command = [*K3, *training(run, text_data, *ENDLESS, *local, "checkpoint.every_steps=null")]
    with contextlib.ExitStack() as stack:
        launchers = []
        for rank, on_host in enumerate(two_hosts.values()):
            place = TORCHRUN | {"RANK": str(rank), "MASTER_ADDR": "10.0.0.1", "SLURMD_NODENAME": f"host{rank}"}
            launchers.append(stack.enter_context(running([*on_host, *command], env=os.environ | place)))
        wait_for_step(run, 3)
        for address, on_host in two_hosts.items():
            lines = subprocess.check_output([*on_host, "ss", "--listening", "-tnH"], text=True).splitlines()
            assert {line.split()[3].rpartition(":")[0] for line in lines} == {address}

        (first_rank,) = ranks_of(launchers[0].pid)
        first_rank.kill()
        shutil.rmtree(tmp_path / "host0", ignore_errors=True)  # Its shards must now come from the other host.
        wait_for_step(run, 1, attempt=2)
        k3("stop", run)
        assert launchers[0].wait(60) == 75
    assert [event["tier"] for event in events(run, "resume")] == ["local"]
    assert not list(RunDir(run).path.glob(".rendezvous*"))
