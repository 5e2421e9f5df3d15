"""No value that may be a secret reaches anything that others can read. Each planted value has CANARY in it."""

import json
import os
import re
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

import k3train
from k3train import load_config
from k3train.api import adopted_config
from k3train.checkpoint.store.pretrained import load_run_config
from k3train.config.deferred import for_the_shell, resolved
from k3train.config.secrets import redact
from k3train.config.serialize import as_dict, as_public_yaml, as_yaml, changes_since, describe
from k3train.launch.job_environment import JobEnvironment
from k3train.launch.slurm.code_snapshot import CodeSnapshot
from k3train.launch.slurm.submit import Submission
from k3train.launch.supervisor.attempts import Attempts
from k3train.launch.validate import check_run
from k3train.monitoring.mlflow.client import tracking_uri
from k3train.rundir import RunDir
from k3train.rundir.events import ConfigChanged
from k3train.rundir.experiment import Intent, check_same_experiment
from k3train.storage import locate
from k3train.workflows.rollout_stats import ResumableRolloutStats, remove_saved_stats
from tests.support.commands import events, k3, refusal
from tests.support.keyed_environment import digest
from tests.support.services import wait_for
from tests.support.training import resume, start
from tests.support.written_runs import listening

ROOT = Path(__file__).parents[2]
VARIABLES = {"K3_KEY": "CANARY-variable", "K3_INDIRECT": "CANARY-indirect", "K3_SHELL": "CANARY shell $(x)"}
PLANTED = """\
extends: tiny-rl
model: {num_hidden_layers: 1, full_attn_layers: [1]}
train: {steps: 2, eval_sequences: 0}
checkpoint.every_steps: 1
data.holdout: 0.2
resilience.preflight: false
rl:
  prompts: 2
  answers: 2
  max_new_tokens: 2
  workers: 1
  tasks:
    - environment: tests.support.keyed_environment:Keyed
      options:
        literal: CANARY-literal
        variable: ${oc.env:K3_KEY}
        indirect: ${judge.options.user}
        expected: EXPECTED
judge:
  url: http://me:${oc.env:K3_KEY}@127.0.0.1:9/v1
  instructions: The rubric is behind CANARY-instructions.
  options: {user: "${oc.env:K3_INDIRECT}", nested: {pin: [CANARY-nested, "${oc.env:K3_UNSET,CANARY-default}"]}}
slurm:
  gpus_per_node: 0
  setup:
    - true wandb login CANARY-wandb
    - export PGPASSWORD=CANARY-postgres
    - true pip install git+https://u:CANARY-pip@127.0.0.1/a
    - test '${oc.env:K3_SHELL}' = "$K3_SHELL" || exit 3
  options: {comment: "CANARY-comment ${oc.env:K3_KEY}"}
  srun_options: {job-name: CANARY-srun}
""".replace("EXPECTED", digest("CANARY-literal", "CANARY-variable", "CANARY-indirect"))


@pytest.fixture
def planted(tmp_path, monkeypatch):
    """Returns the arguments of a run with secrets in every sensitive setting, whose files all lie under ``site``."""
    for name, value in (VARIABLES | {"PYTHONPATH": str(ROOT), "K3_SITE": str(tmp_path / "site")}).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "planted.yaml").write_text(PLANTED)
    return tmp_path / "planted.yaml", "run.dir=${oc.env:K3_SITE}/run", f"checkpoint.remote={tmp_path}/site/remote"


@pytest.fixture
def webhook():
    with listening() as server:
        yield server


def leaks(folder):
    """Returns each secret that is in a file where it must not be.

    A literal may be in a file that only its owner reads. A variable's value may be in no file.
    """
    found = set()
    for file in filter(Path.is_file, folder.rglob("*")):
        if "/user-code/tests/" in str(file):
            continue  # The job's copy of the test environment includes this file, which spells the secrets out.
        is_private = not file.stat().st_mode & 0o077
        pattern = rb"CANARY(?:-variable|-indirect| shell)" if is_private else rb"CANARY[\w-]*"
        found |= {(str(file.relative_to(folder)), word) for word in re.findall(pattern, file.read_bytes())}
    return sorted(found)


