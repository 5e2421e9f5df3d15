"""An export has what another engine needs to prompt it and to stop."""

import json
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
import requests

from k3train import load_config
from k3train.checkpoint.serving_files import _PREPROCESSING
from k3train.checkpoint.store.export_record import RECORD_FILE
from k3train.data.chat.system_prompts import DEFAULT_WORDING
from k3train.data.chat.template import RenderedChat
from k3train.data.prepare.parsing.conversations import read_conversation
from k3train.data.prepare.prepare import PrepareOptions
from k3train.data.prepare.records import ParseOptions
from k3train.data.prepare.vision import images, videos
from k3train.data.tokenizer import load_tokenizer
from k3train.monitoring.provenance import source_commit
from k3train.rundir import RunDir
from k3train.storage import locate
from tests.support.chats import assistant, user
from tests.support.commands import k3, k3_json, training
from tests.support.corpora import prepare, write_jsonl
from tests.support.exports import export
from tests.support.requests import our_prompt, random_request
from tests.support.services import ROOT, free_ports, running, wait_for
from tests.support.training import quick, run_loop

PEERS = ROOT / ".venv/peers/bin/python"
END_OF_MESSAGE = 245
EOS = 253
COLOURS = {"grass": "green", "snow": "white", "coal": "black"}


def stored(folder, name):
    return json.loads((folder / name).read_text())


def stop_ids(folder):
    return stored(folder, "config.json")["eos_token_id"], stored(folder, "generation_config.json")["eos_token_id"]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """With a tokenizer that has brought another model's template."""
    folder = tmp_path_factory.mktemp("chats")
    records = [{"messages": [user(thing), assistant(colour)]} for thing, colour in COLOURS.items()] * 50
    dataset = prepare(write_jsonl(folder / "a.jsonl", records), folder / "data").folder
    file = dataset / "tokenizer/tokenizer_config.json"
    file.write_json(file.read_json() | {"chat_template": "{{ 'other' }}"})
    return dataset


def test_a_tuned_export_stops_at_the_end_of_a_message_and_says_what_made_it(chats, tmp_path):
    k3(*training(tmp_path / "tuned", chats, "data.seq_len=128", "train.steps=2"))
    out = export(tmp_path / "tuned", tmp_path / "out")
    assert stop_ids(out) == (END_OF_MESSAGE, [END_OF_MESSAGE, EOS])
    assert "chat_template" not in stored(out, "tokenizer_config.json")
    assert "set can_think = false" in (out / "chat_template.jinja").read_text()
    assert load_tokenizer(str(out)).info.eos_id == EOS and stored(out, "config.json")["language_model_only"]
    record = stored(out, RECORD_FILE)
    assert (record["run"], record["step"], record["commit"]) == ("tuned", 2, source_commit())
    assert record["run_id"] == RunDir(tmp_path / "tuned").identity().id and record["code"]
    assert record.keys() >= stored(Path(__file__).parents[1] / "frozen/v1", RECORD_FILE).keys()


def test_an_export_follows_what_its_model_was_trained_on(text_data, tmp_path):
    assert run_loop(quick(tmp_path / "base", text_data, "train.steps=1")) == 0
    base = export(tmp_path / "base", tmp_path / "base-out")
    assert stop_ids(base) == (EOS, [EOS]) and not (base / "chat_template.jinja").exists()

    task = (
        "rl.tasks=[{path: builtin:riddles, effort: low}]",
        "data.seq_len=256",
        "rl.max_new_tokens=2",
        "rl.max_rounds=1",
    )
    settings = *task, "rl.prompts=1", "rl.answers=2", "train.steps=1", "train.eval_sequences=0", "mlflow.enabled=false"
    assert run_loop(load_config("tiny-rl", [*settings, f"model.pretrained={base}", f"run.dir={tmp_path}/rl"])) == 0
    tuned = export(tmp_path / "rl", tmp_path / "rl-out")
    assert run_loop(quick(tmp_path / "more", text_data, "train.steps=1", f"model.pretrained={tuned}")) == 0
    for out in (tuned, export(tmp_path / "more", tmp_path / "more-out")):
        assert stop_ids(out) == (END_OF_MESSAGE, [END_OF_MESSAGE, EOS])
        assert "set usually_thinks = true" in (out / "chat_template.jinja").read_text()


def test_a_version_1_checkpoint_is_exported_without_its_commit(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "frozen/v1/run", tmp_path / "run")
    record = stored(export(run, tmp_path / "out"), RECORD_FILE)
    assert (record["step"], record["commit"]) == (2, None)


