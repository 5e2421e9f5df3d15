"""Images in the prompts of rollouts: problem files, environments, and what is refused."""

import base64
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from k3train import load_config
from k3train.data.chat.prompts import Prompt
from k3train.data.chat.system_prompts import DEFAULT_WORDING
from k3train.data.manifest import ChatStyle
from k3train.data.tokenizer import load_tokenizer
from k3train.errors import InputError
from k3train.posttrain.checks import check_tasks
from k3train.posttrain.environments.answers import Answers
from k3train.posttrain.environments.dispatch import start
from k3train.posttrain.environments.protocol import EnvironmentFault
from k3train.posttrain.rl.episodes import begin_episode
from k3train.posttrain.rl.prompt_sampler import PromptRef
from k3train.posttrain.rl.rollout import Rollout
from k3train.posttrain.rl.transcript import Transcript

TOKENIZER = load_tokenizer("bytes")
ENGINE = "rl.engine.urls=http://127.0.0.1:1"
VISION = "model.preset=tiny-vision"


def _png():
    stream = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (56, 84, 3), np.uint8)).save(stream, "PNG")
    return stream.getvalue()


PNG = _png()
DATA_URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"


def _problems(folder, *records):
    (folder / "a.png").write_bytes(PNG)
    (folder / "problems.jsonl").write_text("".join(json.dumps(record | {"answer": "B"}) + "\n" for record in records))
    return folder / "problems.jsonl"


def _begun(path, *settings):
    rollout = Rollout(PromptRef(0, 0, 0, None), 0)
    config = load_config("tiny-rl", [ENGINE, VISION, "data.seq_len=512", *settings])
    problem = start(Answers(str(path)), 0)
    begin_episode(rollout, type(problem)(**vars(problem) | {"state": None}), Transcript(TOKENIZER, None), config)
    return rollout


def _parts(*parts):
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]}


@pytest.mark.parametrize(
    "record",
    [
        {"question": "What?", "image": "a.png"},
        {"question": "<image>What?", "images": ["./a.png"]},
        _parts({"type": "image_url", "image_url": {"url": DATA_URL}}),
        _parts({"type": "image"}) | {"images": ["a.png"]},
        "parquet",
    ],
    ids=["field", "tag", "embedded", "placeholder", "parquet"],
)
def test_a_prompt_has_the_tokens_and_patches_that_generation_would_give_it(tmp_path, record):
    if record == "parquet":
        path = tmp_path / "problems.parquet"
        pq.write_table(pa.Table.from_pylist([{"question": "What?", "image": {"bytes": PNG}, "answer": "B"}]), path)
    else:
        path = _problems(tmp_path, record)
    rollout = _begun(path)
    style = ChatStyle(DEFAULT_WORDING, thinking=False, can_think=False)
    expected = Prompt("What?", [DATA_URL]).encode(TOKENIZER, style)
    ((position, item),) = rollout.images
    assert rollout.tokens.tolist() == expected.tokens.tolist()
    assert (position, item.grid) == (expected.items[0][0], (1, 4, 6))
    assert np.array_equal(item.patches, expected.items[0][1].patches)
    assert rollout.prompt == [{"role": "user", "content": "<image>What?"}]


def test_choices_follow_the_question_and_a_large_image_is_shrunk(tmp_path):
    path = _problems(tmp_path, {"question": "See <image> What?", "image": "a.png", "choices": ["x", "y"]})
    rollout = _begun(path, "rl.engine.max_patches=4")
    text = rollout.prompt[0]["content"]
    assert text.startswith("See <image>") and text.endswith("B. y") and text.count("What?") == 1
    assert rollout.images[0][1].tokens < 6


@pytest.mark.parametrize(
    ("image", "settings", "message"),
    [
        ("gone.png", [], "gone.png does not exist"),
        ("problems.jsonl", [], "is not an image"),
        ("a.png", ["model.preset=tiny"], "no vision tower"),
        ("a.png", ["data.seq_len=16"], "rl.engine.max_patches"),
    ],
)
def test_an_image_that_cannot_be_used_fails_its_rollout(tmp_path, image, settings, message):
    with pytest.raises(EnvironmentFault, match=message):
        _begun(_problems(tmp_path, {"question": "What?", "image": image}), *settings)


def test_without_an_engine_an_image_anywhere_in_the_file_is_refused_before_the_queue(tmp_path):
    text = {"question": "What?"}
    path = _problems(tmp_path, text, text | {"image": "a.png"}, text)
    settings = [VISION, f"rl.tasks=[{path}]", "data.seq_len=512", f"run.dir={tmp_path / 'run'}"]
    with pytest.raises(InputError, match=r"problem 2 of 3: the prompt has an image, and only rl\.engine"):
        check_tasks(load_config("tiny-rl", settings), None)
    check_tasks(load_config("tiny-rl", [*settings, ENGINE]), None)
