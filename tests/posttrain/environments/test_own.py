import json
import re
import shlex
from contextlib import closing
from typing import Literal

import pytest

from k3train.config.posttrain import RLTask
from k3train.posttrain.environments.answers import Answers
from k3train.posttrain.environments.pool import EnvironmentPool
from k3train.posttrain.environments.tools import declaration, run_tool_call
from tests.support.commands import K3, events, k3, k3_json, wait_for_step
from tests.support.services import ROOT, wait_for

PAGE = (ROOT / "docs/environments.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def call(name, arguments):
    return {"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "guessing.py").write_text(blocks("python")[0])
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_documented_environment_is_found_in_the_working_directory_and_can_be_won(folder):
    with closing(EnvironmentPool([RLTask(environment="guessing:Guessing", options={"highest": "20"})], 1, 60)) as pool:

        def play(state, *calls):
            return pool.act(0, state, {"content": "", "tool_calls": calls}, last=False, verify=True).result()

        opening = pool.start(0, 3).result()
        parameters = {"properties": {"number": {"type": "integer"}}, "required": ["number"], "type": "object"}
        function = {"name": "guess", "description": "Says how a number compares with mine.", "parameters": parameters}
        assert opening.tools == [{"type": "function", "function": function}]
        outcome = play(opening.state, call("guess", '{"number": 21}'))
        assert outcome.messages == [{"role": "tool", "tool_call_id": "call_1", "content": "Error: it is from 1 to 20"}]
        assert play(outcome.state).score == 0
        low = 1
        high = 20
        while (said := outcome.messages[0]["content"]) != "right":
            middle = (low + high) // 2
            low, high = {"too low": (middle + 1, high), "too high": (low, middle - 1)}.get(said, (low, high))
            outcome = play(outcome.state, call("guess", json.dumps({"number": (low + high) // 2})))
        assert play(outcome.state).score == 1


def test_the_documented_file(tmp_path):
    (tmp_path / "a.jsonl").write_text(blocks("json")[0])
    assert len(Answers(str(tmp_path / "a.jsonl"))) == 3


@pytest.mark.slow
def test_the_documented_command(folder):
    assert (
        "finished at step 2" in k3(*shlex.split(blocks("sh")[0].replace("\\\n", ""))[1:], "mlflow.enabled=false").stdout
    )
    assert not events(folder / "runs/tiny-rl", "environment_failed")


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
def test_on_slurm_the_ranks_find_it_and_a_signal_to_the_job_fails_no_rollout(folder, cluster):
    task = ["rl.tasks=[{environment: guessing:Guessing}]", "data.seq_len=1024", "rl.prompts=1", "rl.answers=4"]
    task += ["model.num_hidden_layers=2", "model.attn_res_block_size=1", "train.micro_batch=1"]
    nodes = ["slurm.nodes=2", "slurm.gpus_per_node=0", "slurm.ranks_per_node=1", "train.eval_sequences=0"]
    k3(
        "submit",
        "tiny-rl",
        *task,
        *nodes,
        "rl.max_rounds=1",
        "run.dir=run",
        "train.steps=10000",
        "mlflow.enabled=false",
    )
    wait_for_step(run := folder / "run", 1)
    cluster("scancel", "--signal=USR2", k3_json("status", run)["job_id"])
    wait_for(lambda: events(run, "requeued"), "the requeue")
    cluster("scancel", "--user=root")
    wait_for(cluster.is_empty, "the job to end")
    assert not events(run, "environment_failed")
    lengths = ["lengths", "tiny-rl", *task, "model.pretrained=run", "--out", "l.json", "--problems", "2", "--json"]
    assert json.loads(cluster("srun", "--nodes=2", "--ntasks=2", *K3, *lengths))["answers"] == 8


def order(copy: int, size: Literal["s", "l"] = "s", schema: list[str] = ()):
    return {"copy": copy, "size": size, "schema": schema} if copy else 1 / copy


@pytest.mark.parametrize(
    ("name", "arguments", "result"),
    [
        ("order", '{"copy": "2", "schema": ["é"]}', '{"copy": 2, "size": "s", "schema": ["é"]}'),
        ("order", "", "Error: copy: Field required"),
        ("order", '{"copy": 1, "size": "m"}', "Error: size: Input should be 's' or 'l'"),
        ("order", '{"copy": 1, "of_copy": 1, "x": 2}', "Error: "),
        ("order", '{"copy": 1', "Error: the arguments are not valid JSON"),
        ("order", "[" * 5000, "Error: the arguments are not valid JSON"),
        ("order", "[1]", "Error: the arguments must be a JSON object"),
        ("verify", "{}", "Error: there is no tool 'verify'. The tools are order."),
    ],
    ids=range(8),
)
def test_what_the_model_gets_wrong_is_told_to_it(name, arguments, result):
    assert run_tool_call(call(name, arguments), [order])["content"].startswith(result)


def test_what_a_tool_gets_wrong_is_not():
    with pytest.raises(ZeroDivisionError):
        run_tool_call(call("order", '{"copy": 0}'), [order])
    assert declaration({"name": "a"}) == declaration({"type": "function", "function": {"name": "a"}})
    with pytest.raises(TypeError, match="step must answer"):
        run_tool_call(call("a", "{}"), [{"name": "a"}])
