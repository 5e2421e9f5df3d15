import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from k3train import load_config, load_model, save_model
from k3train.config import hf_config
from k3train.model.hf import mxfp4
from k3train.model.hf.reader import HFReader
from k3train.model.hf.writer import HFLayout
from k3train.model.shard import TensorShard
from k3train.storage import LocalPath, locate
from tests.support.numerics import GOLDEN, read_folder
from tests.support.training import differing

BIAS = "layers.1.block_sparse_moe.gate.e_score_correction_bias"
A_LOG = "language_model.model.layers.0.self_attn.A_log"


def write(model, folder, packed):
    state = model.state_dict()
    HFLayout(model.config, torch.float32, packed=packed).write(locate(folder), lambda name, rows: state[name][rows])


@pytest.mark.parametrize("case", ["a", "b", "c"])
def test_saving_gives_the_released_files_again(case, tmp_path):
    save_model(load_model(GOLDEN / case), tmp_path)
    assert differing(read_folder(tmp_path), read_folder(GOLDEN / case)) == []
    ours, theirs = (json.loads((folder / "config.json").read_text()) for folder in (tmp_path, GOLDEN / case))
    theirs.get("vision_config", {}).pop("_attn_implementation", None)
    assert ours == theirs


def test_mxfp4_loads_exactly_and_exports_the_same_values(tmp_path):
    plain = load_model(GOLDEN / "b")
    assert differing(load_model(GOLDEN / "b/packed").state_dict(), plain.state_dict()) == []
    write(plain, tmp_path, packed=True)
    assert differing(load_model(tmp_path).state_dict(), plain.state_dict()) == []
    layouts = ({n: (t.shape, t.dtype) for n, t in read_folder(f).items()} for f in (tmp_path, GOLDEN / "b/packed"))
    assert next(layouts) == next(layouts)
    assert json.loads((tmp_path / "config.json").read_text()) == json.loads(
        (GOLDEN / "b/packed/config.json").read_text()
    )


def test_mxfp4_rounds_to_nearest_and_ties_to_even():
    values = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 0.26, -2.6, 4.9, 0]
    nearest = [6, 0, 1, 1, 2, 2, 4, 4, 0.5, -3, 4, 0]
    for scale in (1.0, 2.0**-100, 2.0**100):
        row = torch.tensor([values + [0] * 20 + [0] * 32]) * scale
        assert (mxfp4.decode(*mxfp4.encode(row))[0] / scale).tolist() == nearest + [0] * 52
    assert mxfp4.decode(*mxfp4.encode(torch.full((1, 32), 7.9)))[0, 0] == 8


def test_the_full_model_has_the_layout_of_the_release():
    layout = HFLayout(load_config("tiny", ["model.preset=k3-vision"]).model, torch.bfloat16, packed=True)
    files = {file: [layout.specs(name) for name in names] for file, names in layout.files.items()}
    assert sum(len(specs) for parts in files.values() for specs in parts) == 497_220
    assert layout.total_bytes == 1_560_860_324_864
    assert list(files) == [f"model-{number:05d}-of-000096.safetensors" for number in range(1, 97)]
    assert [next(iter(parts[0])).split(".")[0] for parts in list(files.values())[-2:]] == [
        "mm_projector",
        "vision_tower",
    ]


def test_the_router_bias_is_never_rounded(tmp_path):
    model = load_model(GOLDEN / "a")
    bias = model.state_dict()[BIAS].copy_(torch.rand(8) / 3).clone()
    save_model(model.to(torch.bfloat16).half().bfloat16(), tmp_path)
    for state in (model.state_dict(), load_model(tmp_path, dtype=torch.bfloat16).state_dict()):
        assert state["lm_head.weight"].dtype == torch.bfloat16
        assert differing({BIAS: state[BIAS]}, {BIAS: bias}) == []


def test_saving_over_a_sharded_model_leaves_no_old_file(tmp_path):
    write(load_model(GOLDEN / "b"), tmp_path, packed=True)
    save_model(load_model(GOLDEN / "a"), tmp_path)
    assert differing(read_folder(tmp_path), read_folder(GOLDEN / "a")) == []


def test_a_shard_reads_only_its_own_bytes(tmp_path, monkeypatch):
    model = load_model(GOLDEN / "b")
    name = "layers.2.block_sparse_moe.experts.w1"
    write(model, tmp_path, packed=True)
    folder = HFReader(locate(tmp_path), model.config)
    read = []
    original = LocalPath.read_into
    monkeypatch.setattr(LocalPath, "read_into", lambda *args: read.append(len(args[2])) or original(*args))
    shard = TensorShard(torch.empty(3, 16, 32), (12, 64, 32), (6, 48, 0))
    folder.fill({name: shard})
    assert torch.equal(shard.data, model.state_dict()[name][6:9, 48:])
    assert sum(read) == 3 * 16 * (16 + 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("language_model.lm_head.weight"), "lacks .*language_model.lm_head.weight"),
        (
            lambda t: t.pop("language_model.model.layers.1.block_sparse_moe.experts.3.w2.weight_scale"),
            "experts.3.w2.weight_scale",
        ),
        (lambda t: t.update(stray=torch.ones(1)), "no place for: stray"),
        (lambda t: t.update({"language_model.model.norm.weight": torch.ones(45)}), r"norm.weight has shape \[45\]"),
        (lambda t: t[A_LOG].fill_(1), r"A_log has shape \[20\]"),
    ],
)
def test_a_wrong_tensor_is_named(change, message, tmp_path):
    shutil.copy(GOLDEN / "b/packed/config.json", tmp_path)
    tensors = load_file(GOLDEN / "b/packed/model.safetensors")
    change(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)


def test_a_broken_folder_is_explained(tmp_path):
    write(load_model(GOLDEN / "a"), tmp_path, packed=False)
    file = tmp_path / "model-00002-of-000009.safetensors"
    for content, message in [(file.read_bytes()[:-9], "cut short"), (b"version https://git-lfs", "Git LFS pointer")]:
        file.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            load_model(tmp_path)
    file.unlink()
    with pytest.raises(ValueError, match=f"{file.name} is missing"):
        load_model(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"mla_use_nope": true', '"mla_use_nope": false'))
    with pytest.raises(ValueError, match="mla_use_nope is False"):
        hf_config.read_config(locate(tmp_path))


@pytest.mark.xdist_group("s3")
def test_a_model_on_s3(s3):
    model = load_model(GOLDEN / "b")
    write(model, s3, packed=True)
    assert differing(load_model(s3).state_dict(), model.state_dict()) == []
