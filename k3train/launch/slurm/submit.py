"""Submits a config as a Slurm job through submitit. The batch script runs the supervisor, which starts the agents.

This is the one place that uses submitit's private script text.
"""

from __future__ import annotations

import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from submitit import SlurmExecutor
from submitit.core.utils import FailedJobError

from k3train.config import Config
from k3train.config.deferred import texts_in
from k3train.config.parallel_checks import fit_to_ranks
from k3train.config.secrets import TRACKING_VARIABLE, without_credentials, without_values
from k3train.config.serialize import as_dict
from k3train.config.slurm import SlurmConfig, time_limit_minutes
from k3train.data.sources import data_warnings, named_sources, prepared
from k3train.errors import InputError, K3Error
from k3train.launch.activity import refuse_if_queued
from k3train.launch.benchmarks.job_config import check_side_job
from k3train.launch.engines.checks import check_servers, missing_command
from k3train.launch.memory_check import node_request
from k3train.launch.prepare_run import claiming, preparing_start
from k3train.launch.slurm import client, exclusion, user_code
from k3train.launch.slurm.client import job_is_over
from k3train.launch.slurm.code_snapshot import CodeSnapshot
from k3train.launch.slurm.environment import check_environment, partition_of, withheld
from k3train.launch.slurm.job_main import run_job
from k3train.launch.slurm.launcher import agent_step
from k3train.launch.slurm.resources import node_gpus
from k3train.launch.slurm.watchdog_job import FIRST_LOOK_SECONDS, WatchdogJob
from k3train.launch.supervisor.sidecars import check_mlflow_and_webhook
from k3train.launch.supervisor.topology import split_groups
from k3train.launch.validate import check_run
from k3train.monitoring.mlflow.client import tracking_uri
from k3train.monitoring.provenance import code_digest, code_name, source_commit
from k3train.orchestrator.pretrained_source import pretrained_if_readable
from k3train.rundir import RunDir
from k3train.rundir.experiment import Intent
from k3train.rundir.jobs import record_job
from k3train.rundir.lease import wait_until_free
from k3train.rundir.parent import read_parent
from k3train.storage.sharing import restoring_umask

# Why k3train could not follow a job with one of these options.
_REFUSED_OPTIONS = {
    "clusters": "submit from that cluster's login node",
    **dict.fromkeys(("parsable", "quiet", "wait"), "k3train reads the job's id from what sbatch prints"),
    "test-only": "use --dry-run",
}
# Runs the supervisor in the background, so that the script can pass signals on and requeue the job if it is killed.
_SUPERVISOR_WRAPPER = """\
set +e # A signal interrupts wait, and that must not end the script.
{command} &
supervisor=$!
for name in TERM USR1 USR2 HUP; do trap "kill -$name $supervisor" $name; done
while kill -0 $supervisor 2>/dev/null; do wait $supervisor; done
wait $supervisor; status=$?
# Only a supervisor that was killed has not arranged what comes next.
if ((status > 128)) && [[ $(squeue -h -j "$SLURM_JOB_ID" -o %T) == RUNNING ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status"""


class _Executor(SlurmExecutor):
    """submitit's executor, with the wrapper around its command.

    submitit saves the script with the run, where others can read it. So that script has markers in place of private
    values (settings that may hold a secret), and sbatch gets the file `real_script`, which has the values, instead.
    """

    real_script: str
    withheld: list[str]  # The variables that sbatch must not see.

    @classmethod
    def affinity(cls) -> int:
        return 2  # Always available, so that a script can be printed where there is no Slurm.

    @property
    def _submitit_command_str(self) -> str:
        return _SUPERVISOR_WRAPPER.format(command=super()._submitit_command_str)

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        return ["env", *(f"-u{name}" for name in self.withheld), "sbatch", self.real_script]

    def script(self) -> str:
        return self._make_submission_file_text(self._submitit_command_str, "")


def as_job(config: Config) -> tuple[Config, int, int]:
    """Returns the config fitted to the job's device and number of ranks, the GPUs per node, and the ranks per node."""
    slurm = config.slurm.resolved()
    device = config.train.device
    gpus = node_gpus(config)
    if device == "cuda" and not gpus:
        raise InputError("train.device=cuda needs slurm.gpus_per_node above 0. For CPUs, set train.device=cpu.")
    # A job that asks for GPUs uses them or fails, unless the user has said otherwise.
    asked = any(map(config.was_typed, ("slurm.gpus_per_node", "slurm.options", "slurm.options.gres")))
    chose_cpu = device == "cpu" and (config.was_typed("train.device") or not asked)
    config = config.replace(train={"device": "cuda" if gpus and not chose_cpu else "cpu"})
    ranks_per_node = slurm.ranks_per_node or gpus or 1
    source = f"slurm.nodes={slurm.nodes} * slurm.ranks_per_node={ranks_per_node}"
    return fit_to_ranks(config, slurm.nodes * ranks_per_node, source), gpus, ranks_per_node