def as_a_colleague(run, monkeypatch):
    """Takes away what another user would lack: the variables, and the private file, which root could always read."""
    (file,) = run.glob("private-*.json")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    file.unlink()
    for name in VARIABLES:
        monkeypatch.delenv(name)


def saved(*arguments):
    """Creates a run directory with the config that the arguments give."""
    config = load_config(arguments[0], arguments[1:])
    run = RunDir(config.run.dir)
    run.create()
    run.save_config(config)
    return run


def test_a_run_keeps_its_secrets_and_each_start_has_them_or_is_refused(planted, tmp_path, monkeypatch):
    site = tmp_path / "site"
    # The ranks are forked from a server that may be older than these variables.
    exported = {name: value for name, value in os.environ.items() if name.startswith("K3_")}
    assert start(load_config(planted[0], [*planted[1:], "train.steps=1"]), environment=exported) == 0
    assert resume(site / "run", "train.steps=2", environment=exported) == 0
    assert leaks(site) == [] and list((site / "remote").rglob("state.json"))
    assert "indirect: ${oc.env:K3_INDIRECT}" in (site / "run/config.yaml").read_text()
    shutil.copytree(site / "run", tmp_path / "copy")
    assert RunDir(tmp_path / "copy").config().rl == RunDir(site / "run").config().rl

    with pytest.raises(ValueError, match=r"refuses <rl.tasks.0.options.literal> and <rl.tasks.0.options.variable>"):
        check_run(load_run_config(RunDir(site / "run"), ["rl.tasks.0.options.literal=CANARY-wrong"]), Intent.RESUME)

    as_a_colleague(site / "run", monkeypatch)
    assert k3train.Run(site / "run").status()["step"] == 2
    assert load_config("tiny", [f"model.pretrained={site / 'run'}"]).model.num_hidden_layers == 1
    adopted = adopted_config(str(site / "remote"), [f"run.dir={tmp_path / 'new'}"], print)
    for config, intent in ((RunDir(site / "run").config(), Intent.RESUME), (adopted, Intent.ADOPT)):
        with pytest.raises(ValueError, match=r"(?s)variable needs .* K3_KEY.*options.literal, .*Give it again"):
            check_run(config, intent)
    with pytest.raises(ValueError, match=r"(?s)slurm.setup.3 needs .* K3_SHELL.*slurm.setup.0"):
        Submission(RunDir(site / "run").config(), Intent.RESUME)


@pytest.mark.slow
@pytest.mark.promise
@pytest.mark.xdist_group("slurm")
def test_nothing_that_others_can_read_has_a_secret(cluster, planted, webhook, tmp_path, monkeypatch):
    site = tmp_path / "site"
    run = site / "run"
    monkeypatch.setenv("K3_HOOK", f"{cluster.serve(webhook.url)}/CANARY-variable")
    observed = [f"mlflow.uri=sqlite:///{site}/mlflow.db", "mlflow.enabled=true", "alerts.webhook=${oc.env:K3_HOOK}"]
    said = k3("submit", *planted, *observed).stdout
    assert k3train.Run(run).wait(200)["state"] == "finished" and webhook.bodies
    wait_for(cluster.is_empty, "the job to end")
    said += k3("resume", run, "--local", "train.steps=3", "judge.instructions=CANARY-changed").stdout
    assert "judge.instructions" in events(run, "config_changed")[0]["changes"]
    assert "reward" in k3("eval", run.rename(site / "moved"), "--sequences=1").stdout
    (site / "moved").rename(run)

    as_a_colleague(run, monkeypatch)
    monkeypatch.delenv("K3_HOOK")
    said += k3("report", run).stdout + k3("config", run).stdout
    said += k3("checkpoint", "export", run, "--out", site / "export").stdout
    assert "K3_KEY" in refusal("resume", run, "--local", "train.steps=4")
    assert leaks(site) == [] and "CANARY" not in said
    assert list(site.glob("mlartifacts/**/report.html")) and list(run.glob("logs/slurm/*_submission.sh"))


