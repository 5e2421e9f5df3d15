"""The job that prepares a dataset, or one share of it.

The main thread reads records in batches, worker threads encode them, and the main thread writes the results in the
inputs' order. Output goes into parts, each of which records where in the inputs the next begins, so a killed job
resumes.

With ``--share``, several jobs each take a consecutive share of the input files, and write into one folder. The last to
finish writes the manifest.
"""

from __future__ import annotations

import itertools
import os
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from k3train.data.chat.system_prompts import DEFAULT_WORDING
from k3train.data.dataset import digest
from k3train.data.inspect import marked_texts
from k3train.data.manifest import INDEX, MANIFEST, TOKENIZER_FOLDER, ChatStyle, Conversations, Manifest, Part
from k3train.data.prepare.encode import IN_CHAT_FORMAT, THINKING, TRAINED, DatasetKind, Encoded, Encoder, parse_record
from k3train.data.prepare.files.delimited import header_names
from k3train.data.prepare.files.inputs import Input, split_into_shares
from k3train.data.prepare.files.readers import read_records
from k3train.data.prepare.files.reading import SKIP_BAD_FIX, FileReading
from k3train.data.prepare.parsing import dialects
from k3train.data.prepare.parsing.documents import BrokenConversation, has_prompt_and_reply
from k3train.data.prepare.parsing.tracking import TrackedObject
from k3train.data.prepare.records import BrokenRecord, LeftOut, ParseOptions, Record
from k3train.data.prepare.writer import PartWriter, write_index
from k3train.data.selection import SELECTION, LengthLimits, Selection
from k3train.data.tokenizer import Tokenizer
from k3train.data.zarr_io import write_group
from k3train.errors import InputError, some
from k3train.storage import StoragePath

# Increase it whenever records are read differently, so that no unfinished dataset continues under other rules.
_READING_VERSION = 2
BATCH_BYTES = 1 << 20  # The input that a worker encodes at a time.
# A record of a few bytes can name a large image, so a batch that may hold images is kept short.
_BATCH_RECORDS = 4096
_BATCH_RECORDS_WITH_IMAGES = 16
# A part is closed once it is a quarter of all that was written before it, within these limits on `PartWriter.volume`.
# So a killed job loses at most that much, and a large corpus has few parts.
SMALLEST_PART = 1 << 24
_LARGEST_PART = 1 << 32
_MAX_SHOWN_TOKENS = 1 << 17
# The names that a preparation may leave in its folder.
_OUTPUT_NAMES = re.compile(
    rf"part-\d+-\d+|share-\d+-of-\d+\.json|zarr\.json|{TOKENIZER_FOLDER}|{INDEX}|{MANIFEST}|{SELECTION}|\..*"
)


@dataclass(frozen=True)
class PrepareOptions:
    """The options of ``k3 data prepare``."""

    text_field: str = "text"
    images: bool = True  # False reads the text alone.
    max_patches: int = 65536  # Larger images are shrunk.
    skip_bad: bool = False  # Whether to skip and count broken records, and not stop at the first.
    share: tuple[int, int] = (0, 1)  # This job's index, and the number of jobs that divide the files.
    workers: int | None = None  # Threads. None means one for each core.
    # The texts of the system messages that declare tools, the thinking effort and the like.
    wording: dict[str, str] = field(default_factory=DEFAULT_WORDING.copy)
    ignored_fields: tuple[str, ...] = ()  # The fields of a record to treat as absent.
    limits: LengthLimits = field(default_factory=LengthLimits)

    @property
    def main_fields(self) -> tuple[str, ...]:
        """The fields of which a record needs at least one."""
        others = (*dialects.MESSAGE_FIELDS, *dialects.PROMPT_FIELDS, "chosen") if self.text_field == "text" else ()
        return self.text_field, *others

    def fields(self, file: Input) -> ParseOptions:
        return ParseOptions(self.text_field, self.images, file.location.parent, ignored=self.ignored_fields)

    def reading(self, file: Input, *, exact: bool = True) -> FileReading:
        media = (*dialects.IMAGE_FIELDS, *dialects.VIDEO_FIELDS) if self.images else ()
        wanted = (self.text_field, *dialects.RECORD_FIELDS, *media)
        return FileReading(file, self.main_fields, wanted, exact, self.skip_bad)


