import pytest

from k3train.config.slurm import SlurmConfig
from k3train.launch.common.faults import Fault, classify
from k3train.launch.slurm.client import SlurmJobStatus
from k3train.launch.slurm.exclusion import fit
from k3train.launch.supervisor.restart_policy import JobSnapshot, PastFailure, decide


def raised(message, *types, node="a", time=0.0):
    return Fault("raised", message, node, 3, time, types or ("RuntimeError",))


KILLED = Fault("killed", "was killed by SIGKILL", "b", 9, time=5.0)
ECHO = raised("[gloo/transport/tcp/pair.cc:547] Connection closed by peer", time=1.0)
OUT_OF_MEMORY = raised("CUDA out of memory. Tried to allocate 2.00 GiB", "OutOfMemoryError", "RuntimeError")
ON_SLURM = {"job": SlurmJobStatus.RUNNING, "nodes": 4}


def actions(faults, steps, **situation):
    """Returns what is decided when `faults` come after each of `steps`."""
    past = []
    done = []
    for step in steps:
        now = JobSnapshot(**{"limit": 2, "step": step} | situation)
        decision = decide(faults, past, now)
        past += [decision.as_past_failure(now)] if decision.counts else []
        done.append(decision.action)
    return done


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (Fault("lost", "has lost its agent", "a"), "node"),
        (raised("CUDA error: uncorrectable ECC error encountered", "AcceleratorError"), "gpu"),
        (raised("NCCL error in: ProcessGroupNCCL.cpp, unhandled cuda error", "DistError"), "gpu"),
        (raised("NCCL communicator was aborted on rank 3", "DistError"), "network"),
        (raised("wait timeout after 1800000ms", "DistStoreError", "DistError"), "network"),
        (Fault("killed", "was aborted by NCCL's watchdog"), "network"),
        (ECHO, "network"),
        (raised("CUDA error: device-side assert triggered"), "crash"),
        (raised("a GPU is lost: train.device=cuda needs GPU 7"), "gpu"),
        (OUT_OF_MEMORY, "out_of_memory"),
        (raised("DefaultCPUAllocator: can't allocate memory"), "out_of_memory"),
        (raised("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), "out_of_memory"),
        (raised("the loss was not finite", "NotFinite", "K3Error"), "not_finite"),
        (raised("data/nccl-notes has a damaged shard", "InputError", "K3Error"), "bad_input"),
        (raised("[Errno 116] Stale file handle", "OSError"), "storage"),
        (raised("s3://a/b: Connection reset", "OSError"), "storage"),
        (raised("index out of range", "IndexError"), "crash"),
        (Fault("overdue", "made no progress"), "hang"),
        (KILLED, "killed"),
    ],
)
def test_each_failure_has_its_class(fault, kind):
    assert classify(fault) == kind == decide([fault], [], JobSnapshot(1)).kind


def test_the_cause_is_named_and_not_its_echoes():
    assert decide([ECHO] * 1000 + [KILLED], [], JobSnapshot(1)).reason == "rank 9 on b was killed by SIGKILL"
    frozen = Fault("frozen", "does not answer", "c", 7, time=9.0)
    assert decide([Fault("overdue", "made no progress", "a", 0), frozen, ECHO], [], JobSnapshot(1)).cause == frozen


def test_restarts_without_progress_are_bounded_and_progress_resets_the_count():
    assert actions([KILLED], [5, 5, 5]) == ["restart", "restart", "fail"]
    assert actions([KILLED], [5, 5, 6, 6, 7, 7, 7]) == ["restart"] * 6 + ["fail"]
    assert actions([KILLED], [9, 3, 8]) == ["restart", "restart", "fail"]  # A replay is no progress.
    assert actions([KILLED], [5], limit=0) == ["fail"]
    past = [PastFailure("killed", "", "b", 9, 0)] * 2
    assert decide([KILLED], past, JobSnapshot(2, step=8, checkpoint_step=8)).action == "restart"


def test_a_fault_that_will_repeat_stops_the_run_with_its_reason():
    for types in (("NotFinite", "K3Error"), ("InputError", "K3Error"), ("StorageOutage", "K3Error")):
        decision = decide([raised("this is why", *types), ECHO], [], JobSnapshot(9))
        assert (decision.action, decision.reason) == ("fail", "this is why")
    for fault in (OUT_OF_MEMORY, raised("index out of range", "IndexError")):
        assert actions([fault], [5, 6, 6], limit=9) == ["restart", "restart", "fail"]
    past = [PastFailure("out_of_memory", "other figures", "a", 0, 0)]
    assert "train.micro_batch" in decide([OUT_OF_MEMORY], past, JobSnapshot(9)).reason


def test_a_rollback_restarts_the_ranks_and_does_not_count_as_a_failure():
    faults = [ECHO, raised("rolling back to step 4", "RollingBack", "K3Error", time=2.0)]
    assert actions(faults, [5, 5], limit=0) == ["restart"] * 2 and decide(faults, [], JobSnapshot(0)).kind == "spike"


def test_an_outage_of_storage_does_not_use_up_the_restarts_in_seconds():
    fault = raised("Input/output error", "OSError")
    failure = PastFailure("storage", "", "a", 0, 0)
    assert [decide([fault], [failure] * n, JobSnapshot(9)).backoff for n in range(4)] == [0, 15, 45, 105]


