"""Small corpora and datasets."""

import json
import random

import numpy as np
from PIL import Image

from k3train.data.dataset import Dataset
from k3train.data.prepare.encode import Encoder
from k3train.data.prepare.files.inputs import find_inputs
from k3train.data.prepare.prepare import Preparation, PrepareOptions
from k3train.data.tokenizer import load_tokenizer
from k3train.storage import locate

WORDS = "the quick brown fox jumps over a lazy dog while seven wizards box and vex my jolly quartz sphinx".split()  # noqa: SIM905


def sentences(count, seed=0, longest=12):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=generator.randint(1, longest))) for _ in range(count)]


def write_jsonl(path, records):
    records = [{"text": record} if isinstance(record, str) else record for record in records]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def prepare(inputs, out, tokenizer="bytes", **options):
    """Prepares a dataset in this process and opens it. Returns None while other shares are unfinished."""
    inputs = inputs if isinstance(inputs, list) else [inputs]
    files = find_inputs([str(path) for path in inputs], locate(out))[0]
    manifest = Preparation(files, locate(out), load_tokenizer(str(tokenizer)), PrepareOptions(**options)).run()
    return manifest and Dataset(locate(out))


def all_tokens(dataset):
    return dataset.tokens(0, dataset.manifest.tokens).tolist()


def documents(dataset):
    """Returns the texts of a dataset of plain text that has the byte tokenizer."""
    return [part.decode() for part in bytes(all_tokens(dataset)).split(b"\xfd")[:-1]]


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def mixed_dataset(folder):
    """Prepares documents from one token to several rows long, a third of them with images or videos."""
    generator = random.Random(1)
    records = []
    for index, text in enumerate(sentences(150, longest=6)):
        record = {"text": [text, "x", text * 5][index % 3]}
        if index % 3 == 0:
            size = generator.choice([(28, 28), (56, 28), (60, 84)])
            frames = [f"{index}-{n}.png" for n in range(generator.choice([1, 1, 3]))]
            for number, name in enumerate(frames):
                noise(*size, seed=10 * index + number).save(folder / name)
            record["images"] = [frames if len(frames) > 1 else frames[0]]
        records.append(record)
    return prepare(write_jsonl(folder / "mixed.jsonl", records), folder / "mixed")


def write_video(path, frames, rate=8, codec="libx264rgb", **attributes):
    """Encodes Pillow images as a video file. The default codec is lossless."""
    import av  # A GPU machine's kit does not have it.

    with av.open(str(path), "w") as container:
        options = {"crf": "0", "preset": "ultrafast"} if codec == "libx264rgb" else {}
        stream = container.add_stream(codec, rate=rate, options=options)
        for number, image in enumerate(frames):
            if not number:
                stream.width, stream.height = image.size
                stream.pix_fmt = "rgb24" if codec == "libx264rgb" else "yuv420p"
                for name, value in attributes.items():
                    setattr(stream.codec_context, name, value)
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return path


def interrupt_encoding(monkeypatch, after):
    """Returns a list that collects the encoded records. Once it has more than `after`, encoding gets a Ctrl-C."""
    seen = []
    encode = Encoder.__call__

    def counting(self, records, fields):
        seen.extend(records)
        if len(seen) > after:
            raise KeyboardInterrupt
        return encode(self, records, fields)

    monkeypatch.setattr(Encoder, "__call__", counting)
    return seen
