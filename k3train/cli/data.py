"""Commands on datasets."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from k3train.cli.common import Json, byte_progress, group, print_json, print_rows, say, warn
from k3train.errors import InputError, some

if TYPE_CHECKING:
    from k3train.data.manifest import Manifest

app = group("Prepare and inspect datasets.")
_MOST_SKIPS_SHOWN = 100


@app.command()
def prepare(
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files, folders or globs, local or s3://.")],
    out: Annotated[str, typer.Option(help="The dataset's folder, local or s3://.")],
    tokenizer: Annotated[str, typer.Option(help="bytes, a tokenizer.json or tiktoken file, a folder, or OWNER/MODEL.")],
    text_field: Annotated[str, typer.Option(help="The field or column that holds the text.")] = "text",
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave out and count broken records and pictures.")
    ] = False,
    images: Annotated[bool, typer.Option("--images/--no-images", help="Read or ignore the records' pictures.")] = True,
    max_patches: Annotated[
        int, typer.Option(min=4, max=65536, help="Shrink larger pictures to this many patches.")
    ] = 65536,
    share: Annotated[str, typer.Option(metavar="I/N", help="Be job I, from 0, of N that make one dataset.")] = "0/1",
    workers: Annotated[int | None, typer.Option(min=1, help="Threads. By default, one for each core.")] = None,
    split_pattern: Annotated[str | None, typer.Option(help="For a tiktoken file. By default, K3's.")] = None,
    json: Json = False,
) -> None:
    """Tokenize a corpus into a dataset. Run it again to resume.

    It reads text, JSON Lines (plain or compressed), Parquet, WebDataset tar shards and Megatron .bin/.idx.
    """
    from k3train.data.prepare.inputs import find_inputs
    from k3train.data.prepare.job import Options, Preparation
    from k3train.data.tokenizer import load_tokenizer
    from k3train.storage import locate

    match = re.fullmatch(r"(\d{1,5})/(\d{1,5})", share)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--share {share} must be I/N with I from 0 to N - 1, as in --share $SLURM_ARRAY_TASK_ID/16")
    files, passed_over = find_inputs(inputs, locate(out))
    if passed_over:
        warn(f"not read as corpus files: {some(passed_over, 3)}")
    options = Options(text_field, images, max_patches, skip_bad, (int(match[1]), int(match[2])), workers)
    job = Preparation(files, locate(out), load_tokenizer(tokenizer, split_pattern), options)
    shown = iter(range(_MOST_SKIPS_SHOWN))
    job.on_skip = lambda message: None if next(shown, None) is None else warn(f"skipped {message}")
    with byte_progress("preparing", job.total_bytes) as job.on_progress:
        manifest = job.run()
    if manifest:
        _print(manifest, json)
    elif json:
        print_json({"share": share, "unfinished": job.unfinished})
    else:
        say(f"share {share} is done. {out} is complete once these have run: {some(job.unfinished)}")


@app.command()
def inspect(
    dataset: Annotated[str, typer.Argument(metavar="DIR", help="A prepared dataset.")],
    verify: Annotated[bool, typer.Option("--verify", help="Also read every shard against its checksum.")] = False,
    json: Json = False,
) -> None:
    """Describe a dataset, and check that no shard is missing."""
    from k3train.data.dataset import Dataset
    from k3train.data.sources import prepared

    opened = Dataset(prepared(dataset))
    if verify:
        opened.verify()
    else:
        opened.manifest.check_shards(opened.folder)
    _print(opened.manifest, json)


def _print(manifest: Manifest, json: bool) -> None:
    counts = {name: getattr(manifest, name) for name in ("documents", "tokens", "media", "skipped", "max_token_id")}
    names: dict[str, Any] = {"tokenizer": manifest.tokenizer.name, "fingerprint": manifest.fingerprint}
    counts["vocab_size"] = manifest.tokenizer.vocab_size
    if json:
        print_json(counts | names)
    else:
        print_rows({name: f"{count:,}" for name, count in counts.items() if count} | names)