@dataclass(frozen=True)
class _Batch:
    """Consecutive records of one file, which a worker is encoding."""

    file: int  # The file's index in the share.
    records_read: int  # How many of that file's records are read, up to and including this batch.
    bytes_read: int  # How many bytes of the whole share are read by then.
    encoded: Future[Encoded]


class Preparation:
    """One job that prepares a dataset in `out`. Set any callbacks, and call `run`.

    - `on_progress` gets the bytes of input that are done, out of `total_bytes`.
    - `on_skip` gets a message for each broken record that is skipped.
    - `on_unread` gets the fields that had no effect in each batch.
    - `on_first` gets the first document, as `marked_texts` gives it.

    After `run`, `unread` and `left_out` sum up all the parts that the job knows of, including those of earlier tries:
    the names of the fields that had no effect, and the number of valid records that gave no document, by the reason.
    `left_out_tokens` has the tokens of those that were left out for their length.
    """

    def __init__(
        self, inputs: Sequence[Input], out: StoragePath, tokenizer: Tokenizer, options: PrepareOptions
    ) -> None:
        self._out = out
        self._tokenizer = tokenizer
        self._options = options
        self.kind = _detect_kind(inputs, options)
        self._encoder = Encoder(tokenizer, options.max_patches, self.kind, options.wording, options.limits)
        self._shares = split_into_shares(inputs, options.share[1])
        self._files = self._shares[options.share[0]]
        self.total_bytes = sum(file.size for file in self._files)
        self.on_progress: Callable[[int], None] = lambda _: None
        self.on_skip: Callable[[str], None] = lambda _: None
        self.on_unread: Callable[[set[str]], None] = lambda _: None
        self.on_first: Callable[[list[dict[str, Any]]], None] = lambda _: None
        self.is_outdated = False  # Whether `out` held a finished dataset from a release that read fewer fields.
        self.unread: list[str] = []
        self.left_out: Counter[str] = Counter()
        self.left_out_tokens: Counter[str] = Counter()
        self.unfinished: list[str] = []  # The shares that other jobs have yet to finish.

        settings = digest([tokenizer.info.fingerprint, options.text_field, options.images, options.max_patches])
        if self.kind is DatasetKind.CHAT:
            settings = digest([settings, options.wording])
        if options.ignored_fields:
            settings = digest([settings, sorted(options.ignored_fields)])
        if options.limits:
            settings = digest([settings, options.limits.min_tokens, options.limits.max_tokens])
        self._settings = digest([settings, self.kind.name, _READING_VERSION])
        self._identities = {file: file.identity() for file in inputs}
        self._inputs_digest = digest([settings, list(self._identities.values())])
        # A part stays valid for as long as the files up to its last one are unchanged.
        self._digests: list[str] = []  # For each file, a digest of the settings and of all files up to it.
        running = self._settings
        for file in self._files:
            running = digest([running, self._identities[file]])
            self._digests.append(running)

    def run(self) -> Manifest | None:
        """Prepares this job's share. Returns the dataset's manifest, or None while other shares are `unfinished`."""
        out = self._out
        index, count = self._options.share
        if (out / MANIFEST).is_file():
            return self._existing_manifest()
        if out.is_file():
            raise InputError(f"--out {out} is a file. Choose a new or empty folder.")
        if foreign := [name for name in out.names() if not _OUTPUT_NAMES.fullmatch(name)]:
            raise InputError(
                f"--out {out} already holds other files ({some(foreign, 3)}). Choose a new or empty folder."
            )
        parts = self._finished_parts()
        with ThreadPoolExecutor(self._workers, "k3-prepare") as pool, ExitStack() as cleanup:
            cleanup.callback(pool.shutdown, cancel_futures=True)
            self._write_parts(parts, pool, cleanup)
        (out / f"share-{index}-of-{count}.json").write_json(
            {"inputs_digest": self._share_digest(index), "parts": parts}
        )
        self._sum_up(parts)
        return self._commit()

    def _sum_up(self, parts: Sequence[dict[str, Any]]) -> None:
        self.unread = sorted({name for part in parts for name in part.get("unread", ())})
        self.left_out = sum((Counter(part.get("left_out")) for part in parts), Counter())
        self.left_out_tokens = sum((Counter(part.get("left_out_tokens")) for part in parts), Counter())

    @property
    def _workers(self) -> int:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return self._options.workers or cores or 1

    def _share_digest(self, index: int) -> str:
        return digest([self._settings, [self._identities[file] for file in self._shares[index]]])

    def _existing_manifest(self) -> Manifest:
        """Returns the manifest of the finished dataset in `out`, which must come from the same inputs and options."""
        manifest = Manifest.read(self._out)
        if manifest.inputs_digest != self._inputs_digest:
            raise InputError(
                f"--out {self._out} already holds a dataset of other inputs or options. Remove it, or choose another."
            )
        manifest.check_shards(self._out)
        summaries = [(self._out / part.name / MANIFEST).read_json() for part in manifest.parts]
        self._sum_up(summaries)
        if selection := Selection.read(self._out):  # It also counts the parts in which no document was kept.
            self.left_out |= Counter(selection.left_out)
            self.left_out_tokens = Counter(selection.left_out_tokens)
        # Only the summaries of an older release lack the key "unread".
        self.is_outdated = self.kind is not DatasetKind.TEXT and any("unread" not in part for part in summaries)
        return manifest

    def _part_folder(self, number: int) -> StoragePath:
        return self._out / f"part-{self._options.share[0]:05d}-{number:05d}"

    def _finished_parts(self) -> list[dict[str, Any]]:
        """Returns the summaries of an earlier try's parts that are still valid, and removes the parts after them."""
        parts: list[dict[str, Any]] = []
        while (file := self._part_folder(len(parts)) / MANIFEST).is_file():
            summary = file.read_json()
            resume = summary["resume"]
            sizes = dict(file.parent.walk())
            has_all_shards = Part.from_json(summary["part"]).shards().items() <= sizes.items()
            # A slice is used because the share may now have fewer files.
            has_same_inputs = self._digests[resume["file"] : resume["file"] + 1] == [resume["digest"]]
            skipped_unasked = summary["skipped"] and not self._options.skip_bad
            if not has_all_shards or not has_same_inputs or skipped_unasked:
                break
            parts.append({key: value for key, value in summary.items() if key != "checksums"})
        first_stale = self._part_folder(len(parts)).name
        for name in self._out.names():
            if name.startswith(first_stale.rpartition("-")[0]) and name >= first_stale:
                # The manifest goes first, so that a half-removed part never looks finished.
                (self._out / name / MANIFEST).remove()
                (self._out / name).remove_tree()
        return parts

    def _batches(self, first_file: int, skip: int, pool: ThreadPoolExecutor) -> Iterator[_Batch]:
        """Reads the share from `first_file` on, without its first `skip` records, and submits batches to `pool`."""
        done = sum(file.size for file in self._files[:first_file])
        for index, file in enumerate(self._files[first_file:], first_file):
            # Only conversations write JSON numbers back as text, so only they need huge integers to be exact.
            reading = self._options.reading(file, exact=self.kind is DatasetKind.CHAT)
            fields = self._options.fields(file)
            records: list[Record] = []
            size = 0
            number = 0
            numbered = enumerate(read_records(reading), 1)
            for number, record in itertools.islice(numbered, skip if index == first_file else 0, None):
                records.append(record)
                size += _batch_cost(record)
                if size >= BATCH_BYTES:
                    yield _Batch(index, number, done + reading.position(), pool.submit(self._encoder, records, fields))
                    records = []
                    size = 0
            done += file.size
            if records:
                yield _Batch(index, number, done, pool.submit(self._encoder, records, fields))

    def _write_parts(self, parts: list[dict[str, Any]], pool: ThreadPoolExecutor, cleanup: ExitStack) -> None:
        """Writes the rest of the share after `parts`, and appends the summary of each new part to that list."""
        resume = parts[-1]["resume"] if parts else {"file": 0, "records": 0}
        writer: PartWriter | None = None
        has_shown = bool(parts)
        written = sum(part["volume"] for part in parts)
        for batch in _prefetch(self._batches(resume["file"], resume["records"], pool), 2 * self._workers):
            encoded = batch.encoded.result()
            for error in encoded.broken:
                message = f"{self._files[batch.file].location}{error}"
                if not self._options.skip_bad:
                    raise InputError(f"{message}. {SKIP_BAD_FIX}")
                self.on_skip(message)
            if encoded.ends and not has_shown:
                self._show_first(encoded)
                has_shown = True
            self.on_unread(encoded.unread)
            if writer is None:
                has_mask = self.kind is not DatasetKind.TEXT
                writer = PartWriter(self._part_folder(len(parts)), self._encoder.dtype.name, cleanup, has_mask=has_mask)
            writer.append(encoded)
            resume = {"file": batch.file, "records": batch.records_read, "digest": self._digests[batch.file]}
            if writer.volume >= min(max(written // 4, SMALLEST_PART), _LARGEST_PART):
                parts.append(writer.close(resume))
                written += writer.volume
                writer = None
            self.on_progress(batch.bytes_read)
        if writer:
            parts.append(writer.close(resume))
        self.on_progress(self.total_bytes)

    def _show_first(self, encoded: Encoded) -> None:
        ids = encoded.tokens[: min(encoded.ends[0], _MAX_SHOWN_TOKENS)]
        trained = np.ones(len(ids), bool) if self.kind is DatasetKind.TEXT else encoded.trained[: len(ids)]
        if encoded.items:
            trained = trained & (ids != self._tokenizer.info.media_id)
        self.on_first(marked_texts(ids.tolist(), trained.tolist(), self._tokenizer))

    def _commit(self) -> Manifest | None:
        """Writes and returns the dataset's manifest if all shares are finished. Otherwise it fills `unfinished`."""
        out = self._out
        count = self._options.share[1]
        names = set(out.names())
        shares = []
        for index in range(count):
            name = f"share-{index}-of-{count}.json"
            if name not in names:
                self.unfinished.append(f"{index}/{count}")
                continue
            share = (out / name).read_json()
            if share["inputs_digest"] != self._share_digest(index):
                self.unfinished.append(f"{index}/{count} (its files or options have changed)")
            shares.append(share)
        if self.unfinished:
            return None
        summaries = [summary for share in shares for summary in share["parts"]]
        self._sum_up(summaries)
        totals: dict[str, Any] = {
            key: sum(summary[key] for summary in summaries) for key in ("documents", "tokens", "media", "skipped")
        }
        if not totals["documents"]:
            reasons = "".join(f"; {count} {reason}" for reason, count in self.left_out.items())
            raise InputError(f"the inputs hold no documents ({totals['skipped']} broken records were skipped{reasons})")
        parts = tuple(Part.from_json(summary["part"]) for summary in summaries if summary["tokens"])
        for name, content in self._tokenizer.files.items():
            (out / TOKENIZER_FOLDER / name).write_bytes(content)
        write_group(out)
        manifest = Manifest(
            fingerprint=digest([self._tokenizer.info.fingerprint, [part.checksum for part in parts]]),
            max_token_id=max(summary["max_token_id"] for summary in summaries),
            tokenizer=self._tokenizer.info,
            inputs_digest=self._inputs_digest,
            parts=parts,
            **totals,
        )
        if self.kind is not DatasetKind.TEXT:
            manifest = self._with_index(manifest, sum((Counter(summary["chat"]) for summary in summaries), Counter()))
        self._record_selection()
        manifest.write(out)
        return manifest

    def _record_selection(self) -> None:
        limits = self._options.limits
        if limits:
            documents = {reason: self.left_out[reason] for reason in self.left_out_tokens}
            Selection(limits.min_tokens, limits.max_tokens, documents, dict(self.left_out_tokens)).write(self._out)
        elif SELECTION in self._out.names():  # It is from an earlier try with limits.
            (self._out / SELECTION).remove()

    def _with_index(self, manifest: Manifest, counts: Counter[str]) -> Manifest:
        """Writes the index by length, and returns the manifest with what a dataset with a loss mask adds."""
        index, longest = write_index(self._out, manifest.parts)
        # The style thinks by default if at least half of the documents do.
        style = ChatStyle(self._options.wording, 2 * counts[THINKING] >= manifest.documents)
        chat = Conversations(counts[TRAINED], longest, sorted(counts.keys() & style.wording), index)
        tokenizer = replace(manifest.tokenizer, chat=style if counts[IN_CHAT_FORMAT] else None)
        return replace(manifest, tokenizer=tokenizer, chat=chat)


def _batch_cost(record: Record) -> int:
    """Returns how many bytes a record counts for in its batch: its size, or more if it may have media."""
    if record.may_name_video:
        return BATCH_BYTES
    return max(record.size, BATCH_BYTES // (_BATCH_RECORDS_WITH_IMAGES if record.may_name_images else _BATCH_RECORDS))


def without_side_tables(inputs: Sequence[Input], options: PrepareOptions) -> tuple[list[Input], list[str]]:
    """Drops the CSV files that only lie beside a corpus in its folder, such as statistics.

    Returns the other inputs, and the paths of the dropped files.
    """
    found = [file for file in inputs if file.kind == "delimited" and not file.is_named]
    beside = {file for file in found if not _has_documents(file, options)}
    if len(beside) == len(inputs):  # Nothing else is left, so keep them: the error will name the missing column.
        return list(inputs), []
    return [file for file in inputs if file not in beside], sorted(str(file.location) for file in beside)


def _has_documents(table: Input, options: PrepareOptions) -> bool:
    columns = TrackedObject(dict.fromkeys(header_names(table.location, options.main_fields)))
    has_text = any(map(columns.key, (options.text_field, *dialects.MESSAGE_FIELDS)))
    return has_text or has_prompt_and_reply(columns, may_be_empty=True)


def _detect_kind(inputs: Sequence[Input], options: PrepareOptions) -> DatasetKind:
    """Returns what the dataset holds, by the first document of all inputs, so that every share agrees.

    For token ids it reads up to 4,096 records, since the first may happen to have nothing masked.
    """
    for file in inputs:
        if file.kind in ("text", "megatron"):
            return DatasetKind.TEXT
        has_ids = False
        for record in itertools.islice(read_records(options.reading(file)), _BATCH_RECORDS):
            try:
                document = parse_record(record, options.fields(file))
            except BrokenConversation:
                return DatasetKind.CHAT
            except (BrokenRecord, LeftOut):
                continue
            has_ids = isinstance(document.content, list) and isinstance(document.content[0], np.ndarray)
            kind = DatasetKind.of(document)
            if kind is not DatasetKind.TEXT or not has_ids:
                return kind
        if has_ids:
            break
    return DatasetKind.TEXT


def _prefetch(batches: Iterator[_Batch], count: int) -> Iterator[_Batch]:
    """Yields the batches in order, while up to `count` are submitted ahead so that the workers stay busy."""
    waiting = deque(itertools.islice(batches, count))
    while waiting:
        yield waiting.popleft()
        waiting.extend(itertools.islice(batches, 1))
