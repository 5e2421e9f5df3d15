"""What Triton needs of a node: its caches, the preflight's kernel, and errors that are no verdict on a kernel."""

import ast
import errno
import getpass
import json
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from k3train import load_config
from k3train.errors import InputError
from k3train.kernels import autoselect
from k3train.kernels.trial_errors import TrialError
from k3train.launch.agent import preflight
from k3train.launch.common.compile_caches import use_local_caches
from k3train.launch.supervisor.restart_policy import JobSnapshot, decide
from k3train.orchestrator.kernel_candidates import rank_sizes
from tests.support.workers import wait_until, workers_of

triton = pytest.importorskip("triton")
from triton.compiler.errors import CompilationError  # noqa: E402
from triton.runtime.cache import FileCacheManager  # noqa: E402
from triton.runtime.errors import OutOfResources, PTXASError  # noqa: E402

from k3train.launch.agent import triton_probe  # noqa: E402

CPU = torch.device("cpu")
VARIABLES = "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"
NAME = f"k3train-{os.getuid()}-{socket.gethostname()}"


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The TMPDIR of a user who has placed no cache."""
    for variable in (*VARIABLES, "TRITON_HOME"):
        monkeypatch.setenv(variable, "")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path


def test_the_caches_are_the_users_own_and_the_same_at_each_start(temporary):
    folders = use_local_caches()
    assert [Path(os.environ[variable]) for variable in VARIABLES] == folders
    assert Path(FileCacheManager("key").cache_dir) == temporary / NAME / "triton" / "key"
    assert (temporary / NAME).stat().st_mode & 0o777 == 0o700
    os.environ["TRITON_CACHE_DIR"] = ""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}"
    assert use_local_caches() == folders


def test_a_place_that_the_user_has_chosen_stays(temporary):
    os.environ["TRITON_CACHE_DIR"] = "/chosen"
    assert use_local_caches() == [temporary / NAME / "inductor"]
    assert os.environ["TRITON_CACHE_DIR"] == "/chosen"


@pytest.mark.parametrize("flaw", ["link", "writable", "another owner", "writable parent"])
def test_a_folder_that_another_user_could_fill_is_not_used(temporary, flaw):
    folder = temporary / NAME
    if flaw == "link":
        folder.symlink_to(temporary)
    else:
        folder.mkdir(mode=0o700)
    if flaw == "another owner":
        if os.getuid():
            pytest.skip("only root can give a folder away")
        os.chown(folder, 1, 1)
    elif flaw != "link":
        (folder if flaw == "writable" else temporary).chmod(0o777)
    chosen = use_local_caches()[0].parent
    assert temporary not in chosen.parents and chosen.stat().st_mode & 0o777 == 0o700


def compilation_error(reason, during=None):
    error = CompilationError("x = tl.arange(0, 24)", ast.parse("x").body[0], reason)
    error.__context__ = during
    return error


def try_raising(error, monkeypatch, backend="triton"):
    """Runs the trial of a backend that raises `error`."""
    real = autoselect.load_backend

    def launch(*arguments):
        raise error

    def load_backend(operator, backend):
        return real(operator, backend) if backend == "torch" else {"situ_glu": launch}

    monkeypatch.setattr(autoselect, "load_backend", load_backend)
    sizes = rank_sizes(load_config("tiny")).within(8)
    return autoselect.try_backends("situ_glu", [backend], sizes, CPU, lambda _: None)[0]


@pytest.mark.parametrize(
    "error",
    [
        compilation_error("arange's range must be a power of 2"),
        OutOfResources(262144, 232448, "shared memory"),
        PTXASError("Internal Triton PTX codegen error\nptxas fatal: Value 'sm_121a' is not defined"),
        RuntimeError("PassManager::run failed"),
        InputError("fla takes KDA heads of at most 256 channels"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_the_compilers_refusal_fails_a_form(error, monkeypatch):
    trial = try_raising(error, monkeypatch)
    assert trial.failed and type(error).__name__ in trial.problem


def test_an_unknown_error_is_a_verdict_only_on_another_library(monkeypatch):
    assert try_raising(AssertionError("head dimension too large"), monkeypatch, "fla").failed
    assert try_raising(ImportError("_C.so: undefined symbol"), monkeypatch, "flash3").failed
    with pytest.raises(OSError, match=r"Stale file handle.*kernels\.backend=triton avoids it"):
        try_raising(STALE, monkeypatch, "flash3")
    with pytest.raises(TrialError, match=r"libcuda\.so cannot found"):
        try_raising(AssertionError("libcuda.so cannot found!"), monkeypatch)


STALE = OSError(errno.ESTALE, "Stale file handle")


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (STALE, "storage"),
        (OSError(errno.ENOSPC, "No space left on device"), "storage"),
        (FileNotFoundError(errno.ENOENT, "No such file or directory", "kernel.cubin"), "storage"),
        (compilation_error(repr(STALE), during=STALE), "crash"),
        (PTXASError("`ptxas` failed with error code -9"), "crash"),
        (RuntimeError("Failed to find C compiler. Please specify via CC environment variable"), "crash"),
        (subprocess.CalledProcessError(1, ["gcc", "main.c"]), "crash"),
        (json.JSONDecodeError("Expecting value", "", 0), "crash"),
        (ImportError("cuda_utils.so: file too short"), "crash"),
        (KeyError("never seen before"), "crash"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), "out_of_memory"),
        (RuntimeError("Triton Error [CUDA]: uncorrectable ECC error encountered"), "gpu"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_any_other_error_fails_the_attempt_which_is_retried(error, kind, tmp_path, monkeypatch):
    fault = fault_of(lambda reporter: try_raising(error, monkeypatch), tmp_path)
    decision = decide([fault], [], JobSnapshot(5))
    assert (decision.kind, decision.action) == (kind, "restart")
    assert f"situ_glu could not be tried: it raised {type(error).__name__}" in decision.reason


def fault_of(task, folder, caches=()):
    with workers_of(task, 1, folder, compile_caches=caches) as node:
        wait_until(node, lambda: node.faults or node.workers.status() is not None)
    return node.faults[0] if node.faults else None


def test_an_error_in_the_compiler_empties_the_nodes_caches_and_no_other_does(temporary):
    caches = use_local_caches()
    damaged = Path(FileCacheManager("key").put("", "kernel.json"))
    assert fault_of(lambda reporter: json.loads(""), temporary, caches) and damaged.exists()

    def load(reporter):
        triton.compiler.CompiledKernel(None, {"kernel.json": str(damaged)}, "key")

    assert "JSONDecodeError" in fault_of(load, temporary, caches).message and not damaged.exists()


def check_triton(reporter):
    preflight.check_triton(CPU, reporter)
    return 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter, and no driver")
def test_the_preflight_launches_a_kernel_and_says_what_is_missing(tmp_path, monkeypatch):
    assert fault_of(check_triton, tmp_path) is None

    monkeypatch.setattr(triton_probe, "_double", {(1,): lambda *arguments, **options: None})
    assert "wrong result in a Triton kernel" in fault_of(check_triton, tmp_path).message

    # The real driver of Triton's, on this machine that has no libcuda.
    monkeypatch.setattr(triton_probe, "_double", {(1,): lambda *_, **__: triton.backends.nvidia.driver.libcuda_dirs()})
    fault = fault_of(check_triton, tmp_path)
    assert str(fault).startswith("a cannot launch a Triton kernel (AssertionError: libcuda.so cannot found!)")
    assert "Python.h" in fault.message and "kernels.backend=torch" in fault.message and fault.in_compiler