@pytest.mark.parametrize("faults", [[], [KILLED]], ids=["saved", "cut short"])
@pytest.mark.parametrize(
    ("situation", "expected"),
    [
        ({"signal": "SIGTERM"}, ("user_stop", "stop")),
        ({"signal": "SIGUSR2", "job": SlurmJobStatus.RUNNING}, ("time_limit", "requeue")),
        ({"signal": "SIGTERM", "job": SlurmJobStatus.TIMED_OUT}, ("time_limit", "requeue")),
        ({"signal": "SIGTERM", "job": SlurmJobStatus.RUNNING}, ("preempted", "requeue")),
        ({"signal": "SIGUSR2", "job": SlurmJobStatus.REQUEUED}, ("preempted", "requeue")),
        ({"signal": "SIGTERM", "job": SlurmJobStatus.PREEMPTED}, ("preempted", "requeue")),
        ({"signal": "SIGTERM", "job": SlurmJobStatus.CANCELLED}, ("user_stop", "stop")),
        ({"signal": "SIGUSR2", "job": SlurmJobStatus.RUNNING, "stop_requested": True}, ("user_stop", "stop")),
    ],
)
def test_an_interruption_never_counts_as_a_failure(faults, situation, expected):
    decision = decide(faults, [], JobSnapshot(0, **situation))
    assert (decision.kind, decision.action, decision.counts) == (*expected, False)


def excluded(decision):
    return decision.action, [fault.node for fault in decision.exclude]


def test_a_dead_node_is_replaced_by_a_spare_or_by_the_queue():
    faults = [ECHO, Fault("lost", "has lost its agent", "c"), Fault("dead", "cannot be started", "c")]
    assert excluded(decide(faults, [], JobSnapshot(1, spares=0, **ON_SLURM))) == ("restart", ["c"])
    assert excluded(decide(faults, [], JobSnapshot(1, spares=-1, **ON_SLURM))) == ("requeue", ["c"])
    assert excluded(decide(faults, [], JobSnapshot(1, spares=1, viable=False, **ON_SLURM))) == ("requeue", ["c"])
    assert excluded(decide(faults, [], JobSnapshot(1, spares=-1))) == ("fail", [])
    assert actions(faults, [0, 0, 0], spares=-1, **ON_SLURM) == ["requeue", "requeue", "fail"]


def test_a_job_that_slurm_is_ending_blames_only_what_slurm_has_down():
    faults = [Fault("dead", "cannot be started", node) for node in "abcd"]
    now = JobSnapshot(1, nodes=4, spares=-4, job=SlurmJobStatus.REQUEUED, signal="SIGTERM", down=frozenset("c"))
    assert excluded(decide(faults, [], now)) == ("requeue", ["c"])
    assert excluded(decide(faults[1:], [], JobSnapshot(1, spares=-3, down=frozenset("c"), **ON_SLURM))) == (
        "requeue",
        ["c"],
    )


def test_a_preflight_that_most_nodes_fail_is_not_their_fault():
    faults = [Fault("unfit", f"{node} cannot use the folder.", node, types=["K3Error"]) for node in "abc"]
    assert excluded(decide(faults[:1], [], JobSnapshot(0, spares=0, **ON_SLURM))) == ("restart", ["a"])
    decision = decide(faults, [], JobSnapshot(5, spares=-2, **ON_SLURM))
    assert excluded(decision) == ("fail", []) and "2 more of the 4 nodes" in decision.reason
    alone = JobSnapshot(5, spares=-1, job=SlurmJobStatus.RUNNING)
    wrong = Fault("unfit", "", "a", types=["ArithmeticError"])
    assert [excluded(decide([fault], [], alone)) for fault in (faults[0], wrong)] == [("fail", []), ("requeue", ["a"])]


def test_a_node_that_keeps_failing_is_left_out():
    broken = raised("CUDA error: uncorrectable ECC error")
    vague = raised("CUDA error: unspecified launch failure")
    assert excluded(decide([broken], [], JobSnapshot(5, spares=1, **ON_SLURM))) == ("restart", ["a"])
    assert excluded(decide([vague], [], JobSnapshot(5, **ON_SLURM))) == ("restart", [])
    assert excluded(decide([vague], [PastFailure("gpu", "", "a", 0, 0)], JobSnapshot(5, **ON_SLURM))) == (
        "requeue",
        ["a"],
    )
    frozen = Fault("frozen", "does not answer", "a", 0)
    past = [PastFailure("hang", "", "a", 0, 0)]
    assert excluded(decide([frozen], past, JobSnapshot(5, spares=1, **ON_SLURM))) == ("restart", ["a"])
    assert excluded(decide([frozen], past, JobSnapshot(5, **ON_SLURM))) == ("restart", [])


def test_exclusion_never_asks_for_more_than_the_partition_has():
    slurm = SlurmConfig(nodes=2, spare_nodes=2)
    five = dict.fromkeys("abcde", True)
    assert fit(slurm, ["a", "elsewhere"], five) == (4, ["a"])
    assert fit(slurm, ["a"], five | {"b": False}) == (3, ["a"])
    assert fit(slurm, list("cba"), five | {"c": False, "e": False}) == (2, list("ca"))
    assert fit(slurm, list("dcba"), five) == (2, list("cba"))
