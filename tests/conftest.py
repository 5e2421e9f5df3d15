import os
import signal
import sys
import tempfile

# Before anything reads them: no test may see the user's servers or credentials, or report to anyone.
for _name in [name for name in os.environ if name.startswith(("MLFLOW_", "AWS_", "SLURM_JOB", "SLURM_STEP"))]:
    del os.environ[_name]
_CACHE = os.path.join(tempfile.gettempdir(), f"k3train-tests-{os.getuid()}")
os.environ.update(
    AWS_CA_BUNDLE=os.path.join(_CACHE, "certificate.pem"),
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="testsecret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
    OMP_NUM_THREADS="1",
    TORCHDYNAMO_DISABLE="1",
    XDG_CACHE_HOME=_CACHE,
)
# Without bytecode, each of the hundreds of interpreters that the tests start would compile all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# A shell's background job ignores Ctrl-C, and so would every command that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

import pytest  # noqa: E402
import torch  # noqa: E402

# Triton reads this as each kernel is defined. make test-compile sets it to 0.
os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.services", "tests.support.cluster", "tests.support.selection.plugin"]


@pytest.fixture(scope="session")
def device():
    """Where Triton's kernels run: on a GPU, or else in its interpreter."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def mixed_data(tmp_path_factory):
    from tests.support.corpora import mixed_dataset

    return str(mixed_dataset(tmp_path_factory.mktemp("mixed")).folder)


@pytest.fixture(scope="session")
def text_data(tmp_path_factory):
    from tests.support.corpora import prepare, sentences, write_jsonl

    folder = tmp_path_factory.mktemp("text")
    return str(prepare(write_jsonl(folder / "text.jsonl", sentences(400)), folder / "text").folder)
