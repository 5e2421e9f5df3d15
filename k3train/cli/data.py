"""``k3 data prepare``, ``k3 data inspect`` and ``k3 data show``."""

from __future__ import annotations

import json as json_module
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from k3train.cli.common import Json, RunPath, byte_progress, group, inform, print_fields, print_json, say
from k3train.errors import InputError, some

if TYPE_CHECKING:
    from k3train.data.manifest import Manifest
    from k3train.data.selection import Selection
    from k3train.rundir import RunDir

app = group("Prepare and inspect datasets.")
_MAX_SEGMENTS_SHOWN = 12


@app.command()
def prepare(
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files, folders or globs, local or s3://.")],
    out: Annotated[str, typer.Option(help="The dataset's folder, local or s3://.")],
    tokenizer: Annotated[str, typer.Option(help="bytes, a tokenizer.json or tiktoken file, a folder, or OWNER/MODEL.")],
    text_field: Annotated[str, typer.Option(help="The field or column that holds the text or the messages.")] = "text",
    ignore_field: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Read the records as if they lacked this field. Repeatable."),
    ] = None,
    min_tokens: Annotated[str | None, typer.Option(metavar="N", help="Leave out documents with fewer tokens.")] = None,
    max_tokens: Annotated[str | None, typer.Option(metavar="N", help="Leave out documents with more tokens.")] = None,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave out and count broken records and images.")
    ] = False,
    images: Annotated[bool, typer.Option("--images/--no-images", help="Read or ignore images and videos.")] = True,
    max_patches: Annotated[
        int, typer.Option(min=4, max=65536, help="Shrink larger images to this many patches.")
    ] = 65536,
    share: Annotated[str, typer.Option(metavar="I/N", help="Be job I, from 0, of N that make one dataset.")] = "0/1",
    workers: Annotated[int | None, typer.Option(min=1, help="Threads. By default, one for each core.")] = None,
    split_pattern: Annotated[str | None, typer.Option(help="For a tiktoken file. By default, K3's.")] = None,
    wording: Annotated[
        str | None, typer.Option(metavar="FILE", help="For conversations: JSON with the texts of the option messages.")
    ] = None,
    json: Json = False,
) -> None:
    """Tokenize a corpus into a dataset. Run it again to resume.

    It reads text, JSON, JSON Lines, CSV and TSV (plain or compressed), Parquet, Arrow, save_to_disk folders, WebDataset
    tar shards and Megatron .bin/.idx. Conversations are put into K3's chat format. It shows the first document as it
    will be trained on, and names every field that it does not read.
    """
    from k3train.data.prepare.prepare import PrepareOptions
    from k3train.data.selection import LengthLimits, Selection
    from k3train.storage import locate
    from k3train.workflows.prepare_data import DatasetBuilder

    options = PrepareOptions(
        text_field=text_field,
        images=images,
        max_patches=max_patches,
        skip_bad=skip_bad,
        share=_parse_share(share),
        workers=workers,
        ignored_fields=tuple(ignore_field or ()),
        limits=LengthLimits(_parse_limit("--min-tokens", min_tokens), _parse_limit("--max-tokens", max_tokens)),
    )
    builder = DatasetBuilder(
        inputs, out, options, inform, tokenizer=tokenizer, split_pattern=split_pattern, wording_file=wording
    )
    job = builder.job
    show_preview = inform if json else say
    with byte_progress("preparing", job.total_bytes) as on_progress:
        manifest = builder.run(on_progress, lambda segments: show_preview(_first_document(segments)))
    builder.report(manifest)
    not_read = {
        "unread_fields": job.unread,
        "left_out": dict(job.left_out),
        "left_out_tokens": dict(job.left_out_tokens),
    }
    if manifest:
        _print_manifest(manifest, Selection.read(locate(out)), json, not_read)
    elif json:
        print_json({"share": share, "unfinished": job.unfinished} | not_read)
    else:
        say(f"share {share} is done. {out} is complete once these have run: {some(job.unfinished)}")


