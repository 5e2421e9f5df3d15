"""The job's key-value store, against torch's own."""

import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist

from k3train.launch.agent.stack_reporter import _waits
from k3train.launch.agent.store_client import JobStore
from k3train.launch.agent.store_server import fork_server, frame
from k3train.network.addresses import LOOPBACK, listen
from k3train.network.handshake import MOST_UNPROVEN, connect
from tests.support.ports import BAD_INPUT, idle_connections, reply_to
from tests.support.services import wait_for

TOKEN = "token"


class Served:
    def __init__(self):
        with listen(LOOPBACK) as listener:
            self.endpoint = listener.getsockname()
            self.pid = fork_server(listener, TOKEN)

    def client(self, token=TOKEN, seconds=30):
        return JobStore(self.endpoint, token, timedelta(seconds=seconds))


@pytest.fixture
def served():
    served = Served()
    yield served
    os.kill(served.pid, signal.SIGKILL)
    os.waitpid(served.pid, 0)


def answers_of(store):
    """Through a PrefixStore, so that each call comes from C++, as a process group's do."""
    store = dist.PrefixStore("group", store)
    large = bytes(range(256)) * 20000
    return [
        store.set("a", "é"),
        store.get("a"),
        store.append("a", b"\x00\xff"),
        store.append("new", "b"),
        store.multi_set(["c", "empty", "large"], [b"1", b"", large]),
        store.multi_get(["a", "new", "empty"]),
        store.get("large") == large,
        [store.add("c", 2), store.add("d", -1), store.add("e", 0), store.get("c")],
        [store.compare_set("f", "x", "y"), store.check(["f"]), store.compare_set("f", "", "y")],
        [store.compare_set("f", "x", "z"), store.compare_set("f", "y", "z")],
        [store.check(["a", "c"]), store.check(["a", "missing"])],
        [store.wait(["a", "c"]), store.wait(["a"], timedelta(seconds=1))],
        [store.delete_key("a"), store.delete_key("a"), store.num_keys()],
        [store.clone().get("c"), store.has_extended_api()],
    ]


def test_it_answers_as_a_tcpstore_does(served):
    listener = socket.create_server((LOOPBACK, 0))
    reference = dist.TCPStore(*listener.getsockname(), is_master=True, master_listen_fd=listener.detach())
    client = served.client()
    assert answers_of(client) == answers_of(reference)


def test_a_wait_ends_with_its_last_key_or_its_timeout(served):
    writer = served.client()
    with ThreadPoolExecutor() as pool:
        values = pool.submit(served.client().multi_get, ["a", "b"])
        writer.set("a", "1")
        assert not wait([values], 0.1).done
        writer.add("b", 2)
        assert values.result(30) == [b"1", b"2"]
    with pytest.raises(dist.DistStoreError, match=r"has not answered in 0.05 s for \['late'\]"):
        writer.wait(["late"], timedelta(seconds=0.05))
    served.client().set("late", "3")
    assert writer.get("a") == b"1"


def test_a_rank_that_is_blocked_in_the_store_counts_as_waiting_for_others(served):
    rank = threading.Thread(target=served.client().get, args=("id",), daemon=True)
    rank.start()
    wait_for(lambda: sys._current_frames()[rank.ident].f_code.co_name == "_exchange", "its request", 30, 0.01)
    assert _waits(sys._current_frames()[rank.ident])
    served.client().set("id", "1")
    rank.join()


def test_a_client_that_does_not_read_holds_up_no_other(served):
    client = served.client(seconds=10)
    client.set("large", bytes(32 << 20))
    with connect(served.endpoint, TOKEN, 30) as frozen:
        frozen.sendall(frame(("get", ["large"])))
        assert frozen.recv(1)
        assert client.add("count", 1) == 1


def test_without_the_token_nothing_is_read_or_changed(served):
    client = served.client()
    client.set("order", "train")
    for data in [*BAD_INPUT, frame(("get", ["order"])), frame(("set", {"order": b"stop"}))]:
        assert reply_to(served.endpoint, data) == b""
    with pytest.raises(dist.DistNetworkError, match="does not have this job's token"):
        served.client("guess", seconds=0.5).set("order", "stop")
    with idle_connections(served.endpoint, 6 * MOST_UNPROVEN):
        assert served.client().get("order") == b"train"
        assert psutil.Process(served.pid).num_fds() < MOST_UNPROVEN + 16


def test_a_lost_server_is_an_error_of_the_network(served):
    client = served.client()
    client.set("a", "1")
    os.kill(served.pid, signal.SIGKILL)
    with pytest.raises(dist.DistNetworkError, match=r"rank 0's store on port .* is lost"):
        dist.PrefixStore("group", client).get("b")
