"""GPU faults from end to end: real ranks that print and abort, or raise, and then the restart policy."""

import os
import resource
import socket
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from k3train import load_config
from k3train.launch.common.faults import Fault
from k3train.launch.slurm.client import SlurmJobStatus
from k3train.launch.supervisor.restart_policy import JobSnapshot, decide
from k3train.launch.supervisor.supervisor import Supervisor
from k3train.oncall.next_steps import advice_for_failure
from k3train.rundir import RunDir, bad_nodes
from tests.support.gpu_errors import (
    FAILED_ASSERTION,
    HEARTBEAT_MONITOR,
    TIMEOUT,
    WARNING,
    by_watchdog,
    cuda_error,
    nccl_error,
    uncaught,
)
from tests.support.workers import wait_until, workers_of

ECC = "uncorrectable ECC error encountered"
ILLEGAL = "an illegal memory access was encountered"
ASSERT = "device-side assert triggered"
CUBLAS_FAILED = "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx( handle, opa, opb, m, n, k)`"
IB_RETRIES = "NET/IB: Got completion from peer 10.0.3.7<41233> with status=IBV_WC_RETRY_EXC_ERR(12) vendor_err=129"


def aborts(text):
    def end():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with open(2, "w", closefd=False) as stream:
            stream.write(text)
        os.abort()

    return end


def raises(message, kind=RuntimeError, printing=""):
    def end():
        os.write(2, printing.encode())
        raise kind(message)

    return end


def faults_of(folder, *endings, node="a"):
    """Runs a rank for each way to end, and returns their faults by rank."""
    with workers_of(lambda reporter: endings[reporter.rank](), len(endings), folder, name=node) as running:
        wait_until(running, lambda: len(running.faults) == len(endings))
    return sorted(running.faults, key=lambda fault: fault.rank)


def decisions(attempts, steps=None):
    """Returns the decision for each attempt's faults, on Slurm with a spare. By default all fail at one step."""
    past = []
    made = []
    for faults, step in zip(attempts, steps or [7] * len(attempts), strict=True):
        now = JobSnapshot(5, step=step, nodes=4, spares=1, job=SlurmJobStatus.RUNNING)
        made.append(decide(faults, past, now))
        past.append(made[-1].as_past_failure(now))
    return made


def outcomes(attempts, steps=None):
    return [(made.action, *(fault.node for fault in made.exclude)) for made in decisions(attempts, steps)]


# The class, and what follows when it happens once and then again on the same node.
BROKEN = "gpu", [("restart", "a"), ("restart", "a")]
DOUBTFUL = "gpu", [("restart",), ("restart", "a")]
BUG = "crash", [("restart",), ("fail",)]
NO_MEMORY = "out_of_memory", [("restart",), ("fail",)]
BYSTANDER = "network", [("restart",), ("restart",)]


def of_cuda(words, expected):
    return pytest.param(cuda_error(words), torch.AcceleratorError, words, expected, id=words)


def of_nccl(result, last_error, expected):
    return pytest.param(nccl_error(result, last_error), dist.DistBackendError, last_error, expected, id=last_error)


def of_others(message, expected):
    return pytest.param(message, RuntimeError, message, expected, id=message)