class Submission:
    """A job that is about to be submitted. Constructing it validates all that it can, and changes nothing.

    Unless it is given `new_code`, a run that has trained on Slurm keeps its snapshot of the code. If that holds another
    k3train than this one, it is `own_code`, and the job must be submitted with `hand_over` instead of `submit`.
    """

    def __init__(self, config: Config, intent: Intent = Intent.TRAIN, *, new_code: bool = False) -> None:
        self._intent = intent
        self.config, self.gpus, self.ranks_per_node = as_job(config)
        self._run = RunDir(config.run.dir)
        if {"%", "\\", ":"} & set(config.run.dir):
            raise InputError(f"run.dir={config.run.dir} has %, \\ or :, which a log's path or PYTHONPATH cannot hold")
        for name in _REFUSED_OPTIONS.keys() & config.slurm.sbatch_flags.keys():
            raise InputError(f"slurm.options cannot have {name}: {_REFUSED_OPTIONS[name]}")
        self.warnings = check_environment(config.slurm) + _credential_warnings(config)
        self._choose_code(new_code)
        # The checks load the plugins, and must see the text that the job will run.
        with user_code.importing_from(self._kept_user_folder):
            check_mlflow_and_webhook(self.config)
            notes = check_run(self.config, intent)
        check_side_job(self.config, on_slurm=True)
        check_servers(self.config, self.gpus)
        if missing := missing_command(self.config):
            self.warnings.append(f"on this machine, {missing}")
        self.previews = notes.previews
        self.warnings += notes.warnings
        self.warnings += split_groups(self.config.parallel, config.slurm.nodes, self.ranks_per_node)
        self.warnings += [
            warning["reason"] for warning in data_warnings(self.config, pretrained_if_readable(self.config))
        ]

    def _choose_code(self, new_code: bool) -> None:
        """Decides which k3train and which text of the user's modules the job runs."""
        last = None if new_code else CodeSnapshot.of_last_job(self._run)
        has_trained = self._run.metrics.size() > 0 or read_parent(self._run) is not None
        self.own_code = last if last and has_trained and last.has_other_k3train else None
        keeps_user_code = has_trained or self._intent == Intent.RESUME
        self._kept_user_folder = last.user_folder if last and keeps_user_code else None

        found = user_code.collect(self.config.plugin_classes, self._kept_user_folder)
        self._user_files = found.files
        self._code = CodeSnapshot.of_this_package(self._run, found.files)
        if self.own_code and not self.own_code.pins_user_code and found.files:
            self.warnings.append(
                "the run's own k3train does not copy your modules, so the job imports them from where they are. "
                "With --new-code they are copied"
            )
        else:
            self.warnings += found.warnings

    def _executors(self, *variants: SlurmConfig) -> Iterator[_Executor]:
        """Yields an executor for each variant of the ``slurm`` section: as written, resolved, or with markers.

        Slurm is asked only once for all of them.
        """
        slurm = self.config.slurm.resolved()
        request = node_request(self.config, self.gpus, self.ranks_per_node)
        defaults = request.defaults()
        if "network" not in slurm.options and client.has_slingshot():
            defaults["network"] = "job_vni"  # Or an agent that is started again could not reach the others.
        wanted = exclusion.request(self._run, exclusion.whole_job(self.config).resolved(), partition_of(slurm))
        for variant in variants:
            executor = self._executor(
                variant, request.cpus, defaults, replace(wanted, user_exclude=variant.options.get("exclude"))
            )
            executor.update_parameters(gpus_per_node=None if slurm.gres_gpus else self.gpus or None)
            yield executor

    def _executor(
        self, slurm: SlurmConfig, cpus_per_task: int, defaults: dict[str, str | bool], wanted: exclusion.NodeExclusion
    ) -> _Executor:
        options = {name: value for name, value in slurm.sbatch_flags.items() if name != "cpus-per-task"} | defaults
        if wanted.exclude:
            options["exclude"] = wanted.exclude
        if exclusion.whole_job(self.config).spare_nodes:
            options["no-kill"] = True
        step = shlex.join(agent_step(slurm, cpus_per_task))
        code = f"export PYTHONPATH={shlex.quote(self._code.python_path())}${{PYTHONPATH:+:$PYTHONPATH}}"
        executor = _Executor(self._run.logs / "slurm", python=f"{shlex.quote(sys.executable)} -P")
        executor.update_parameters(
            nodes=wanted.nodes,
            ntasks_per_node=1,
            cpus_per_task=cpus_per_task,
            partition=slurm.partition,
            account=slurm.account,
            qos=slurm.qos,
            time=time_limit_minutes(slurm.time),
            signal_delay_s=slurm.warning_seconds,
            job_name=options.pop("job-name", self.config.run.name),
            wckey=None,
            setup=[*slurm.setup, code, f"# The supervisor starts the agent of each node by: {step} ..."],
            stderr_to_stdout=True,
            additional_parameters={"time": slurm.time, "requeue": True, **options},
            use_srun=False,
        )
        return executor

    def script(self) -> str:
        """Returns the batch script for the user to read, with private values, and variables as they were written."""
        (executor,) = self._executors(self.config.slurm)
        return executor.script()

    @restoring_umask()
    def hand_over(self, warn: Callable[[str], None], *, dry_run: bool = False) -> str:
        """Has `own_code` submit the job, or with `dry_run` print its script. Returns what that printed."""
        assert self.own_code
        this = code_name(code_digest(), source_commit())
        warn(f"the job runs the run's own k3train ({self.own_code}), not this one ({this}). --new-code changes that")
        self.own_code.check_keeps_secrets(self._run, self.config, warn)
        flags = ["--force", "--dry-run"] if dry_run else ["--force"]  # The caller has checked the fit.
        with ExitStack() as stack:
            if not dry_run:
                refuse_if_queued(self._run)
                wait_until_free(self._run, job_is_over)
                for warning in stack.enter_context(claiming(self.config, self._intent)):
                    warn(warning)
            stack.enter_context(_credentials_exported(self.config))
            return self.own_code.resume(self._run, self.config, flags)

    @restoring_umask()
    def submit(self, warn: Callable[[str], None]) -> str:
        """Saves the config and the code in the run directory, submits the job, and returns its id."""
        run = self._run
        if not shutil.which("sbatch"):
            raise InputError(
                "sbatch is not on the PATH. Submit from a Slurm login node; or train on this machine with k3 train; "
                "or print the batch script with --dry-run."
            )
        slurm = self.config.slurm
        if (missing := missing_command(self.config)) and not (slurm.setup or slurm.srun_flags or slurm.python):
            raise InputError(f"{missing}. If only the nodes have it, make it available in slurm.setup.")
        refuse_if_queued(run)
        last_attempt = wait_until_free(run, job_is_over)
        for _, path in named_sources(self.config):
            prepared(path)
        with preparing_start(self.config, self._intent) as warnings:
            for warning in warnings:
                warn(warning)
            self._code.write(self._user_files)
            for warning in self._code.share():
                warn(warning)
            job_id = self._sbatch()
        record_job(run, job_id, last_attempt)
        self._queue_watchdog(job_id, warn)
        return job_id

    def _queue_watchdog(self, job_id: str, warn: Callable[[str], None]) -> None:
        """Queues the job's watchdog, a small second job that outlives it (see `watchdog_job`).

        Warns if that fails, or if a site's submit filter has forbidden requeues.
        """
        state = client.job_state(job_id)
        if state and not state.may_requeue:
            warn(f"Slurm will not requeue job {job_id}, so the run fails at its time limit or a preemption")
        try:
            with _credentials_exported(self.config):
                WatchdogJob(self._run, self.config.slurm, job_id, self._code).schedule(FIRST_LOOK_SECONDS)
        except K3Error as error:
            reason = without_values(str(error), texts_in("slurm.options", self.config.slurm.resolved().options))
            warn(f"job {job_id} has no watchdog, so it needs a person if it is killed whole or held: {reason}")

    def _sbatch(self) -> str:
        """Calls sbatch, and returns the job's id.

        The script with the private values is only a temporary file. Slurm keeps a copy, from which it also requeues the
        job.
        """
        slurm = self.config.slurm.resolved()
        real, public = self._executors(slurm, SlurmConfig.model_validate(as_dict(self.config)["slurm"]))
        with tempfile.NamedTemporaryFile("w", prefix="k3-", suffix=".sh") as file, _credentials_exported(self.config):
            file.write(real.script())
            file.flush()
            public.real_script = file.name
            public.withheld = withheld(slurm)
            try:
                return public.submit(run_job, str(self._run), self.ranks_per_node).job_id
            except FailedJobError as error:
                reason = without_values(str(error).strip(), texts_in("slurm.options", slurm.options))
                raise InputError(f"Slurm refused the job: {reason}") from None


def _credential_warnings(config: Config) -> list[str]:
    if "s3://" not in repr(config) or not os.environ.get("AWS_SESSION_TOKEN"):
        return []
    return [
        "AWS_SESSION_TOKEN is temporary, and the job keeps this value through every requeue. Unset the AWS_ keys, and "
        "use a credentials file or a credential_process, which are read again when the token expires"
    ]


@contextmanager
def _credentials_exported(config: Config) -> Iterator[None]:
    """Exports MLflow's URI while sbatch runs, if it has a password. The environment is its only way to the job."""
    before = dict(os.environ)
    if config.mlflow.enabled:
        uri = tracking_uri(config)
        if uri != without_credentials(uri):
            os.environ[TRACKING_VARIABLE] = uri
    try:
        yield
    finally:
        os.environ.pop(TRACKING_VARIABLE, None)
        os.environ.update(before)