@pytest.fixture(scope="module")
def tuned(chats, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    settings = "data.seq_len=128", "train.steps=150", "train.global_batch=4", "train.micro_batch=4", "optim.lr=6e-3"
    assert run_loop(quick(folder / "run", chats, *settings)) == 0
    return export(folder / "run", folder / "out")


def peer(script, value, *arguments):
    """What a script prints as JSON, given that value on its input."""
    script = f"import json, sys\ngiven = json.load(sys.stdin)\n{script}\nprint(json.dumps(found))"
    done = subprocess.run([PEERS, "-c", script, *arguments], input=json.dumps(value), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.peers
def test_mlx_lms_chat_endpoint_answers_and_stops(tuned):
    port = free_ports(0)
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    command = [PEERS, "-m", "mlx_lm", "server", "--model", tuned, "--host", "127.0.0.1", "--port", str(port)]
    with running(command, env={"HF_HUB_OFFLINE": "1", "PATH": "/usr/bin:/bin"}):
        wait_for(lambda: is_listening(port), "mlx-lm's server")
        for thing, colour in COLOURS.items():
            body = {"messages": [user(thing)], "temperature": 0, "max_tokens": 100}
            answer = requests.post(url, json=body, timeout=300).json()
            ours = k3_json("generate", tuned, thing)
            assert ours["message"]["content"] == colour
            assert answer["usage"]["prompt_tokens"] == len(ours["prompt_tokens"])
            assert answer["usage"]["completion_tokens"] == len(ours["tokens"])
            (choice,) = answer["choices"]
            assert (choice["finish_reason"], choice["message"]["content"]) == ("stop", colour)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.peers
def test_transformers_gives_our_ids_by_the_exports_template(tuned):
    script = (
        "from transformers import AutoTokenizer\n"
        "tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])\n"
        "options = {'add_generation_prompt': True, 'return_dict': False}\n"
        "found = [tokenizer.apply_chat_template(messages, **options, **more) for messages, more in given]"
    )
    cases = list(map(random_request, range(300)))
    assert peer(script, cases, tuned) == [our_prompt(*case, load_tokenizer("bytes"), DEFAULT_WORDING) for case in cases]


@pytest.mark.peers
def test_a_port_of_moonshots_encoder_gives_our_pieces():
    """The package is not imported, since it needs much else. Its wording is read from what it renders."""
    script = (
        "import importlib.util as util, pathlib\n"
        "package = pathlib.Path(util.find_spec('mlx_vlm').origin).parent\n"
        "spec = util.spec_from_file_location('encoder', package / 'models/kimi_k3/encoding_k3.py')\n"
        "encoder = sys.modules['encoder'] = util.module_from_spec(spec)\n"
        "spec.loader.exec_module(encoder)\n"
        "found = [[(s.text, s.allow_special) for s in encoder.build_chat_segments(m, **k)] for m, k in given]"
    )
    plain = {"thinking": False}
    samples = {
        "tool-declare": ([], plain | {"tools": ["?"]}),
        "tool-declare (mid-conversation)": ([{"role": "system", "tools": ["?"]}], plain),
        "thinking-effort": ([], {"thinking_effort": "low"}),
        "tool-choice required": ([], plain | {"tool_choice": "required"}),
        "tool-choice none": ([], plain | {"tool_choice": "none"}),
        "response-format json_object": ([], plain | {"response_format": {"type": "json_object"}}),
        "response-format json_schema": ([], plain | {"response_format": {"type": "json_schema", "json_schema": ["?"]}}),
    }
    samples["response-format json_schema"][1]["response_schema"] = ["?"]
    bodies = [pieces[pieces.index(["<|sep|>", True]) + 1][0] for pieces in peer(script, list(samples.values()))]
    wording = {
        name: body.replace('["?"]', "{}").replace("=low", "={}") for name, body in zip(samples, bodies, strict=True)
    }

    tokenizer = load_tokenizer("bytes")
    cases = list(map(random_request, range(600)))
    for (messages, keywords), theirs in zip(cases, peer(script, cases), strict=True):
        conversation = read_conversation(messages, keywords, ParseOptions("text", True, locate(".")))
        pieces = [piece for piece, _ in RenderedChat(conversation, tokenizer.special, wording, prompt=True).pieces]
        assert pieces == [tokenizer.special[text] if is_special else text for text, is_special in theirs]


def test_an_engine_is_given_the_limits_by_which_images_and_videos_are_prepared():
    assert _PREPROCESSING["in_patch_limit"] == PrepareOptions.max_patches
    assert _PREPROCESSING["in_patch_limit_each_frame"] == images._MAX_FRAME_PATCHES
    assert _PREPROCESSING["patch_limit_on_one_side"] * _PREPROCESSING["patch_size"] == images._LONGEST_SIDE
    assert _PREPROCESSING["temporal_merge_kernel_size"] == images._FRAMES_PER_ITEM
    assert _PREPROCESSING["sample_fps"] == videos.FRAMES_PER_SECOND
