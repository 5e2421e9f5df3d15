"""A run on conversations, and the commands that look into it: k3 data show and k3 generate."""

import json
import shutil

import pytest
import torch
from typer.testing import CliRunner

import k3train
from k3train.checkpoint.export import Export
from k3train.checkpoint.store.tiers import committed
from k3train.cli.main import app
from k3train.config.parallel_checks import world_size
from k3train.data.chat.system_prompts import DEFAULT_WORDING
from k3train.data.sources import data_warnings
from k3train.data.synthetic.riddles import TOOLS, facts
from k3train.errors import InputError, K3Error
from k3train.kernels.reference.quantize import E2M1
from k3train.kernels.registry import ops
from k3train.rundir import RunDir
from k3train.storage import locate
from tests.support.chats import assistant, spelled, user
from tests.support.commands import events, exact, k3, k3_json
from tests.support.corpora import noise, prepare, write_jsonl
from tests.support.layouts import beyond
from tests.support.numerics import GOLDEN
from tests.support.qat import gradients
from tests.support.ranks import assemble, on_ranks
from tests.support.training import quick, run_loop

ESCAPE = "\x1b[2J\r\nrow 9"


def command(*arguments, stdin=None):
    """Runs a k3 command in this process, which already has torch loaded."""
    done = CliRunner().invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout) if "--json" in arguments else done


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Two steps on plain text; then, after a resume with other settings, four on conversations that think."""
    folder = tmp_path_factory.mktemp("tuned")
    noise(28, 28).save(folder / "a.png")
    records = [{"messages": [user(f"q{n}{ESCAPE}"), assistant(f"a{n}", reasoning="hm")]} for n in range(30)]
    records.insert(0, {"messages": [user("long" * 200), assistant("never")]})
    wording = DEFAULT_WORDING | {"thinking-effort": "E={}"}
    chats = prepare(write_jsonl(folder / "chats.jsonl", records), folder / "chats", wording=wording).folder
    plain = prepare(write_jsonl(folder / "plain.jsonl", [f"text {n} é" for n in range(90)]), folder / "plain").folder
    settings = "checkpoint.every_steps=2", "checkpoint.keep=9", "train.qat=true", "optim.schedule=constant"
    first = quick(folder / "run", plain, *settings, "train.steps=2", recipe="tiny-vision")
    assert run_loop(first) == 0
    shutil.copytree(folder / "run", folder / "broken")
    config = quick(folder / "run", chats, *settings, "train.steps=6", "data.seq_len=448", recipe="tiny-vision")
    assert run_loop(config) == 0
    return config, folder


def test_a_resume_is_exact_and_the_journal_counts_what_is_too_long(tuned):
    config, folder = tuned
    again = config.replace(run={"dir": str(folder / "broken")})
    assert [run_loop(again, stop_after=3), run_loop(again)] == [75, 0]
    assert exact(k3train.Run(folder / "broken").metrics()) == exact(k3train.Run(folder / "run").metrics())
    (event,) = events(folder / "run", "data_warning")
    assert (event["too_long"], event["conversations"], event["seq_len"]) == (1, 31, 448)
    nodes = "slurm.nodes=1", "slurm.gpus_per_node=0", f"run.dir={folder}/new"
    queued = command("submit", "tiny", f"data.sources=[{folder}/chats]", "data.seq_len=448", *nodes, "--dry-run")
    assert "warning: 1 of the 31 conversations for training" in queued.stderr


def test_data_show_gives_each_step_as_the_run_had_it(tuned, tmp_path):
    run = tuned[1] / "run"
    lines = k3train.Run(tuned[1] / "run").metrics()
    shown = [command("data", "show", run, "--step", line["step"], "--json") for line in lines]
    assert [(s["batch_hash"], s["targets"]) for s in shown] == [(line["batch_hash"], line["tokens"]) for line in lines]
    assert [s["sources"][0]["path"] for s in shown] == [f"{tuned[1]}/{name}" for name in ["plain"] * 2 + ["chats"] * 4]
    for piece in (piece for row in shown[0]["rows"] for piece in row["documents"]):
        whole = [*f"text {piece['document']} é".encode(), 253]
        assert piece["ids"] == whole[piece["start"] :][: piece["tokens"]]
    for row in shown[2]["rows"]:
        assert row["padding"] + sum(piece["tokens"] for piece in row["documents"]) == 448
        for piece in row["documents"]:
            prompt, reply = piece["segments"]
            assert (prompt["trained"], reply["trained"]) == (False, True) and reply["text"].startswith("hm<|close|>")
            assert f"q{piece['document'] - 1}{ESCAPE}" in prompt["text"]

    text = k3("data", "show", run, "--step", 3, "--rows", "1").stdout
    assert "\\x1b[2J\\r\n    . row 9" in text and "\n    + hm<|close|>" in text and text.count("\nrow ") == 1
    with pytest.raises(InputError, match="beyond the last step"):
        command("data", "show", run, "--step", 7)

    # Without the checkpoints after step 2, the later steps follow from it and the config.
    copy = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("step-00000004", "step-00000006"))
    assert command("data", "show", copy, "--step", 5, "--json") == shown[4]
    RunDir(copy).save_config(tuned[0].replace(run={"seed": 9}))
    with pytest.raises(K3Error, match="no longer give"):
        command("data", "show", copy, "--step", 5)
    (copy / "attempts/0002/config.json").write_text(json.dumps(committed(RunDir(run))[-1].state()["config"]))
    assert command("data", "show", copy, "--step", 5, "--json") == shown[4]


def test_generate_computes_as_the_run_did_and_prompts_in_its_style(tuned, tmp_path):
    run = tuned[1] / "run"
    Export(committed(RunDir(run))[-1], packed=False).write(locate(tmp_path / "out"))
    options = "--max-new-tokens", 6, "--json"
    made = command("generate", run, "Hi", *options)
    assert spelled(made["prompt_tokens"]) == (
        '‹message role="system" type="thinking-effort"›E=max‹/message›¶‹message role="user"›Hi‹/message›¶'
        '‹message role="assistant"›‹think›'
    )
    ids = torch.tensor([made["prompt_tokens"] + made["tokens"]])
    count = len(made["tokens"])
    best = k3train.load_model(tmp_path / "out", qat=True)(ids)[0, -count - 1 : -1].log_softmax(-1).max(-1)
    assert made["tokens"] == best.indices.tolist() and made["log_probs"] == pytest.approx(
        best.values.tolist(), abs=1e-4
    )
    assert command("generate", tmp_path / "out", "--qat", *options, stdin="Hi\n") == made | {"step": None}
    assert command("generate", tmp_path / "out", "--qat", *options, stdin="Hi\r\n".encode("utf-16")) == made | {
        "step": None
    }
    with pytest.raises(InputError, match="not valid UTF-16"):
        command("generate", tmp_path / "out", *options, stdin="Hi".encode("utf-16")[:-1])
    assert command("generate", run, "Hi", "--no-qat", *options)["log_probs"] != made["log_probs"]

    earlier = command("generate", run, "é", "--step", 2, *options)
    assert earlier["prompt_tokens"] == list("é".encode()) and "message" not in earlier
    assert command("generate", run, "é", "--step", 2, *options[:2]).stdout.startswith("é")
    drawn = [command("generate", run, "a", "--top-k", 99, "--seed", seed, *options)["tokens"] for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]

    (tmp_path / "m.json").write_text(json.dumps({"messages": [user("a"), assistant("b")], "tools": TOOLS}, indent=1))
    picture = "--image", tuned[1] / "a.png"
    asked = command("generate", run, "c", "--messages", tmp_path / "m.json", "--no-think", *picture, *options)
    prompt = spelled(asked["prompt_tokens"])
    assert prompt.startswith('‹message role="system" type="tool-declare"›Tools: ') and "think" not in prompt
    assert prompt.endswith('<|media_pad|><|media_end|>c‹/message›¶‹message role="assistant"›‹response›')


def test_generate_warns_of_our_wording_and_refuses_what_it_cannot_do(tuned, tmp_path):
    folder = shutil.copytree(GOLDEN / "b", tmp_path / "model")
    cases = {
        (folder, "a"): "no tokenizer beside it",
        (folder, "a", "--step", 1): "applies to a run",
        (tuned[1] / "run", "a", "--step", 3): "no checkpoint of step 3",
        (tuned[1] / "run",): "there is no prompt",
        (tuned[1] / "run", "a", "--no-chat", "--system", "b"): "are for chat",
        (tuned[1] / "run", "a", "--image", "no.png"): "no.png does not exist",
        (tuned[1] / "run", "a", "--device", "cuda:99"): "CUDA GPUs",
    }
    for arguments, message in cases.items():
        with pytest.raises(InputError, match=message):
            command("generate", *arguments)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= {"num_experts": 10**8, "vocab_size": 256}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"parameters, which take .*B in float32, but this machine has"):
        command("generate", folder, "a", "--tokenizer", "bytes")

    Export(committed(RunDir(tuned[1] / "run"))[0], packed=False).write(locate(base := tmp_path / "base"))
    assert "in k3train's wording" in command("generate", base, "a", "--chat", "--max-tokens", 1).stderr
    (warning,) = data_warnings(k3train.load_config("tiny-sft", [f"model.pretrained={base}"]))
    assert "(thinking-effort, tool-declare) are in k3train's wording" in warning["reason"]


def gradients_rounding(config, activations):
    round_to_mx = ops.round_to_mx
    ops.round_to_mx = lambda x, element: round_to_mx(x, element) if activations or element == E2M1 else x.clone()
    return gradients(config)


@pytest.mark.parametrize(
    ("layers", "activations"), [(4, False), *(pytest.param(8, on, marks=pytest.mark.slow) for on in (False, True))]
)
def test_under_tp_ep_and_cp_the_gradients_are_those_of_one_process(layers, activations):
    """A last bit can tip an activation over a tie of MXFP8, which moves it by a sixteenth. Weights have no such bit."""
    settings = [f"model.num_hidden_layers={layers}", "train.eval_sequences=1"]
    seen = []
    for layout in ([], ["parallel.tp=2", "parallel.ep=2", "parallel.cp=2"]):
        config = k3train.load_config("tiny-sft", settings + layout)
        ranks = on_ranks(world_size(config), gradients_rounding, config, activations)
        seen.append(([ranks[0][0], ranks[0][2]], assemble(rank[1] for rank in ranks)))
    (losses, expected), (our_losses, ours) = seen
    whole, our_whole = (torch.cat([each[name].flatten() for name in expected]) for each in (expected, ours))
    assert our_losses == pytest.approx(losses, rel=1e-4)
    if activations:
        assert (our_whole - whole).norm() < 1e-3 * whole.norm()
    else:
        assert beyond(ours, expected, 1e-4) == {}


def right_answers(run):
    """Returns the share of held-out questions that the run's model answers correctly."""
    pairs = [pair for fact in facts(held_out=True) for pair in fact.questions().items()]
    return sum(command("generate", run, question).stdout == f"{answer}\n" for question, answer in pairs) / len(pairs)


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_tiny_sft_answers_questions_that_it_has_never_seen(tmp_path):
    k3("train", "tiny-sft", f"run.dir={tmp_path}", "mlflow.enabled=false")
    assert right_answers(tmp_path) >= 0.9
    assert k3("generate", tmp_path, "Ann has a red cup. Who?").stdout == "Ann\n"
    thought = command("generate", tmp_path, "Ann has a red cup. Colour?", "--think").stdout
    assert thought == "[thinking] It says red.\n[response] red\n"
    (tmp_path / "m.json").write_text(json.dumps({"messages": [user("Find the cup.")], "tools": TOOLS}))
    (called,) = k3_json("generate", tmp_path, "--messages", tmp_path / "m.json")["message"]["tool_calls"]
    assert called["function"]["name"] == "find"
