"""Commands on datasets."""

from __future__ import annotations

import json as json_text
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from k3train.cli.common import Json, RunPath, byte_progress, group, print_json, print_rows, say, warn
from k3train.errors import InputError, some

if TYPE_CHECKING:
    from k3train.data.manifest import Manifest
    from k3train.rundir import RunDir

app = group("Prepare and inspect datasets.")
_MOST_SKIPS_SHOWN = 100
_MOST_FIELDS_NAMED = 200
_MOST_SEGMENTS_SHOWN = 12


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
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave out and count broken records and pictures.")
    ] = False,
    images: Annotated[bool, typer.Option("--images/--no-images", help="Read or ignore pictures and videos.")] = True,
    max_patches: Annotated[
        int, typer.Option(min=4, max=65536, help="Shrink larger pictures to this many patches.")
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
    from k3train.data.chat.system_prompts import OUR_WORDING, own_wording_warning, read_style, style_beside
    from k3train.data.prepare.encode import DatasetKind
    from k3train.data.prepare.inputs import find_inputs
    from k3train.data.prepare.prepare import Preparation, PrepareOptions, without_side_tables
    from k3train.data.tokenizer import load_tokenizer
    from k3train.storage import locate

    match = re.fullmatch(r"(\d{1,5})/(\d{1,5})", share)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--share {share} must be I/N with I from 0 to N - 1, as in --share $SLURM_ARRAY_TASK_ID/16")
    style = read_style(locate(wording)) if wording else style_beside(locate(tokenizer))
    texts = style.wording if style else OUR_WORDING
    own_share = int(match[1]), int(match[2])
    options = PrepareOptions(
        text_field, images, max_patches, skip_bad, own_share, workers, texts, tuple(ignore_field or ())
    )
    files, passed_over = find_inputs(inputs, locate(out))
    files, side_tables = without_side_tables(files, options)
    if passed_over or side_tables:
        warn(f"not read as corpus files: {some([*side_tables, *passed_over], 3)}")
    job = Preparation(files, locate(out), load_tokenizer(tokenizer, split_pattern), options)
    if wording and job.kind is not DatasetKind.CHAT:
        warn("warning: --wording has no effect, since the inputs are not conversations")
    shown = iter(range(_MOST_SKIPS_SHOWN))
    job.on_skip = lambda message: None if next(shown, None) is None else warn(f"skipped {message}")
    job.on_unread = _UnreadFields(is_plain=job.kind is DatasetKind.TEXT).name
    job.on_first = lambda segments: (warn if json else say)(_first_document(segments))
    with byte_progress("preparing", job.total_bytes) as job.on_progress:
        manifest = job.run()
    if job.is_outdated:
        warn(f"warning: an earlier release made {out}, and read fewer masks and forms. Prepare it into a new folder")
    job.on_unread(set(job.unread))
    for reason, count in job.left_out.items():
        warn(f"left out {count:,} of the records, which {reason}")
    reading = {"unread_fields": job.unread, "left_out": dict(job.left_out)}
    if manifest:
        own = manifest.chat and own_wording_warning(texts, manifest.chat.options)
        if own and tokenizer != "bytes" and (wording or not style):
            warn(f"warning: {own}")
        _print(manifest, json, reading)
    elif json:
        print_json({"share": share, "unfinished": job.unfinished} | reading)
    else:
        say(f"share {share} is done. {out} is complete once these have run: {some(job.unfinished)}")


class _UnreadFields:
    """Warns of each unread field once, as soon as it is met."""

    def __init__(self, *, is_plain: bool) -> None:
        self._is_plain = is_plain
        self._named: set[str] = set()

    def name(self, fields: Iterable[str]) -> None:
        from k3train.data.prepare.dialects import MESSAGE_FIELDS

        new = sorted(set(fields) - self._named)
        if not new or len(self._named) >= _MOST_FIELDS_NAMED:
            return
        self._named.update(new)
        listing = next((name for name in new if self._is_plain and name in MESSAGE_FIELDS), None)
        hint = f". To tune on the conversations: --text-field {listing}" if listing else ""
        warn(f"warning: these fields are not read, and have no effect: {some(new, _MOST_FIELDS_NAMED)}{hint}")


def _first_document(segments: list[dict[str, Any]]) -> str:
    from k3train.monitoring.format import abridged

    lines = ["The first document. Lines with + are trained on, and lines with . are not."]
    lines += [_with_margin(abridged(part["text"]), trained=part["trained"]) for part in segments[:_MOST_SEGMENTS_SHOWN]]
    if len(segments) > _MOST_SEGMENTS_SHOWN:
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
    from k3train.data.sources import prepared

    opened = Dataset(prepared(dataset))
    if verify:
        opened.verify()
    else:
        opened.manifest.check_shards(opened.folder)
    _print(opened.manifest, json)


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
    from k3train.oncall.inspect_batch import PastBatch
    from k3train.rundir import RunDir

    if not (match := re.fullmatch(r"(\d*)(?:(:)(\d*))?", rows or ":")):
        raise InputError(f"--rows {rows} must be a row, or A:B for rows A to B - 1, as in --rows 0:4")
    first = int(match[1] or 0)

    def chosen(count: int, of_step: int) -> range:
        if numbers := range(count)[first : (int(match[3]) if match[3] else None) if match[2] else first + 1]:
            return numbers
        raise InputError(f"--rows {rows}: step {of_step} has rows 0 to {count - 1}")

    if (folder := RunDir.open(run)).config().rl.tasks:
        _show_rollouts(folder, step, attempt, chosen, json)
        return
    batch = PastBatch(run, step, attempt)
    summary = batch.summary
    numbers = chosen(summary["global_batch"], step)
    if json:
        print(json_text.dumps(summary)[:-1] + ', "rows": [')
        for row in batch.rows(numbers):
            print(json_text.dumps(row) + "," * (row["row"] != numbers[-1]))
        print("]}")
        return
    ran = f"as attempt {summary['attempt']} had it" if summary["attempt"] else "which has not run yet"
    sizes = f"{summary['global_batch']} rows of {summary['seq_len']:,} tokens, {summary['targets']:,} targets"
    say(f"step {step}, {ran}: {sizes}, hash {summary['batch_hash']}")
    for source in summary["sources"]:
        say(f"{source['rows']:>6} rows from {source['path']}")
    say("Lines with + are trained on, and lines with . are not.")
    for row in batch.rows(numbers):
        say(
            f"\nrow {row['row']}, from {row['source']}"
            + f", {row['padding']:,} tokens of padding" * bool(row["padding"])
        )
        for document in row["documents"]:
            start = f" from its token {document['start']:,}" if document["start"] else ""
            counts = f"{document['tokens']:,} tokens, {document['targets']:,} targets"
            say(f"  document {document['document']}{start}: {counts}")
            for segment in document["segments"]:
                say(_with_margin(segment["text"], trained=segment["trained"]))


def _show_rollouts(
    run: RunDir, step: int, attempt: int | None, chosen: Callable[[int, int], range], json: bool
) -> None:
    from k3train.monitoring.report.incidents import one_line
    from k3train.monitoring.report.rollouts import facts, passages
    from k3train.rundir.model_stats import interval
    from k3train.rundir.samples import nearest_samples

    config = run.config()
    if step > config.train.steps:
        raise InputError(f"--step {step} is beyond the last step of {run}, {config.train.steps}")
    if not (found := nearest_samples(run, step, attempt)):
        when = f"some at one step in {interval(config.train.steps)}" if config.rl.samples else "none, with rl.samples=0"
        raise InputError(f"{f'attempt {attempt} of ' * bool(attempt)}{run} has kept no rollouts. It keeps {when}.")
    rows = [{"row": number} | found.samples[number] for number in chosen(len(found.samples), found.step)]
    if json:
        print_json({"step": found.step, "attempt": found.attempt, "rows": rows})
        return
    nearest = "" if found.step == step else f", the nearest to {step} that has any"
    say(f"step {found.step}{nearest}, as attempt {found.attempt} had it: {len(found.samples)} sample rollouts")
    say("Lines with + are the model's own, and lines with . are not trained on.")
    for row in rows:
        say(f"\nrow {row['row']}: {one_line(facts(row))}")
        for passage in passages(row):
            say(f"  {one_line(passage.speaker)}\n{_with_margin(passage.text, trained=passage.trained)}")


def _with_margin(text: str, *, trained: bool) -> str:
    margin = "    + " if trained else "    . "
    return margin + text.replace("\n", "\n" + margin)


def _print(manifest: Manifest, json: bool, more_json: dict[str, Any] | None = None) -> None:
    counts = {name: getattr(manifest, name) for name in ("documents", "tokens", "media", "skipped", "max_token_id")}
    names: dict[str, Any] = {"tokenizer": manifest.tokenizer.name, "fingerprint": manifest.fingerprint}
    counts["vocab_size"] = manifest.tokenizer.vocab_size
    if chat := manifest.chat:
        counts |= {"conversations": manifest.documents, "trained_tokens": chat.trained_tokens, "longest": chat.longest}
    if json:
        print_json(counts | names | (more_json or {}))
    else:
        print_rows({name: f"{count:,}" for name, count in counts.items() if count} | names)