@pytest.mark.parametrize(
    ("message", "exception", "cause", "expected"),
    [
        of_cuda(ECC, BROKEN),
        of_cuda("uncorrectable NVLink error detected during the execution", BROKEN),
        of_cuda("CUDA-capable device(s) is/are busy or unavailable", BROKEN),
        of_cuda(ILLEGAL, DOUBTFUL),
        of_cuda("misaligned address", DOUBTFUL),
        of_cuda("unspecified launch failure", DOUBTFUL),
        of_cuda("Invalid access of peer GPU memory over nvlink or a hardware error", DOUBTFUL),
        of_cuda(ASSERT, BUG),
        of_cuda("no kernel image is available for execution on the device", BUG),
        of_cuda("out of memory", NO_MEMORY),
        of_nccl("cuda", "Cuda failure 'out of memory'", NO_MEMORY),
        of_nccl("cuda", "Cuda failure 2 'out of memory'", NO_MEMORY),
        of_nccl("cuda", "Failed to CUDA calloc 10485760 bytes", NO_MEMORY),
        of_nccl("cuda", "Failed to CUDA calloc async 608 bytes", NO_MEMORY),
        of_nccl("cuda", "Failed to CUDA malloc 536870912 bytes", NO_MEMORY),
        of_nccl("cuda", "Failed to CUDA host alloc 2147483648 bytes", NO_MEMORY),
        of_nccl("system", "Failed to malloc 33554432 bytes", NO_MEMORY),
        of_nccl("system", "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", NO_MEMORY),
        of_nccl("cuda", "Failed to bind NVLink SHARP (NVLS) Multicast memory: CUDA error 2 'out of memory'", NO_MEMORY),
        of_nccl("cuda", "Failed to bind NVLink SHARP (NVLS) Multicast memory: CUDA error 1 'invalid'", DOUBTFUL),
        of_nccl("cuda", f"Cuda failure 214 '{ECC}'", BROKEN),
        of_nccl("cuda", f"Cuda failure '{ASSERT}'", BUG),
        of_nccl("system", "nvmlDeviceGetHandleByIndex(5) failed: GPU is lost", BROKEN),
        of_nccl("remote", "socketProgress: Connection closed by remote peer node7<45074>", BYSTANDER),
        of_nccl("remote", IB_RETRIES, BYSTANDER),
        of_nccl("system", "NET/IB : mlx5_3:1 async fatal event: local catastrophic error", BYSTANDER),
        of_others("NVRM: Xid (PCI:0000:3b:00): 79, pid=4121, GPU has fallen off the bus.", BROKEN),
        of_others("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", NO_MEMORY),
        of_others(CUBLAS_FAILED, DOUBTFUL),
        of_others(f"Triton Error [CUDA]: {ECC}", BROKEN),
        of_others(f"Triton Error [CUDA]: {ILLEGAL}", DOUBTFUL),
        of_others("Triton Error [CUDA]: unknown error", DOUBTFUL),
        of_others(f"Triton Error [CUDA]: {ASSERT}", BUG),
        of_others("Triton Error [CUDA]: out of memory", NO_MEMORY),
        pytest.param(TIMEOUT, dist.DistBackendError, "ran for 1800041 milliseconds", BYSTANDER, id="timeout"),
    ],
)
def test_an_error_has_one_class_whichever_thread_meets_it(message, exception, cause, expected, tmp_path):
    """The ranks share a log, so the last one shows that none is given the words of another."""
    endings = raises(message, exception), aborts(by_watchdog(message)), aborts(uncaught(message)), aborts(WARNING)
    *faults, other = faults_of(tmp_path, *endings)
    for fault in faults[: 2 if message == TIMEOUT else 3]:
        first = decisions([[fault]])[0]
        assert (first.kind, outcomes([[fault]] * 2)) == expected
        assert cause in first.reason and "\n" not in first.reason and "frame #" not in first.reason
    assert other.message == "was killed by SIGABRT"
    assert by_watchdog(message) in (tmp_path / f"{socket.gethostname()}.log").read_text()


@pytest.mark.parametrize(
    ("cause", "kind"),
    [
        (cuda_error(ECC), "gpu"),
        (cuda_error(ASSERT), "crash"),
        (nccl_error("cuda", "Cuda failure 2 'out of memory'"), "out_of_memory"),
    ],
    ids=["ECC", "assert", "memory"],
)
def test_bystanders_never_outrank_the_cause_though_they_come_first(cause, kind, tmp_path):
    texts = by_watchdog(TIMEOUT), HEARTBEAT_MONITOR, by_watchdog(nccl_error("remote", ""))
    bystanders = faults_of(tmp_path, *map(aborts, texts), node="b")
    assert [decisions([[fault]])[0].kind for fault in bystanders] == ["network"] * 3
    assert bystanders[1].message.endswith("watchdog hang.") and bystanders[2].message.endswith("version 2.28.9")
    # Another group's watchdog has spoken first in this very rank.
    own = faults_of(tmp_path, aborts(by_watchdog(TIMEOUT, group=1) + by_watchdog(cause)))
    (decision,) = decisions([bystanders + own])
    assert (decision.kind, decision.cause.node) == (kind, "a")