def _parse_limit(option: str, text: str | None) -> int | None:
    """Parses a limit on a document's tokens. A minimum of 0 is no limit."""
    from k3train.config.fields import parse_tokens

    try:
        tokens = parse_tokens(text)
    except ValueError:
        raise InputError(f"{option} {text} must be a whole number of tokens, such as 32768 or 100k") from None
    if tokens == 0 and option == "--max-tokens":
        raise InputError("--max-tokens 0 would leave out every document. Omit it for no limit")
    return tokens or None


def _parse_share(text: str) -> tuple[int, int]:
    """Parses ``--share I/N`` into this job's index and the number of jobs."""
    match = re.fullmatch(r"(\d{1,5})/(\d{1,5})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--share {text} must be I/N with I from 0 to N - 1, as in --share $SLURM_ARRAY_TASK_ID/16")
    return int(match[1]), int(match[2])


def _first_document(segments: list[dict[str, Any]]) -> str:
    """Formats the preview of a corpus's first document, marked by what is trained on."""
    from k3train.monitoring.format import abridged

    lines = ["The first document. Lines with + are trained on, and lines with . are not."]
    lines += [_with_margin(abridged(part["text"]), trained=part["trained"]) for part in segments[:_MAX_SEGMENTS_SHOWN]]
    if len(segments) > _MAX_SEGMENTS_SHOWN:
        lines.append("    and so on")
    return "\n".join(lines)


@app.command()
def inspect(
    dataset: Annotated[str, typer.Argument(metavar="DIR", help="A prepared dataset.")],
    verify: Annotated[bool, typer.Option("--verify", help="Also read every shard against its checksum.")] = False,
    json: Json = False,
) -> None:
    """Describe a dataset, and check that no shard is missing."""
    from k3train.data.dataset import Dataset
    from k3train.data.selection import Selection
    from k3train.data.sources import prepared

    opened = Dataset(prepared(dataset))
    if verify:
        opened.verify()
    else:
        opened.manifest.check_shards(opened.folder)
    _print_manifest(opened.manifest, Selection.read(opened.folder), json)


@app.command()
def show(
    run: RunPath,
    step: Annotated[int, typer.Option(min=1, help="The step, from 1.")],
    rows: Annotated[str | None, typer.Option(metavar="A:B", help="One row, or rows A to B - 1, from 0.")] = None,
    attempt: Annotated[int | None, typer.Option(help="By default, the last that ran the step.")] = None,
    json: Json = False,
) -> None:
    """Print a step's batch: its sources, documents and text, and what is trained on.

    Of reinforcement learning, the sample rollouts that were kept nearest to the step.
    """
    from k3train.rundir import RunDir

    selection = _RowSelection.parse(rows)
    folder = RunDir.open(run)
    if folder.config().rl.tasks:
        _show_rollouts(folder, step, attempt, selection, json)
    else:
        _show_batch(run, step, attempt, selection, json)


@dataclass(frozen=True)
class _RowSelection:
    """The rows of a batch that ``--rows`` asks for: from `start` up to, but not including, `stop`."""

    text: str | None  # The option as it was typed.
    start: int
    stop: int | None

    @classmethod
    def parse(cls, text: str | None) -> _RowSelection:
        # Accepts one row, "A", or a slice in which either end may be missing: "A:B", "A:", ":B" or ":".
        match = re.fullmatch(r"(?P<start>\d*)(?:(?P<colon>:)(?P<stop>\d*))?", text or ":")
        if not match:
            raise InputError(f"--rows {text} must be a row, or A:B for rows A to B - 1, as in --rows 0:4")
        start = int(match["start"] or 0)
        if not match["colon"]:
            return cls(text, start, start + 1)
        return cls(text, start, int(match["stop"]) if match["stop"] else None)

    def within(self, count: int, step: int) -> range:
        """Returns the selected row numbers of a step that has `count` rows. Raises if there are none."""
        numbers = range(count)[self.start : self.stop]
        if not numbers:
            raise InputError(f"--rows {self.text}: step {step} has rows 0 to {count - 1}")
        return numbers


