"""A job's snapshot of the code holds the user's own modules."""

import importlib
import os
import shutil
import stat
import subprocess
import sys
from importlib.util import spec_from_file_location
from pathlib import Path

import pytest

import k3train
from k3train.errors import InputError
from k3train.launch.slurm import user_code
from k3train.launch.slurm.code_snapshot import CodeSnapshot
from k3train.monitoring.provenance import PACKAGE, code_digest
from k3train.rundir import RunDir
from tests.support.commands import k3, k3_json
from tests.support.services import wait_for

NEVER_RUN = "raise SystemExit('it was imported')\n"


@pytest.fixture
def work(tmp_path, monkeypatch):
    """The working directory."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def collect(*modules, kept=None):
    return user_code.collect({f"train.callbacks.{n}": f"{module}:Class" for n, module in enumerate(modules)}, kept)


def names(code):
    return sorted(map(str, code.files))


def test_a_module_comes_with_the_users_modules_that_it_imports_and_none_is_run(work, tmp_path, monkeypatch):
    imports = "import os, yaml, k3train, missing\nfrom helper import x\ndef f():\n    import lazy, on_path.deep\n"
    dynamic = "importlib.import_module('by_name')\n"
    write(work, {"mine.py": NEVER_RUN + imports + dynamic, "helper.py": "import mine, broken", "broken.py": "def ("})
    write(work, {"lazy.py": "", "by_name.py": "", "unused.py": "", "notes.txt": ""})
    write(work, {"yaml.py": "It does not replace the library."})
    write(tmp_path / "lib", {"on_path/__init__.py": NEVER_RUN, "on_path/deep.py": ""})
    monkeypatch.setattr(sys, "path", [str(tmp_path / "lib"), *filter(os.path.isabs, sys.path)])
    code = collect("mine")
    modules = ["broken", "by_name", "helper", "lazy", "mine", "on_path/__init__", "on_path/deep"]
    assert names(code) == [f"{module}.py" for module in modules] and not code.warnings


def test_built_in_installed_and_missing_classes_add_nothing(work):
    classes = {"a": "answers", "b": "yaml:Loader", "c": "k3train.plugins:T", "d": "absent:Class", "e": "dir/file.py:A"}
    assert user_code.collect(classes).files == {}
    assert CodeSnapshot.of_this_package(RunDir(work), {}).folder.name == code_digest()


def test_a_package_comes_whole_but_for_large_hidden_and_generated_files(work, tmp_path, monkeypatch):
    monkeypatch.setattr(user_code, "_LARGEST_DATA_BYTES", 100)
    kept = {"pkg/__init__.py": "", "pkg/a/b.py": "#" * 200, "pkg/data/small.json": "{}", "pkg/key.txt": "secret"}
    linked = {"pkg/.env": "KEY=1", "pkg/data/large.bin": "x" * 200}
    write(work, kept | linked | {"pkg/.git/HEAD": "", "pkg/__pycache__/a.pyc": "", "pkg/runs/a/run.json": ""})
    (work / "pkg/key.txt").chmod(0o600)
    (work / "pkg/a/loop").symlink_to(work / "pkg")
    code = collect("pkg.a.b")
    assert names(code) == sorted(kept | linked)
    assert len(code.warnings) == 1 and "large.bin" in code.warnings[0]

    copy = tmp_path / "copy"
    user_code.write_files(code.files, copy)
    assert {name: (copy / name).read_text() for name in kept | linked} == kept | linked
    assert [name for name in kept | linked if (copy / name).is_symlink()] == list(linked)
    assert stat.S_IMODE((copy / "pkg/key.txt").stat().st_mode) == 0o600


def test_a_folder_without_init_gives_only_what_is_imported_or_named(work):
    module = "from . import shared\nimport corpus\nPath(__file__).parent / 'prompts/a.txt'"
    write(work, {"envs/mine.py": module, "envs/shared.py": "'other.py'", "envs/other.py": ""})
    write(work, {"envs/prompts/a.txt": "", "corpus/huge.bin": ""})
    assert names(collect("envs.mine")) == ["envs/mine.py", "envs/prompts/a.txt", "envs/shared.py"]


def test_an_editable_install_is_copied_under_its_import_name(work, tmp_path, monkeypatch):
    class EditableFinder:
        @staticmethod
        def find_spec(name, path, target=None):
            return spec_from_file_location(name, tmp_path / "src/__init__.py") if name == "project" else None

    write(tmp_path, {"src/__init__.py": NEVER_RUN, "src/hooks.py": ""})
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, EditableFinder])
    assert names(collect("project.hooks")) == ["project/__init__.py", "project/hooks.py"]


def test_what_is_too_large_is_refused_if_the_config_names_it_and_otherwise_left_in_place(work, monkeypatch):
    monkeypatch.setattr(user_code, "_MOST_FILES", 2)
    write(work, {f"{folder}/{name}": "" for folder in ("large", "data") for name in ("a.py", "b.py", "c.py")})
    write(work, {"large/__init__.py": "", "built/__init__.py": "", "built/ops.so": ""})
    write(work, {"mine.py": "import large, built\nPath(__file__).parent / 'data'"})
    with pytest.raises(InputError, match=r"train.callbacks.1=large.a:Class: .*/large cannot be copied.* 2 files"):
        collect("mine", "large.a")
    code = collect("mine")
    assert names(code) == ["data", "mine.py"] and code.files[Path("data")].link == work / "data"
    assert len(code.warnings) == 3


def test_kept_modules_stay_and_new_ones_join_them_under_another_digest(work, tmp_path):
    def snapshot(code):
        return CodeSnapshot.of_this_package(RunDir(tmp_path), code.files)

    write(work, {"first.py": "import shared", "shared.py": "old", "second.py": "import shared"})
    first = collect("first")
    user_code.write_files(first.files, tmp_path / "kept")
    write(work, {"shared.py": "new"})
    again = collect("first", kept=tmp_path / "kept")
    assert snapshot(again) == snapshot(first) != snapshot(collect("first"))
    assert "shared.py" in again.warnings[0] and "--new-code" in again.warnings[0]

    (work / "first.py").unlink()
    both = collect("first", "second", kept=tmp_path / "kept")
    assert names(both) == ["first.py", "second.py", "shared.py"] and snapshot(both) != snapshot(first)
    assert both.files[Path("shared.py")].content == b"old"


def test_the_checks_import_the_kept_text_and_leave_the_process_as_it_was(work, tmp_path, monkeypatch):
    write(work, {"loaded_twice.py": "TEXT = 'new'"})
    write(tmp_path, {"kept/loaded_twice.py": "TEXT = 'old'"})
    monkeypatch.syspath_prepend(work)
    own = importlib.import_module("loaded_twice")
    with user_code.importing_from(tmp_path / "kept"):
        assert importlib.import_module("loaded_twice").TEXT == "old"
        child = [sys.executable, "-P", "-c", "import loaded_twice; print(loaded_twice.TEXT)"]
        assert subprocess.check_output(child, text=True) == "old\n"
    assert str(tmp_path / "kept") not in os.environ.get("PYTHONPATH", "")
    assert sys.modules.pop("loaded_twice") is own and str(tmp_path / "kept") not in sys.path


ENVIRONMENT = """
import os, pathlib, k3train
{imports}

