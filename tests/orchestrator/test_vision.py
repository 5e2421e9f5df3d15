import dataclasses
import random

import pytest
import torch
from PIL import Image

import k3train
from k3train.checkpoint.export import Export
from k3train.checkpoint.store.catalog import choose
from k3train.data.synthetic.builtin import COLOURS, colour_records
from k3train.orchestrator.losses.next_token import NextTokenObjective
from k3train.storage import locate
from tests.support.corpora import all_tokens, prepare, write_jsonl, write_video
from tests.support.ranks import new_module, on_ranks
from tests.support.training import quick, run_loop


def accuracy_on(records, run, folder):
    """Of the exported model, on new pictures: the first letter of the answer."""
    Export(choose(str(run), None), packed=False).write(locate(folder / "export"))
    dataset = prepare(write_jsonl(folder / "new.jsonl", records), folder / "new")
    tokens = all_tokens(dataset)
    (starts, items) = zip(*dataset.items(0, dataset.manifest.tokens), strict=True)
    pixels = torch.cat([torch.from_numpy(item.patches.copy()) for item in items]) / 127.5 - 1
    prompts = torch.tensor([tokens[start - starts[0] : start + 2] for start in starts])
    logits = k3train.load_model(folder / "export")(
        prompts, pixel_values=pixels, grid_thws=[item.grid for item in items]
    )
    return (logits[:, -1].argmax(1) == torch.tensor([tokens[start + 2] for start in starts])).float().mean()


@pytest.mark.slow
@pytest.mark.parametrize("shuffled", [False, True])
def test_tiny_vision_learns_what_only_the_picture_tells(shuffled, tmp_path):
    data = "builtin:colours"
    if shuffled:
        records = list(colour_records(tmp_path, 2000))
        pictures = random.Random(0).sample([record["image"] for record in records], len(records))
        mixed = [record | {"image": picture} for record, picture in zip(records, pictures, strict=True)]
        data = prepare(write_jsonl(tmp_path / "a.jsonl", mixed), tmp_path / "data").folder
    # The micro-batch changes only how long this takes.
    overrides = [f"run.dir={tmp_path}/run", f"data.sources=[{data}]", "train.micro_batch=8"]
    assert run_loop(k3train.load_config("tiny-vision", overrides)) == 0
    (tmp_path / "test").mkdir()
    accuracy = accuracy_on(colour_records(tmp_path / "test", 100, seed=1), tmp_path / "run", tmp_path / "test")
    assert accuracy < 2 / len(COLOURS) if shuffled else accuracy > 0.95


def tower_gradients(config):
    """With pictures on every rank, then on one only, then on none."""
    module = new_module(config)
    norms = []
    module.start()
    batch = module.loader.batch(1)
    assert batch.media
    for ranks_with_pictures in (2, 1, 0):
        media = batch.media if module.mesh.dp.rank < ranks_with_pictures else []
        module.model.forward_backward(dataclasses.replace(batch, media=media), 1, NextTokenObjective(1.0))
        norms.append(
            sum(g.abs().sum().item() for name, g in module.model.gradients().items() if name.startswith("vision."))
        )
    return norms


def test_batches_without_pictures_neither_hang_nor_keep_an_old_gradient(tmp_path):
    config = quick(tmp_path, "builtin:colours", "parallel.dp=2", "parallel.sharding=zero3", recipe="tiny-vision")
    for both, one, none in on_ranks(2, tower_gradients, config):
        assert both != one > 0 and none == 0


def sliding_records(folder, count, seed, *, shuffled=False):
    """A box slides left or right. Either way the clip has the same four frames, so only their order tells."""
    generator = random.Random(seed)
    for index in range(count):
        top = generator.randrange(14)
        start = generator.randrange(3)
        grey = generator.randrange(60, 120)
        frames = [Image.new("RGB", (28, 28), (grey,) * 3) for _ in range(4)]
        for number, frame in enumerate(frames):
            frame.paste((240, 240, 240), (start + 6 * number, top, start + 6 * number + 8, top + 14))
        way = generator.choice(["left", "right"])
        frames = generator.sample(frames, 4) if shuffled else frames[:: 1 if way == "right" else -1]
        write_video(folder / f"{index}.mp4", frames)
        yield {"video": f"{index}.mp4", "text": f"<video>{way}"}


@pytest.mark.slow
def test_tiny_vision_learns_what_only_the_order_of_frames_tells(tmp_path):
    data = prepare(write_jsonl(tmp_path / "a.jsonl", sliding_records(tmp_path, 600, 0)), tmp_path / "data").folder
    overrides = [f"run.dir={tmp_path}/run", f"data.sources=[{data}]", "train.steps=400", "optim.lr=1e-3"]
    overrides += ["optim.schedule=wsd", "train.global_batch=16", "train.micro_batch=16"]
    overrides += ["model.num_hidden_layers=2", "model.attn_res_block_size=1"]
    assert run_loop(k3train.load_config("tiny-vision", overrides)) == 0
    accuracies = []
    for shuffled in (False, True):
        (folder := tmp_path / f"test-{shuffled}").mkdir()
        accuracies.append(accuracy_on(sliding_records(folder, 100, 1, shuffled=shuffled), tmp_path / "run", folder))
    assert accuracies[0] > 0.95 and accuracies[1] < 0.7