def test_a_failed_assertion_is_a_crash_whatever_call_meets_it(tmp_path):
    flood = FAILED_ASSERTION * 2000  # Every thread prints it, which is more than a pipe holds.
    endings = raises(CUBLAS_FAILED, printing=FAILED_ASSERTION), aborts(flood + by_watchdog(cuda_error(ASSERT)))
    raised, aborted = faults_of(tmp_path, *endings)
    assert "index out of bounds" in raised.message and "index out of bounds" in aborted.message
    assert outcomes([[raised], [aborted]]) == [("restart",), ("fail",)]


def test_the_same_crash_is_known_by_its_words_and_not_its_numbers(tmp_path):
    first, again, another = faults_of(
        tmp_path,
        raises("worker 4121 lost <Buffer at 0x7f3009ed9eb0> in /tmp/tmpab_cdefg at 09:14:07"),
        raises("worker 977 lost <Buffer at 0x7fc91a8545ac> in /tmp/tmpzy0xwvut at 10:02:55"),
        raises("worker 4121 has no buffer"),
    )
    assert outcomes([[first], [again]])[-1] == ("fail",)
    assert outcomes([[first], [another]])[-1] == ("restart",)


def error_on(node, words=ILLEGAL, time=0.0):
    return Fault("raised", f"raised AcceleratorError: CUDA error: {words}", node, 3, time, ["RuntimeError"])


def test_an_illegal_access_that_follows_its_step_to_another_node_is_a_bug_and_clears_the_first():
    attempts = [[error_on("a")], [error_on("a", "misaligned address")], [error_on("spare")]]
    assert outcomes(attempts) == [("restart",), ("restart", "a"), ("fail",)]
    last = decisions(attempts)[-1]
    assert last.kind == "crash" and {failure.node for failure in last.cleared} == {"a"}
    assert "a kernel is at fault" in last.reason
    assert outcomes([[error_on("a"), error_on("b")]] * 2) == [("restart",), ("fail",)]


def test_only_the_node_that_was_excluded_for_the_bug_is_let_back_in(tmp_path):
    run = RunDir(tmp_path)
    run.create()
    for fault in (error_on("a"), error_on("b", ECC), error_on("d")):
        bad_nodes.record_bad_node(run, fault.node, str(fault))
    bad_nodes.record_by_hand(run, "c", str(error_on("c")), now=False)
    cleared = [failure for node in "abc" for failure in decisions([[error_on(node)], [error_on("spare")]])[-1].cleared]
    told = []
    attempts = SimpleNamespace(record=lambda event: told.append((event.kind, event.node)))
    Supervisor._readmit(SimpleNamespace(_run=run, _attempts=attempts), cleared)
    assert sorted(bad_nodes.bad_nodes(run)) == ["b", "c", "d"] and told == [("node_readmitted", "a")]


def test_a_longer_hang_timeout_is_advised_with_a_collective_timeout_that_lets_it_last(tmp_path):
    advice = advice_for_failure(
        RunDir(tmp_path), load_config("tiny"), "hang", None, 1, "made no progress for 600 s, in step 3"
    )
    assert advice[-1]["command"].endswith("parallel.timeout_seconds=2400 resilience.hang_timeout_seconds=2400")


def test_an_illegal_access_that_stays_with_its_node_is_the_gpus():
    assert outcomes([[error_on("a")]] * 2, steps=[7, 900]) == [("restart",), ("restart", "a")]
    wandering = [[error_on(node)] for node in "abab"]
    assert outcomes(wandering, steps=[7, 90, 200, 900]) == [("restart",)] * 4
    after_another = [[error_on("b", ECC)], [error_on("a")], [error_on("a")]]
    assert outcomes(after_another) == [("restart", "b"), ("restart",), ("restart", "a")]


def test_the_errors_of_a_failed_gpus_peers_are_not_held_against_them():
    peer = "Invalid access of peer GPU memory over nvlink or a hardware error"
    assert outcomes([[error_on("b", peer), error_on("a", ECC, time=1.0)]]) == [("restart", "a")]
    after_memory = [error_on("a", "out of memory"), error_on("a", peer, time=1.0)]
    assert outcomes([after_memory] * 2) == [("restart",), ("fail",)]
