from dataclasses import asdict

import pytest

from k3train import load_config
from k3train.config.serialize import as_dict
from k3train.data.tokenizer import BYTES
from k3train.errors import InputError
from k3train.launch.validate import check_run, idle_settings
from k3train.posttrain.rl.reference_lengths import write_lengths
from k3train.posttrain.rl.transcript import Transcript
from k3train.storage import locate
from tests.support.policies import save_terse_model
from tests.support.tokenizers import hugging_face

RIDDLES = "rl.tasks=[builtin:riddles]", "data.seq_len=256"


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (
            ["parallel.tp=2", "parallel.pp=2"],
            "without rl.engine.*cannot have parallel.tp=2 or parallel.pp=2.*parallel.dp=4",
        ),
        (["parallel.cp=2"], "data and expert parallelism only"),
        (["rl.answers=1"], "nothing to be compared with"),
        (["data.seq_len=4"], "rl.tasks.0.*the prompt has 4 tokens"),
        (["rl.tasks.1.effort=low"], "rl.tasks.1.*plain text has no effort"),
        ([*RIDDLES, "rl.effort_budget=2"], "k3 lengths"),
        (["rl.tasks.0.judge_weight=1"], "judge.url"),
        (["rl.tokenizer=/no/such"], "rl.tokenizer=/no/such"),
        (["model.vocab_size=128", "model.media_placeholder_token_id=null"], "256 ids"),
        (["stages=[{steps: 3}]"], "no stages"),
        (["distill.teachers=[/no/such]"], "distill.teachers.0.*/no/such"),
        (["distill.teachers=[{path: /a, domain: code}]"], "domain general, for which distill.teachers has no teacher"),
        (["distill.teachers=[/a, /b]"], "the same domain and effort"),
        (["distill.teachers=[/a]", "rl.effort_budget=2"], "teachers alone give the advantage"),
    ],
)
def test_mistakes_are_refused_before_the_queue(tmp_path, overrides, said):
    with pytest.raises(InputError, match=said):
        check_run(load_config("tiny-rl", [f"run.dir={tmp_path}/run", *overrides]))


@pytest.mark.parametrize(("size", "said"), [("vocab_size=512", "512 ids"), ("num_experts=6", "parallel.ep=4")])
def test_a_teacher_must_fit_the_student_and_its_layout(tmp_path, size, said):
    teacher = save_terse_model(tmp_path / "teacher", f"model.{size}")
    overrides = [f"run.dir={tmp_path}/run", f"distill.teachers=[{teacher}]", "parallel.dp=4", "parallel.ep=4"]
    with pytest.raises(InputError, match=f"distill.teachers.0: .*{said}"):
        check_run(load_config("tiny-rl", overrides))


def test_settings_without_effect_get_a_warning():
    def idle(recipe, *overrides):
        return {warning.split()[0] for warning in idle_settings(load_config(recipe, overrides))}

    assert idle("tiny", "rl.answers=4", "judge.retries=1") == {"rl.answers", "judge.retries"}
    unused = "train.global_batch=4", "distill.max_advantage=1", "rl.reference_lengths=/a"
    assert idle("tiny-rl", "rl.answers=4", *unused) == {setting.partition("=")[0] for setting in unused}


def test_a_resume_finds_the_named_tokenizer_when_the_first_folder_had_another(tmp_path):
    config = load_config("tiny-rl", ["rl.tokenizer=bytes"])
    other = tmp_path / "tokenizer.json"
    state = {"step": 1, "tokenizer": asdict(BYTES), "config": as_dict(config)}
    hugging_face(other, {"?": 0, "</s>": 1}, ["</s>"])
    assert Transcript.resumed(config, state, locate(tmp_path)).tokenizer.info == BYTES
    with pytest.raises(InputError, match="was trained with the tokenizer bytes"):
        Transcript.resumed(config.replace(rl={"tokenizer": str(other)}), state, locate(tmp_path))


def test_reference_lengths_of_another_kind_are_named(tmp_path):
    write_lengths(locate(file := tmp_path / "lengths.json"), "sft", {("general", True): {"a": 5}})
    overrides = [f"run.dir={tmp_path}/run", *RIDDLES, "rl.effort_budget=2", f"rl.reference_lengths={file}"]
    with pytest.raises(InputError, match="has none of generated tokens in the domain general"):
        check_run(load_config("tiny-rl", overrides))
