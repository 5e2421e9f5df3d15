"""RL through stand-in engines: staleness, resumes, dead engines, and the commands outside a run."""

import contextlib
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from k3train import Run
from k3train.errors import EXIT_STOPPED
from tests.support.commands import events, k3_json, last_step, refusal, started, wait_for_step
from tests.support.engines import KEY, random_export, serving
from tests.support.policies import talking
from tests.support.services import free_ports, wait_for
from tests.support.training import run_loop

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def servers(terse):
    slowly = {"STAND_IN_STEP_SECONDS": "0.01"}
    with serving(terse, key=None, environment=slowly) as one, serving(terse, key=None, environment=slowly) as other:
        yield one, other


def urls_of(*servers):
    return f"rl.engine.urls={json.dumps([server.url for server in servers])}"


def figures(config, name):
    return [line[name] for line in Run(config.run.dir).metrics()]


def test_two_ranks_share_two_replicas_within_their_limit(tmp_path, terse, servers):
    settings = ["parallel.dp=2", "rl.temperature=0.7", "rl.engine.max_rollouts=3", "train.eval_sequences=4"]
    config = talking(tmp_path / "run", terse, urls_of(*servers), *settings)
    before = [server.metric("generation_tokens_total") for server in servers]
    assert run_loop(config) == 0
    assert all(server.metric("generation_tokens_total") > count for server, count in zip(servers, before, strict=True))
    assert any(figures(config, "paused")) and set(figures(config, "engine_replicas")) == {2}
    assert 0 < max(figures(config, "log_prob_gap")) < 1e-3
    assert not any(figures(config, "failed") + figures(config, "engine_failed_requests"))
    assert "val_reward" in Run(config.run.dir).metrics()[-1]


def test_staleness_holds_while_sampling_runs_on_and_through_a_resume_that_lowers_it(tmp_path, terse, servers):
    def limited(staleness, steps):
        settings = ["rl.pause_share=0.1", "train.eval_sequences=2", "train.eval_every_steps=3", f"train.steps={steps}"]
        return talking(tmp_path / "run", terse, urls_of(*servers), f"rl.engine.max_staleness={staleness}", *settings)

    config = limited(1, 9)
    assert run_loop(config, stop_after=4) == EXIT_STOPPED
    assert run_loop(config, stop_after=7) == EXIT_STOPPED
    assert max(figures(config, "max_staleness")) == 1 and figures(config, "max_staleness")[4] == 1
    assert not events(config.run.dir, "rollouts_restarted")
    assert len({ready["course"] for ready in events(config.run.dir, "ready")}) == 2  # So no step is compared.
    assert run_loop(limited(0, 9)) == 0
    assert figures(config, "max_staleness")[7:] == figures(config, "paused")[7:] == [0, 0]
    assert len(events(config.run.dir, "rollouts_restarted", step=8)) == 1
    assert not any(figures(config, "failed")) and max(figures(config, "log_prob_gap")) < 1e-3


def test_a_run_whose_engines_are_all_down_says_so_after_its_wait(tmp_path, terse):
    url = f"http://127.0.0.1:{free_ports(0)}"
    config = talking(tmp_path / "run", terse, f"rl.engine.urls={url}", "rl.engine.wait_seconds=1")
    assert f"no engine has been up for rl.engine.wait_seconds=1 ({url}: the connection failed" in run_loop(config)
    assert len(events(config.run.dir, "engine_down", url=url)) == 1


def test_a_frozen_engine_holds_a_pipeline_up_only_for_the_timeout(tmp_path, terse, servers):
    frozen = servers[0]
    settings = ["parallel.pp=2", "rl.engine.max_staleness=2", "rl.engine.timeout_seconds=5", "train.steps=7"]
    config = talking(tmp_path / "run", terse, urls_of(*servers), *settings)
    with ThreadPoolExecutor(1) as thread:
        status = thread.submit(run_loop, config)
        wait_for(lambda: status.done() or last_step(config.run.dir, 1) >= 2, "step 2", pause=0.01)
        frozen.process.send_signal(signal.SIGSTOP)
        try:
            assert status.result() == 0
        finally:
            frozen.process.send_signal(signal.SIGCONT)
    assert figures(config, "engine_replicas")[::6] == [2, 1] and not any(figures(config, "failed"))


