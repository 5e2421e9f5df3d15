"""One run on a real Slurm cluster survives a series of faults, and ends as the unbroken run does."""

import collections
import os

import pytest

from k3train.rundir import RunDir
from tests.support.cluster import started_cluster
from tests.support.commands import events, k3, k3_json, submission
from tests.support.fault_injector import FaultInjector, Site
from tests.support.faults import ENDLESS, assert_as_if_unbroken
from tests.support.gateway import gateway_to, use_credentials_file, write_credentials
from tests.support.jobs import OVER_THE_FABRIC
from tests.support.services import small_disk, wait_for

SETTINGS = [*ENDLESS, "parallel.pp=2", "parallel.tp=2", "parallel.ep=2", "checkpoint.every_steps=2"]
BOUNDS = [
    "resilience.hang_timeout_seconds=6",
    "resilience.link_timeout_seconds=60",
    "resilience.max_restarts_without_progress=8",
    "checkpoint.remote_timeout_seconds=5",
    "checkpoint.remote_ranks=4",
]


@pytest.fixture
def site(tmp_path, text_data, s3, s3_server, monkeypatch):
    """Five nodes, which Slurm does not give up during a cut; a small shared disk; and S3 with keys that can expire."""
    credentials = tmp_path / "credentials"
    use_credentials_file(credentials, monkeypatch)
    write_credentials(credentials, 0)
    with (
        small_disk(tmp_path / "disk", 512) as full_disk,
        started_cluster(5, CONF="SlurmdTimeout=300") as cluster,
        gateway_to(s3_server) as gateway,
    ):
        cluster.use(monkeypatch)
        monkeypatch.setenv("AWS_ENDPOINT_URL", cluster.serve(gateway.url))
        yield Site(cluster, tmp_path / "disk/run", text_data, s3, full_disk, s3_server, gateway, credentials)


def soak(site, ranks, seed, faults, names=None):
    """Runs a job on two nodes with one spare, injects the faults, and compares the result with an unbroken run."""
    run = site.run
    cluster = site.cluster
    settings = [*SETTINGS, f"parallel.dp={ranks // 4}"]
    tiers = [
        f"checkpoint.local_dir={cluster.local}",
        "checkpoint.local_every_steps=1",
        f"checkpoint.remote={site.remote}",
    ]
    nodes = [f"slurm.ranks_per_node={ranks // 2}", "slurm.spare_nodes=1", "mlflow.enabled=false"]
    k3(*submission(run, site.data, *settings, *BOUNDS, *tiers, *nodes), env=OVER_THE_FABRIC)
    injector = FaultInjector(site, seed)
    injector.inject(faults, names)
    k3("stop", run)
    wait_for(cluster.is_empty, "the job to end")
    assert [process for node in cluster.nodes for process in cluster.processes_on(node)] == []
    k3("resume", run, "--local", "checkpoint.local_dir=null", f"train.steps={k3_json('status', run)['step'] + 2}")
    assert_as_if_unbroken(run, site.data, *settings)
    assert k3_json("checkpoint", "list", run)[-1]["tiers"][-2:] == ["shared", "remote"]

    lines = RunDir(run).metrics.entries()
    steps = lines[-1]["step"]
    print(f"{faults} faults on {cluster('sinfo', '--version').strip()}: {dict(injector.done)}")
    print(f"{len(events(run, 'start'))} attempts, {steps} steps, {len(lines) - steps} replayed")
    print(f"resumed from {dict(collections.Counter(event['tier'] for event in events(run, 'resume')))}")
    print(f"skipped {len(events(run, 'checkpoint_skipped'))} checkpoints")
    print(f"{len(events(run, 'node_excluded'))} nodes excluded, {len(events(run, 'job_revived'))} jobs revived")


@pytest.mark.xdist_group("s3")
@pytest.mark.slow
def test_short(site):
    names = ["kill_in_a_save", "truncate_shards", "kill_in_a_restart", "fill_the_disk", "freeze_in_a_load", "stall_s3"]
    names += ["expire_credentials", "hide_the_data"]
    soak(site, 4, 1, len(names), names)


@pytest.mark.soak
@pytest.mark.timeout(0)
def test_long(site):
    soak(site, 8, int(os.environ.get("SOAK_SEED", 1)), int(os.environ.get("SOAK_FAULTS", 200)))