@pytest.mark.slow
def test_the_values_that_an_earlier_release_stored_do_not_reach_mlflow(tmp_path):
    from k3train.oncall.ui import sync

    run = RunDir(shutil.copytree(ROOT / "tests/frozen/v1/rl/run", tmp_path / "run"))
    run.config_file.write_text(run.config_file.read_text().replace("setup: []", "setup: [CANARY-yaml]"))
    attempt = run.path / "attempts/0001/config.json"
    attempt.write_text(attempt.read_text().replace('"options": {}', '"options": {"user": "CANARY-attempt"}'))
    run.record(1, ConfigChanged(changes={"rl.tasks": ([], [{"options": {"key": "CANARY-event"}}])}))
    sync(run, f"sqlite:///{tmp_path}/mlflow/mlflow.db")
    assert leaks(tmp_path / "mlflow") == [] and list(tmp_path.glob("mlflow/**/report.html"))
    assert run.config().slurm.setup == ("CANARY-yaml",) and "CANARY" not in json.dumps(as_dict(run.config()))


def test_a_changed_value_is_seen_and_not_shown(planted):
    run = saved(*planted)
    check_same_experiment(run.config(), load_config(planted[0], planted[1:]), 1, str, str)
    changed = load_config(planted[0], [*planted[1:], "rl.tasks.0.options.literal=CANARY-other"])
    with pytest.raises(ValueError, match=r"another experiment.*rl.tasks.*in place of") as refused:
        check_same_experiment(run.config(), changed, 1, str, str)
    changes = changes_since(as_dict(run.config()), as_dict(changed))
    assert list(changes) == ["rl.tasks"] and "CANARY" not in f"{refused.value}{changes}{describe(changes)}"


def test_a_runs_config_serves_for_a_new_run(planted, tmp_path):
    run = saved(*planted)
    assert load_config(run.config_file, [f"run.dir={tmp_path / 'new'}"]).slurm == run.config().slurm
    assert "true wandb login CANARY-wandb" in run.config().slurm.setup


def test_a_variable_is_filled_in_by_the_kind_of_setting_that_gets_it(monkeypatch):
    monkeypatch.setenv("A", "/a")
    config = load_config("tiny", ["run.dir=${oc.env:A}/b", "judge.instructions=${run.dir} ${run.seed}", "run.seed=3"])
    assert (config.run.dir, config.judge.instructions) == ("/a/b", "${oc.env:A}/b 3")
    assert load_config("tiny", ["run.dir=${oc.env:K3_UNSET, ${oc.env:A}/c}"]).run.dir == "/a/c"
    with pytest.raises(ValueError, match=r"run.name is saved where others can read it"):
        load_config("tiny", ["judge.options.key=${oc.env:A}", "run.name=${judge.options.key}"])
    with pytest.raises(ValueError, match=r"run.dir needs the environment variable K3_UNSET"):
        load_config("tiny", ["run.dir=${oc.env:K3_UNSET}"])


@pytest.mark.parametrize(
    ("written", "used"),
    [
        (r"\${oc.env:A} ${oc.env:A}", "${oc.env:A} ${b}"),
        (r"C:\\${oc.env:A}", r"C:\${b}"),
        (r"\\\${x} \\\${oc.env:A}\ ", r"\${x} \${oc.env:A}\ "),
        ("${oc.env:K3_UNSET, 'a b'}", "a b"),
        ("${oc.env:K3_UNSET,null}", None),
    ],
)
def test_escapes_and_defaults_survive_saving(written, used, tmp_path, monkeypatch):
    monkeypatch.setenv("A", "${b}")
    run = saved("tiny", f"run.dir={tmp_path / 'run'}", f"judge.instructions={json.dumps(written)}")
    (tmp_path / "shown.yaml").write_text(as_yaml(run.config()))
    for config in (run.config(), load_config(tmp_path / "shown.yaml")):
        assert resolved("judge.instructions", config.judge.instructions) == used


def test_the_shell_gets_a_variable_whole_in_any_quotes():
    line = """printf '<%s>' ${oc.env:A} "it's ${oc.env:A}" 'a "${oc.env:A}' ${oc.env:B,none}"""
    done = subprocess.run(["/bin/bash", "-c", for_the_shell(line)], env={"A": "a $(b) *"}, capture_output=True)
    assert done.stdout == b"""<a $(b) *><it's a $(b) *><a "a $(b) *><none>"""


