"""Generates and prepares the datasets that a config names as ``builtin:NAME``."""

from __future__ import annotations

import hashlib
import json
import os
import random
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from k3train.data.manifest import MANIFEST
from k3train.data.prepare.files.inputs import find_inputs
from k3train.data.prepare.prepare import Preparation, PrepareOptions
from k3train.data.synthetic.riddles import riddle_records
from k3train.data.synthetic.sorting import sorting_records
from k3train.data.tokenizer import load_tokenizer
from k3train.storage import StoragePath, locate

# The folders that ``python-stdlib`` leaves out. Not every installation has tests, generated tables or third-party code.
_LEFT_OUT = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idlelib",
    "lib2to3",
    "encodings",
    "pydoc_data",
    "tkinter",
}
COLOURS = {"red": (220, 40, 40), "green": (40, 180, 60), "blue": (40, 70, 220), "yellow": (230, 220, 50)}
_IMAGES = 2000


def build(name: str, folder: StoragePath) -> None:
    """Prepares the built-in dataset `name` in `folder`.

    It works in a temporary folder and then renames it, so that any number of processes may do this at once.
    """
    os.makedirs(folder.parent.path, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent.path, prefix=".") as scratch:
        corpus = Path(scratch) / "corpus.jsonl"
        out = locate(scratch) / "dataset"
        records: Iterator[dict[str, Any]] = {
            "python-stdlib": _standard_library(),
            "colours": colour_records(Path(scratch), _IMAGES),
            "riddles": riddle_records(),
            "sorting": sorting_records(),
        }[name]
        corpus.write_text("".join(json.dumps(record) + "\n" for record in records))
        Preparation(find_inputs([str(corpus)], out)[0], out, load_tokenizer("bytes"), PrepareOptions()).run()
        try:
            os.rename(out.path, folder.path)
        except OSError:
            if not (folder / MANIFEST).is_file():
                raise


def _standard_library() -> Iterator[dict[str, str]]:
    """Yields a record for each source file of the running Python's standard library."""
    root = Path(sysconfig.get_path("stdlib"))
    names = []
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = [name for name in subfolders if name not in _LEFT_OUT and name.isidentifier()]
        wanted = [file for file in files if file.endswith(".py") and not file.startswith("_sysconfigdata")]
        names += [str(Path(folder, file).relative_to(root)) for file in wanted]
    # In a scrambled order, so that the held-out end is like the rest.
    for name in sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest()):
        yield {"text": (root / name).read_text(encoding="utf-8", errors="replace")}


def colour_records(folder: Path, count: int, seed: int = 0) -> Iterator[dict[str, str]]:
    """Writes images of a coloured box on grey into `folder`, and yields records that name each one's colour.

    Only the image tells the colour, so a falling loss shows that the model uses it.
    """
    from PIL import Image

    generator = random.Random(seed)
    for index in range(count):
        name = generator.choice(list(COLOURS))
        left = generator.randrange(10)
        top = generator.randrange(10)
        image = Image.new("RGB", (28, 28), (generator.randrange(90, 160),) * 3)
        image.paste(tuple(c + generator.randrange(-25, 26) for c in COLOURS[name]), (left, top, left + 18, top + 18))
        image.save(folder / f"{index}.png")
        yield {"image": f"{index}.png", "text": f"<image>{name}"}
