import os
import signal
import sys
import threading
import time
from concurrent.futures import wait
from contextlib import closing

import psutil
import pytest

from k3train.config import load_config
from k3train.config.posttrain import RLTask
from k3train.errors import InputError
from k3train.posttrain.environments import pool as pools
from k3train.posttrain.environments.loading import make_environment
from k3train.posttrain.environments.pool import EnvironmentPool, inspect_tasks
from k3train.posttrain.environments.protocol import EnvironmentFault
from k3train.signals import STOP_SIGNALS
from tests.support.services import ROOT, running, wait_for

SAMPLES = "tests.posttrain.environments.samples"
STATE = {"steps": 0, "score": 2}


@pytest.fixture(autouse=True)
def from_the_root(monkeypatch):
    monkeypatch.chdir(ROOT)


def opened(folder, workers=1, seconds=60):
    task = RLTask(environment=f"{SAMPLES}:Obedient", options={"folder": str(folder)})
    return closing(EnvironmentPool([task], workers, seconds))


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        with opened(tmp_path_factory.mktemp("pool")) as pool:
            yield pool


def order(pool, text, *, last=False, verify=True):
    return pool.act(0, STATE, {"role": "assistant", "content": text, "tool_calls": []}, last=last, verify=verify)


def said(future):
    return future.result().messages[0]["content"]


def all_dead(folder):
    def dead(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(dead(int(pid)) for pid in (folder / "pids").read_text().split())


def test_an_episode_goes_from_state_to_state(pool):
    opening = pool.start(0, 2).result()
    assert pool.sizes == [3] and (opening.max_turns, opening.max_tokens) == (3, 9)
    assert opening.id == pool.start(0, 2).result().id != pool.start(0, 1).result().id
    going, cut, unasked = (order(pool, "sleep 0", last=a, verify=b).result() for a, b in [(0, 1), (1, 1), (1, 0)])
    assert going.messages == [{"role": "user", "content": "slept"}] and going.score is None
    assert (cut.messages, cut.score, unasked.score) == ([], 2, None)
    assert going.state == cut.state == {"steps": 1, "score": 2}
    ended = order(pool, "score 0.5").result()
    assert not ended.messages and ended.score == pool.verify(0, ended.state).result().score == 0.5


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("throw", r"KeyError: 'missing' \(.*samples.py:\d+"),
        ("exit", "exited with status 3"),
        ("crash", "was killed"),
        ("score nan", "verify must return a finite number"),
        ("keep set", "snapshot must be JSON.*set"),
        ("keep keys", "snapshot must be JSON.*key"),
        ("keep nan", "snapshot must be JSON"),
        ("give number", "step must return a list"),
        ("give role", "role tool or user"),
        ("give id", "tool_call_id"),
    ],
)
def test_a_fault_fails_its_own_call_only(pool, text, fault):
    futures = [order(pool, one) for one in ["sleep 0"] * 3 + [text] + ["sleep 0"] * 3]
    with pytest.raises(EnvironmentFault, match=fault):
        futures.pop(3).result()
    assert list(map(said, futures)) == ["slept"] * 6


def test_a_worker_is_light_and_deaf(pool):
    assert said(order(pool, "chatter")) == "read ''"
    assert not {"torch", "numpy", "boto3"} & set(said(order(pool, "modules")).split())


def test_stop_signals_reach_no_worker(tmp_path):
    with opened(tmp_path) as pool:
        pid = int(said(order(pool, "pid")))
        call = order(pool, "sleep 0.3")
        for number in STOP_SIGNALS:
            os.killpg(os.getpgid(pid), number)
        assert said(call) == "slept" and said(order(pool, "pid")) == str(pid)


def test_a_hang_is_killed_with_its_children_and_waiting_does_not_count(tmp_path, monkeypatch):
    monkeypatch.setattr(pools, "GROWTH", 1)
    with opened(tmp_path, seconds=2) as pool:
        hung = order(pool, "spin alone")
        behind = order(pool, "sleep 0.1")
        with pytest.raises(EnvironmentFault, match="call_timeout_seconds=2"):
            hung.result()
        assert said(behind) == "slept"
        wait_for(lambda: all_dead(tmp_path), "the end of the worker and its children", 20)


def test_calls_pass_slow_ones_and_each_runs_once(tmp_path):
    with opened(tmp_path, seconds=600) as pool:
        pauses = {3: 600, 40: 600} | dict.fromkeys(range(50, 400, 17), 0.019)
        futures = [order(pool, f"note {n} {pauses.get(n, 0)}") for n in range(400)]
        slow = [futures.pop(40), futures.pop(3)]
        assert not wait(futures, 120).not_done and not any(future.done() for future in slow)
        assert list(map(said, futures)) == [str(n) for n in range(400) if n not in (3, 40)]
        assert sorted(map(int, (tmp_path / "notes").read_text().split())) == list(range(400))
    assert all(isinstance(future.exception(0), EnvironmentFault) for future in [*slow, order(pool, "pid")])