@pytest.mark.parametrize("password", ["CANARY/CANARY", "1/CANARY", "CANARY@CANARY", "CANARY#CANARY", "1?CANARY=CANARY"])
def test_a_password_in_a_uri_may_have_any_character(password, monkeypatch):
    from urllib.parse import unquote, urlsplit

    monkeypatch.setenv("PASSWORD", password)
    uri = f"http://me:{password}@127.0.0.1:9/a"
    literal = load_config("tiny", [f"mlflow.uri={uri}"])
    named = load_config("tiny", ["mlflow.uri=http://me:${oc.env:PASSWORD}@127.0.0.1:9/a"])
    assert as_dict(literal)["mlflow"]["uri"] == "http://127.0.0.1:9/a" == redact(uri)
    assert "uri: http://me:${oc.env:PASSWORD}@127.0.0.1:9/a" in as_public_yaml(named)
    for parts in (urlsplit(tracking_uri(config)) for config in (literal, named)):
        assert (parts.hostname, unquote(parts.password)) == ("127.0.0.1", password)
    with pytest.raises(ValueError, match=r"judge.url holds a user name or a password"):
        load_config("tiny", [f"judge.url={uri}"])


def test_the_query_of_a_tracking_uri_is_private(tmp_path):
    uri = "postgresql://127.0.0.1/a?sslmode=require&pwd=CANARY@CANARY"
    assert saved("tiny", f"run.dir={tmp_path}", f"mlflow.uri={uri}").config().mlflow.uri == uri
    assert leaks(tmp_path) == []


def test_unfinished_lengths_know_their_options_without_holding_them(planted, tmp_path):
    file = locate(tmp_path / "site/lengths.json.unfinished")
    stats = ResumableRolloutStats(load_config(planted[0]), 1, None, file)
    stats.lengths["general", False]["a"].append(1)
    stats.save()
    assert leaks(tmp_path / "site") == [] and ResumableRolloutStats(load_config(planted[0]), 1, None, file).lengths
    with pytest.raises(
        ValueError, match=r"other settings \(rl.tasks.0.options.literal: <private:\w+> -> <private:\w+>\)"
    ):
        ResumableRolloutStats(load_config(planted[0], ["rl.tasks.0.options.literal=other"]), 1, None, file)
    remove_saved_stats(file)
    assert os.listdir(tmp_path / "site") == []


def test_the_runs_own_code_gets_no_value_on_its_command_line(tmp_path):
    run = saved("tiny", f"run.dir={tmp_path / 'run'}")
    code = CodeSnapshot(tmp_path / "code")
    (code.folder / "k3train/cli").mkdir(parents=True)
    (code.folder / "k3train/__init__.py").touch()
    (code.folder / "k3train/cli/main.py").write_text(
        "import sys\ndef main(): print(sys.orig_argv, sys.argv, sep='\\n')"
    )
    wanted = load_run_config(run, ["slurm.setup=wandb login CANARY"])
    listed, received = code.resume(run, wanted, []).splitlines()
    assert "CANARY" not in listed and "wandb login CANARY" in received

    with pytest.raises(ValueError, match=r"cannot keep slurm.setup.0 private.*--new-code"):
        code.check_keeps_secrets(run, wanted, print)
    warnings = []
    code.check_keeps_secrets(run, load_run_config(run, ["slurm.options.mem=1T"]), warnings.append)
    assert "slurm.options.mem" in warnings[0]
    run.save_config(wanted)  # It would now read markers.
    with pytest.raises(ValueError, match="--new-code"):
        code.check_keeps_secrets(run, wanted, print)


@pytest.mark.parametrize("key", ["mlflow.uri", "alerts.webhook"])
def test_a_start_is_refused_without_the_variable_of_a_uri(key, tmp_path):
    config = load_config("tiny", [f"run.dir={tmp_path / 'run'}", "mlflow.enabled=true", f"{key}=${{oc.env:K3_UNSET}}"])
    for begin in (Submission, lambda config: Attempts(config, JobEnvironment.local(1))):
        with pytest.raises(ValueError, match=f"{key} needs the environment variable K3_UNSET"):
            begin(config)
    assert os.listdir(tmp_path) == []