def _show_batch(run: str, step: int, attempt: int | None, selection: _RowSelection, json: bool) -> None:
    from k3train.oncall.inspect_batch import PastBatch
    from k3train.rundir import RunDir
    from k3train.rundir.parent import read_parent

    batch = PastBatch(run, step, attempt)
    summary = batch.summary
    numbers = selection.within(summary["global_batch"], step)
    if json:  # One JSON object is streamed row by row, since the whole batch may not fit in memory.
        print(json_module.dumps(summary).removesuffix("}") + ', "rows": [')
        for row in batch.rows(numbers):
            print(json_module.dumps(row) + ("" if row["row"] == numbers[-1] else ","))
        print("]}")
        return
    origin = f"as attempt {summary['attempt']} had it" if summary["attempt"] else "which has not run yet"
    if (parent := read_parent(RunDir(run))) and step <= parent.step:
        origin = f"as its parent {parent.name} had it"
    sizes = f"{summary['global_batch']} rows of {summary['seq_len']:,} tokens, {summary['targets']:,} targets"
    say(f"step {step}, {origin}: {sizes}, hash {summary['batch_hash']}")
    for source in summary["sources"]:
        say(f"{source['rows']:>6} rows from {source['path']}")
    say("Lines with + are trained on, and lines with . are not.")
    for row in batch.rows(numbers):
        padding = f", {row['padding']:,} tokens of padding" if row["padding"] else ""
        say(f"\nrow {row['row']}, from {row['source']}{padding}")
        for document in row["documents"]:
            start = f" from its token {document['start']:,}" if document["start"] else ""
            counts = f"{document['tokens']:,} tokens, {document['targets']:,} targets"
            say(f"  document {document['document']}{start}: {counts}")
            for segment in document["segments"]:
                say(_with_margin(segment["text"], trained=segment["trained"]))


def _show_rollouts(run: RunDir, step: int, attempt: int | None, selection: _RowSelection, json: bool) -> None:
    from k3train.monitoring.format import one_line
    from k3train.monitoring.report.rollouts import sample_summary
    from k3train.oncall.inspect_batch import sample_rollouts

    found = sample_rollouts(run, step, attempt)
    rows = [{"row": number} | found.samples[number] for number in selection.within(len(found.samples), found.step)]
    if json:
        print_json({"step": found.step, "attempt": found.attempt, "rows": rows})
        return
    nearest = "" if found.step == step else f", the nearest to {step} that has any"
    say(f"step {found.step}{nearest}, as attempt {found.attempt} had it: {len(found.samples)} sample rollouts")
    say("Lines with + are the model's own, and lines with . are not trained on.")
    for row in rows:
        say(f"\nrow {row['row']}: {one_line(sample_summary(row))}")
        print_transcript(row)


def print_transcript(rollout: dict[str, Any]) -> None:
    """Prints the turns of a sample rollout, or of one from the dump."""
    from k3train.monitoring.format import one_line
    from k3train.monitoring.report.rollouts import transcript_turns

    for turn in transcript_turns(rollout):
        say(f"  {one_line(turn.speaker)}\n{_with_margin(turn.text, trained=turn.trained)}")


def _with_margin(text: str, *, trained: bool) -> str:
    """Marks each line of a text with ``+`` if it is trained on, and with ``.`` if it is not."""
    margin = "    + " if trained else "    . "
    return margin + text.replace("\n", "\n" + margin)


def _print_manifest(
    manifest: Manifest, selection: Selection | None, json: bool, more_json: dict[str, Any] | None = None
) -> None:
    """Prints a dataset's counts, its selection by length and its tokenizer. Counts of 0 are shown only in JSON."""
    counts = {
        "documents": manifest.documents,
        "tokens": manifest.tokens,
        "media": manifest.media,
        "skipped": manifest.skipped,
        "max_token_id": manifest.max_token_id,
        "vocab_size": manifest.tokenizer.vocab_size,
    }
    if chat := manifest.chat:
        counts |= {"conversations": manifest.documents, "trained_tokens": chat.trained_tokens, "longest": chat.longest}
    if selection:
        limits = {"min_tokens": selection.min_tokens, "max_tokens": selection.max_tokens}
        counts |= {name: limit for name, limit in limits.items() if limit}
        counts["unselected_documents"] = sum(selection.left_out.values())
        counts["unselected_tokens"] = sum(selection.left_out_tokens.values())
    names: dict[str, Any] = {"tokenizer": manifest.tokenizer.name, "fingerprint": manifest.fingerprint}
    if json:
        print_json(counts | names | (more_json or {}))
    else:
        print_fields({name: f"{count:,}" for name, count in counts.items() if count} | names)