def test_growth_has_a_bound_and_spare_workers_leave(tmp_path, monkeypatch):
    monkeypatch.setattr(pools, "GROWTH", 2)
    before = len(psutil.Process().children())
    with opened(tmp_path) as pool:
        for n in range(4):
            order(pool, f"note {n} 600")
        wait_for(lambda: (tmp_path / "notes").exists() and (tmp_path / "notes").read_text() == "0\n1\n", "two calls")
        stalled_rounds = []
        start_workers = pool._start_workers

        def start_and_note():
            was_stalled = pool._is_stalled(time.monotonic())
            start_workers()
            stalled_rounds.append(was_stalled)

        monkeypatch.setattr(pool, "_start_workers", start_and_note)
        wait_for(lambda: any(stalled_rounds), "a round in which only the bound keeps the pool from growing")
        assert len(psutil.Process().children()) - before == 2 * 2  # Each has its guard.
    monkeypatch.setattr(pools, "_SPARE_SECONDS", 0.1)
    with opened(tmp_path) as pool:
        wait([order(pool, "sleep 0.6"), order(pool, "sleep 0")])
        wait_for(lambda: len(psutil.Process().children()) - before == 2, "the spare's end", 20)
    assert len(psutil.Process().children()) == before


def test_workers_outlive_the_thread_that_made_the_pool_and_a_failed_restart(tmp_path):
    made = []
    (thread := threading.Thread(target=lambda: made.append(opened(tmp_path)))).start()
    thread.join()
    with made[0] as pool:
        order(pool, "sleep 0.1").cancel()
        assert said(order(pool, "sleep 0")) == "slept"
        (tmp_path / "broken").touch()
        assert order(pool, "crash").exception()
        assert "the database is down" in str(order(pool, "sleep 0").exception())
        (tmp_path / "broken").unlink()
        assert said(order(pool, "sleep 0")) == "slept"


def test_a_hung_worker_and_its_children_die_with_a_killed_rank(tmp_path):
    script = f"""
from k3train.config.posttrain import RLTask
from k3train.posttrain.environments.pool import EnvironmentPool
pool = EnvironmentPool([RLTask(environment="{SAMPLES}:Obedient", options={{"folder": "{tmp_path}"}})], 1, 600)
pool.act(0, {STATE}, {{"content": "spin"}}, last=False, verify=False).result()"""
    with running([sys.executable, "-c", script]) as rank:
        wait_for((tmp_path / "pids").exists, "the hang")
        assert not all_dead(tmp_path)
        rank.send_signal(signal.SIGKILL)
        wait_for(lambda: all_dead(tmp_path), "the end of the worker and its children", 20)


def test_options_become_what_the_constructor_asks_for():
    task = f"{{environment: '{SAMPLES}:Obedient', options: {{size: 5, rates: 0.5, exact: 1.10}}}}"
    (task,) = load_config("tiny", [f"rl.tasks=[{task}]"]).rl.tasks
    assert make_environment("rl.tasks.0", task.environment, task.path, task.options, None).options == [
        5,
        (0.5,),
        "1.10",
    ]


@pytest.mark.parametrize(
    ("name", "path", "options", "message"),
    [
        ("mailbx", None, {}, "environment=mailbx must be .* Did you mean mailbox"),
        ("envs/mine.py:Mine", None, {}, "must be answers, mailbox or package.module:Class"),
        ("nowhere.at.all:Mine", None, {}, "no module nowhere on .* PYTHONPATH"),
        (":Obedent", None, {}, "samples.py has no Obedent. Did you mean Obedient"),
        (":trap", None, {}, "not a subclass of k3train.Environment"),
        (":Unfinished", None, {}, "must also define start, verify"),
        (":Obedient", None, {"sise": "1"}, r"rl.tasks.4.options.sise is unknown .* Did you mean size"),
        (":Obedient", "/a", {}, r"rl.tasks.4.path is unknown"),
        (":Obedient", None, {"size": "many"}, r"rl.tasks.4.options.size: .* integer"),
        (":Obedient", None, {"rates": ["1", "x"]}, r"rl.tasks.4.options.rates.1: .* number"),
        (":Needy", None, {}, r"needs rl.tasks.4.path and rl.tasks.4.options.level"),
        ("answers", None, {}, "answers needs rl.tasks.4.path"),
        ("answers", "/a", {"_store": "1"}, "_store is unknown"),
        ("answers", "/a", {"check": "regex"}, "options.check: .*'boxed'"),
        ("answers", "builtin:digit", {}, "Built in: builtin:digits, builtin:riddles"),
        ("mailbox", None, {"kinds": "mov"}, "options.kinds.0: .*'move'"),
    ],
)
def test_a_mistake_in_a_task_is_named_by_its_key(name, path, options, message):
    with pytest.raises(InputError, match=message):
        make_environment("rl.tasks.4", SAMPLES + name if name[0] == ":" else name, path, options, None)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Obedient", {"options": {"size": "0"}}, "rl.tasks.0 has no problems"),
        ("Needy", {"path": "/a", "options": {"level": "4"}}, "while it made the environments.* status 4"),
        ("Restless", {}, "another prompt or state the second time"),
        ("Stateless", {}, "start must set self.state"),
    ],
)
def test_inspection_refuses_what_could_not_run(name, settings, message):
    with pytest.raises(InputError, match=message):
        inspect_tasks([RLTask(environment=f"{SAMPLES}:{name}", **settings)], 60)
