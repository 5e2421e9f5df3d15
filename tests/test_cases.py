"""Small inputs of the kinds that people really bring, in tests/cases/, each with its right result."""

import json
import shutil
from pathlib import Path

import pytest

from k3train.posttrain.environments.answers import Answers
from tests.support.chat_samples import END
from tests.support.chats import conversations
from tests.support.commands import k3, refusal
from tests.support.corpora import all_tokens, documents, prepare

CASES = Path(__file__).parent / "cases"


def prepared(case, out, **options):
    (source,) = [file for file in (CASES / case).iterdir() if file.name not in ("tok", "p.png")]
    return prepare(source, out, **options)


@pytest.mark.parametrize(
    ("case", "tokens", "trained", "text"),
    [
        ("alpaca-form", 112, 25, "Name a citrus fruit."),
        ("big-integer", 211, 133, "›987654321098765432109876‹"),
        ("call-as-part", 323, 149, '‹call tool="tide" index="1"›‹argument key="port" type="string"›Dover'),
        ("null-properties", 281, 26, '"properties":{"tree":{"type":"string"}}'),
        ("reasoning-part-lost", 210, 67, "‹think›«Seven times thirteen is 91.‹/think›"),
        ("reply-mask-ignored", 211, 25, "‹response›Quito."),
        ("think-before-call", 435, 200, "«I need the table.‹/think›"),
        ("think-no-opener", 222, 58, "«Two each, so six.‹/think›‹response›Six.‹"),
        ("think-twice", 194, 52, "«Divide by two.‹/think›‹response›9‹"),
    ],
)
def test_a_conversation_has_the_tokens_of_its_usual_form(case, tokens, trained, text, tmp_path):
    dataset = prepared(case, tmp_path / "out")
    assert (dataset.manifest.tokens, dataset.manifest.chat.trained_tokens) == (tokens, trained)
    assert text in conversations(dataset)[0]


@pytest.mark.parametrize(
    ("case", "text"),
    [
        ("first-system-tools", '‹message role="system" type="tool-declare"›More tools: '),
        ("literal-video-tag", f"<|media_end|>Which element is this?{END}"),
        ("literal-video-tag", "«It is a <video> element.‹"),
        ("rejected-replies-trained", "Is ice cold?"),
        ("result-index", '‹message role="tool" tool="date" index="1"›'),
        ("result-without-call", '</tool_call>‹/response›‹/message›¶»‹message role="tool" tool="tide" index="1"›high'),
    ],
)
def test_one_conversation_has_this_text(case, text, tmp_path):
    (found,) = conversations(prepared(case, tmp_path / "out"))
    assert text in found


def test_messages_with_a_text_field_are_not_glued(tmp_path):
    manifest = prepared("messages-glued", tmp_path / "out", text_field="messages").manifest
    assert (manifest.tokens, manifest.chat.trained_tokens) == (107, 28)


@pytest.mark.parametrize(
    ("case", "tokens"),
    [
        ("arrow", 12),
        ("csv", 17),
        ("name-ends-in-sums", 31),
        ("null-text", 8),
        ("tar-gz-members", 13),
        ("zstd-long-window", 20),
    ],
)
def test_a_file_has_two_documents(case, tokens, tmp_path):
    dataset = prepared(case, tmp_path / "out")
    assert (len(documents(dataset)), dataset.manifest.tokens) == (2, tokens)


def test_the_declared_end_token_ends_a_document(tmp_path):
    dataset = prepared("declared-eos-ignored", tmp_path / "out", tokenizer=CASES / "declared-eos-ignored/tok")
    assert (all_tokens(dataset), dataset.manifest.tokenizer.vocab_size) == ([0, 1, 2, 3], 4)


def test_ids_without_a_label_stay_out_of_the_loss(tmp_path):
    assert conversations(prepared("token-labels-ignored", tmp_path / "out", text_field="input_ids")) == ["Q: «AB»"]


def test_warc_is_refused_by_name(tmp_path):
    file = CASES / "warc-as-text/in.warc.wet.gz"
    for path in (file, file.parent, shutil.copy(file, tmp_path / "shard"), shutil.copy(file, tmp_path / "a.txt.gz")):
        with pytest.raises(ValueError, match="is a WARC archive, which k3train does not read"):
            prepare(path, tmp_path / "out")


@pytest.mark.parametrize(("case", "score"), [("reward-last-number", 1), ("reward-mixed-number", 0)])
def test_a_reward(case, score):
    environment = Answers(str(CASES / case / "in.jsonl"))
    (reply,) = json.loads((CASES / case / "replies.json").read_text())
    environment.start(0)
    environment.step({"content": reply})
    assert environment.verify() == score


def test_a_long_answer_in_a_box_is_taken():
    environment = Answers(str(CASES / "rl-long-boxed-answer/in.jsonl"))
    environment.start(0)
    environment.step({"content": "+".join(f"x_{{{n}}}" for n in range(40))})
    assert environment.verify() == 1


def test_a_problem_keeps_its_context_and_its_start_shows_it(tmp_path):
    record = json.loads((CASES / "rl-context-dropped/in.jsonl").read_text())
    (file := tmp_path / "in.jsonl").write_text(json.dumps(record | {"Hint": "Add."}))
    settings = f"rl.tasks=[{file}]", "data.holdout=0", "rl.prompts=1", "rl.answers=2", "rl.max_new_tokens=2"
    settings += "train.steps=1", "train.eval_sequences=0", "mlflow.enabled=false", f"run.dir={tmp_path}/run"
    assert "the prompt has" in refusal("train", "tiny-rl", *settings)
    told = k3("train", "tiny-rl", *settings, "data.seq_len=256", "train.micro_batch=1").stderr
    prompt = "A shelf holds 5 jars and 3 tins.\n    \n    How many things is that?"
    assert prompt.split() == told.partition("<|sep|>")[2].partition("<|close|>")[0].split()
    assert "It accepts: 8" in told and "are not read, and have no effect: Hint" in told
    assert "A shelf holds 5 jars" in k3("data", "show", tmp_path / "run", "--step", 1).stdout