class Marking(k3train.Environment):
    def __len__(self):
        return 16

    def start(self, index):
        self.state = index
        return k3train.Problem(str(index), max_turns=1)

    def verify(self):
        if "SLURM_JOB_ID" in os.environ:
            pathlib.Path(os.environ["MARKS"], {mark}).touch()
        return 1.0
"""
CONFIG = """
extends: tiny-rl
model: {num_hidden_layers: 1, full_attn_layers: [1]}
train: {steps: 1, eval_sequences: 0}
rl: {prompts: 8, answers: 2, max_new_tokens: 2, tasks: [{environment: "mine:Marking"}]}
slurm: {gpus_per_node: 0, options: {hold: true}}
resilience.preflight: false
mlflow.enabled: false
"""


@pytest.mark.slow
@pytest.mark.promise
@pytest.mark.xdist_group("slurm")
def test_a_job_and_its_resumes_run_the_text_that_was_submitted(cluster, work, tmp_path, monkeypatch):
    run = tmp_path / "run"
    marks = tmp_path / "marks"
    monkeypatch.setenv("MARKS", str(marks))

    def marks_of_the_job():
        """Releases the held job, and returns the files that its environments have made."""
        shutil.rmtree(marks, ignore_errors=True)
        marks.mkdir()
        cluster("scontrol", "release", k3_json("status", run)["job_id"])
        assert k3train.Run(run).wait(200)["state"] == "finished", k3("logs", run).stdout
        wait_for(cluster.is_empty, "the job to end")
        return sorted(os.listdir(marks))

    mine = ENVIRONMENT.format(imports="import sibling", mark="sibling.MARK")
    write(work, {"mine.py": mine, "sibling.py": "MARK = 'first'", "config.yaml": CONFIG})
    k3("submit", "config.yaml", f"run.dir={run}")
    (work / "mine.py").unlink()
    write(work, {"sibling.py": "MARK = 'first-edited'"})
    assert marks_of_the_job() == ["first"]

    # Another k3train hands the resume over to the run's own, which copies the new environment.
    shutil.copytree(PACKAGE, tmp_path / "checkout/k3train")
    write(tmp_path, {"checkout/k3train/edited.py": ""})
    write(work, {"later.py": ENVIRONMENT.format(imports="", mark="'second'")})
    both = "rl.tasks=[{environment: 'mine:Marking'}, {environment: 'later:Marking'}]"
    said = k3("resume", run, "train.steps=2", both, env={"PYTHONPATH": str(tmp_path / "checkout")})
    assert "the run's own k3train" in said.stderr
    (work / "later.py").unlink()
    assert marks_of_the_job() == ["first", "second"]

    write(work, {"mine.py": mine, "later.py": ENVIRONMENT.format(imports="", mark="'second-edited'")})
    assert "not your edited one" in k3("resume", run, "train.steps=3", "--dry-run").stderr
    k3("resume", run, "train.steps=3", "--new-code")
    assert marks_of_the_job() == ["first-edited", "second-edited"]