@pytest.mark.timeout(1200)
def test_tiny_rl_learns_through_a_killed_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    run = tmp_path / "run"
    other_weights = random_export(tmp_path / "other", 5)
    with contextlib.ExitStack() as stack:
        doomed = stack.enter_context(serving(other_weights, environment={"STAND_IN_STEP_SECONDS": "0.1"}))
        steady = stack.enter_context(serving(other_weights))
        settings = [urls_of(doomed, steady), "rl.engine.max_staleness=2", "mlflow.enabled=false"]
        with started("train", "tiny-rl", f"run.dir={run}", *settings) as job:
            wait_for_step(run, 5)
            wait_for(lambda: doomed.metric("num_requests_running") > 50, "requests", pause=0.01)
            doomed.kill()
            wait_for_step(run, 9)
            stack.enter_context(serving(other_weights, port=doomed.port))
            output = job.communicate()[0]
        assert job.returncode == 0, output

        lines = Run(run).metrics()
        assert {line["attempt"] for line in lines} == {1} and not any(line["failed"] for line in lines)
        assert [lines[step]["engine_replicas"] for step in (3, 8, -1)] == [2, 1, 2]
        assert [len(events(run, kind, url=doomed.url)) for kind in ("engine_down", "engine_back")] == [1, 1]
        assert sum(line["engine_failed_requests"] for line in lines) > 0
        assert 0 < max(line["max_staleness"] for line in lines) <= 2
        assert all(lines[-1][key] - lines[0][key] > 0.3 for key in ("reward", "val_reward"))
        assert KEY not in output
        assert not [file for file in run.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
        prompt = "generate", run, "372>", "--max-new-tokens", 5
        assert k3_json(*prompt, "--engine", steady.url)["tokens"] == k3_json(*prompt)["tokens"]
        assert "not the weights of" in refusal(*prompt, "--step", 160, "--engine", steady.url)
        scored = k3_json("eval", run, "--sequences", 200, urls_of(steady), f"rl.engine.weights_dir={tmp_path}")
        assert scored["reward"] == pytest.approx(lines[-1]["val_reward"], abs=0.02)


def test_commands_use_the_named_weights_or_refuse(tmp_path, terse):
    other = random_export(tmp_path / "other", 5)
    prompt = "Hello", "--tokenizer", "bytes", "--max-new-tokens", 4
    with serving(other, key=None) as server:
        engine = "--engine", server.url
        assert k3_json("generate", other, *prompt, *engine)["tokens"] == k3_json("generate", other, *prompt)["tokens"]
        assert f"has {other}, and not the weights of {terse}" in refusal("generate", terse, *prompt, *engine)

        # A turn of `other` has about 128 tokens, so the lengths show whose weights sampled.
        task = "rl.tasks=[{environment: 'tests.support.worlds:Talk', options: {size: 1}}]"
        settings = [f"model.pretrained={terse}", "rl.tokenizer=bytes", task, "data.seq_len=384", urls_of(server)]
        settings.append(f"rl.engine.weights_dir={tmp_path}")
        found = k3_json("lengths", "tiny-rl", *settings, "--answers", 16, "--out", tmp_path / "lengths.json")
        assert found["answers"] == 16 and found["length"] < 50
        assert server.metric("generation_tokens_total") > 16 * found["length"]
        assert not list(tmp_path.glob("k3-weights-*"))
        assert "the weights that a run has sent it" in refusal("generate", other, *prompt, *engine)
    assert "no engine of rl.engine.urls answers" in refusal(
        "lengths", "tiny-rl", *settings, "--out", tmp_path / "2.json"
    )
