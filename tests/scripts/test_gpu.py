"""`make gpu` and its kit, with parts and wheels of the test's own."""

import json
import os
import signal
import subprocess
import sys
import zipfile

import psutil
import pytest

from scripts.gpu import kit
from scripts.gpu.parts import PARTS
from scripts.gpu.results import Results, ResultsError
from tests.support.services import ROOT, running, wait_for

# The runner ends all the children of its process, so it gets a process of its own.
RUNNER = """
import os, sys
from pathlib import Path
from scripts.gpu.parts import Part, pytest_command
from scripts.gpu.results import Results
from scripts.gpu.running import run_parts

environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
passed = run_parts(eval(sys.argv[1]), Results(Path("results.json"), {"card": "test"}), environment)
sys.exit(0 if passed else 1)
"""
# It finds one figure, leaves a process behind in a session of its own, and never ends.
ENDLESS = """
import os, time
from pathlib import Path
from benchmarks.measure import report

if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        Path("orphan").write_text(str(os.getpid()))
        time.sleep(600)
    os._exit(0)
while not os.path.exists("orphan"):
    time.sleep(0.01)
report("speed", "7 tokens/s")
time.sleep(600)
"""
TESTS = """
import sys, types
import pytest

def test_passes(record_property):
    record_property("error", 0.25)

def test_breaks_the_gpu():
    def synchronize():
        raise RuntimeError("an illegal memory access was encountered")
    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
    synchronize()

def test_comes_after():
    assert "torch" not in sys.modules

def test_skips():
    pytest.skip("fla is not installed")
"""


def runner(folder, parts):
    (folder / "endless.py").write_text(ENDLESS)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return running([sys.executable, "-c", RUNNER, parts], cwd=folder, env=environment)


def calls_in(folder):
    return json.loads((folder / "results.json").read_text())["calls"]


def test_it_records_each_test_and_goes_on_after_a_failure(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    parts = "[Part('tests', '', [pytest_command('test_some.py', workers=1)]), Part('next', '', [['-c', 'print(5)']])]"
    with runner(tmp_path, parts) as process:
        assert process.wait(120) == 1
    first, second = calls_in(tmp_path)[0]["parts"]
    tests = {name.removeprefix("test_some.py::test_"): test for name, test in first["tests"].items()}
    assert {name: test["outcome"] for name, test in tests.items()} == {
        "passes": "passed",
        "breaks_the_gpu": "failed",
        "comes_after": "passed",
        "skips": "skipped",
    }
    assert "illegal memory access" in tests["breaks_the_gpu"]["error"]
    assert tests["passes"]["figures"] == {"error": 0.25}
    assert "fla is not installed" in tests["skips"]["reason"]
    assert [first["status"], second["status"], second["output"]] == ["failed", "passed", "5\n"]


def test_a_part_that_runs_over_is_stopped_with_its_processes(tmp_path):
    parts = "[Part('slow', '', [['endless.py']], limit_seconds=4), Part('next', '', [['-c', '']])]"
    with runner(tmp_path, parts) as process:
        assert process.wait(120) == 1
        assert not psutil.pid_exists(int((tmp_path / "orphan").read_text()))
    slow, following = calls_in(tmp_path)[0]["parts"]
    assert [slow["status"], following["status"]] == ["stopped at its time limit", "passed"]
    assert [figure["value"] for figure in slow["figures"]] == ["7 tokens/s"]


def test_results_are_written_as_they_come_and_a_later_call_adds_to_them(tmp_path):
    with runner(tmp_path, "[Part('slow', '', [['endless.py']]), Part('never', '', [['-c', '']])]") as process:
        wait_for(lambda: (tmp_path / "orphan").exists() and "7 tokens/s" in str(calls_in(tmp_path)), "the figure")
        assert calls_in(tmp_path)[0]["parts"][0]["status"] == "running"
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 1
        assert not psutil.pid_exists(int((tmp_path / "orphan").read_text()))
    with runner(tmp_path, "[Part('quick', '', [['-c', '']])]") as process:
        assert process.wait(120) == 0
    statuses = [[(part["name"], part["status"]) for part in call["parts"]] for call in calls_in(tmp_path)]
    assert statuses == [[("slow", "interrupted")], [("quick", "passed")]]


@pytest.mark.parametrize("content", ["notes", "[]", '{"version": 2, "calls": []}'])
def test_another_file_is_not_overwritten(content, tmp_path):
    (tmp_path / "results.json").write_text(content)
    with pytest.raises(ResultsError, match="not a results file"):
        Results(tmp_path / "results.json", {})
    assert (tmp_path / "results.json").read_text() == content


def test_an_unknown_part_is_refused_with_the_names_of_all():
    done = subprocess.run([sys.executable, "-m", "scripts.gpu", "kernel"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2
    assert "no part kernel; there are kernels, resume" in done.stderr


def test_every_file_of_gpu_tests_is_in_a_part_and_each_part_is_under_eight_minutes():
    named = {word.partition("::")[0] for part in PARTS for command in part.commands for word in command}
    assert {str(file.relative_to(ROOT)) for file in ROOT.glob("tests/gpu/test_*.py")} <= named
    assert [name for name in named if name.startswith("tests/") and not (ROOT / name).exists()] == []
    assert max(part.limit_seconds for part in PARTS) < 8 * 60


def write_wheel(folder, tag):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"lacking-1.0-{tag}.whl", "w") as wheel:
        wheel.writestr("lacking.py", "")
        wheel.writestr("lacking-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: lacking\nVersion: 1.0\n")
        wheel.writestr("lacking-1.0.dist-info/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
        wheel.writestr("lacking-1.0.dist-info/RECORD", "")
    return folder


def test_the_kit_is_unpacked_into_a_folder_of_its_own(tmp_path):
    kit.unpack(write_wheel(tmp_path / "kit", "py3-none-any"), tmp_path / "packages")
    assert (tmp_path / "packages" / "lacking.py").exists()


def test_a_kit_for_another_python_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(kit.KitError, match=r"(?s)not a supported wheel.*--python 3\."):
        kit.unpack(write_wheel(tmp_path / "kit", "cp27-cp27m-manylinux1_x86_64"), tmp_path / "packages")


def test_new_wheels_replace_the_kit_unless_they_are_too_large(tmp_path):
    old = write_wheel(tmp_path / "kit", "py2-none-any")
    new = write_wheel(tmp_path / "new", "py3-none-any")
    kit.replace_kit(old, new)
    assert os.listdir(old) == ["lacking-1.0-py3-none-any.whl"]
    with (new / "huge-1.0-py3-none-any.whl").open("wb") as huge:
        huge.truncate(40_000_000)
    with pytest.raises(kit.KitError, match=r"under 40 MB\. The largest are huge"):
        kit.replace_kit(old, new)
    assert os.listdir(old) == ["lacking-1.0-py3-none-any.whl"]


def test_the_kit_has_the_versions_that_the_project_allows():
    allowed, unnamed = kit.requirements(["fla-core", "hjson"])
    assert allowed.startswith("fla-core>=") and unnamed == "hjson"
