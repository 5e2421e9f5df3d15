"""A wrong task is refused on the login node."""

import shutil

import pytest

from k3train.config.benchmarks import BenchmarksConfig
from k3train.errors import InputError
from k3train.orchestrator.benchmarks import task_files
from k3train.orchestrator.benchmarks.task_files import check_tasks, needs_built_in_tasks
from tests.support.harness_tasks import task_folder  # noqa: F401


def settings(tasks, folder=None, **more):
    return BenchmarksConfig(tasks=tasks, include_path=folder and str(folder), **more)


def test_the_harnesss_tasks_groups_and_tags_are_known():
    check_tasks(settings("hellaswag,mmlu,ai2_arc,gsm8k_cot,mmlu_stem_tasks"))


def test_a_typo_gets_the_nearest_name(task_folder):  # noqa: F811
    with pytest.raises(InputError, match=r"no task colors, nor in .* Did you mean colours\?"):
        check_tasks(settings("pick,colors", task_folder))


@pytest.mark.parametrize("name", ["hack", "humaneval_instruct"])
def test_a_task_that_runs_the_models_code_needs_consent(task_folder, name):  # noqa: F811
    with pytest.raises(InputError, match="--confirm-run-unsafe-code"):
        check_tasks(settings(name, task_folder))
    check_tasks(settings(name, task_folder, confirm_run_unsafe_code=True))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(task_files, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"pip install 'k3train\[eval\]'"):
        check_tasks(settings("hellaswag"))


def test_checking_runs_no_function_and_names_a_broken_file(tmp_path):
    (tmp_path / "utils.py").write_text("raise SystemExit")
    (tmp_path / "own.yaml").write_bytes(b"\xef\xbb\xbftask: own\r\nprocess_docs: !function utils.process\r\n")
    check_tasks(settings("own", tmp_path))
    (tmp_path / "broken.yaml").write_text("task: [own\n")
    with pytest.raises(InputError, match=r"broken\.yaml cannot be read"):
        check_tasks(settings("own", tmp_path))


def test_the_harnesss_own_files_are_indexed_only_if_needed(task_folder, tmp_path):  # noqa: F811
    folder = shutil.copytree(task_folder, tmp_path / "tasks")
    (folder / "mixed.yaml").write_text("group: mixed\ntask: [colours, hellaswag]\n")
    assert not needs_built_in_tasks(settings("colours,write", folder))
    assert needs_built_in_tasks(settings("mixed", folder))
