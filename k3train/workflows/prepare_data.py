"""``k3 data prepare``: finds a corpus's files, tokenizes them into a dataset, and reports what it did not read."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from k3train.data.chat.system_prompts import DEFAULT_WORDING, default_wording_warning, read_style, style_in_folder
from k3train.data.manifest import Manifest
from k3train.data.prepare.encode import DatasetKind
from k3train.data.prepare.files.inputs import find_inputs
from k3train.data.prepare.parsing.dialects import MESSAGE_FIELDS
from k3train.data.prepare.prepare import Preparation, PrepareOptions, without_side_tables
from k3train.data.tokenizer import load_tokenizer
from k3train.errors import some
from k3train.storage import locate

_MAX_SKIPS_SHOWN = 100
_MAX_FIELDS_NAMED = 200


class DatasetBuilder:
    """Sets up a `Preparation` from names that the user gave, runs it, and tells `inform` what is worth knowing.

    `wording_file` holds the *wording*: the texts of the messages by which the chat format declares options such as the
    thinking effort. Without it, the wording that lies beside the tokenizer is used, or else k3train's own. It replaces
    the wording in `options`.
    """

    def __init__(
        self,
        inputs: list[str],
        out: str,
        options: PrepareOptions,
        inform: Callable[[str], None],
        *,
        tokenizer: str,
        split_pattern: str | None,
        wording_file: str | None,
    ) -> None:
        self._out = out
        self._inform = inform
        self._skips_shown = 0
        self._fields_named: set[str] = set()
        style = read_style(locate(wording_file)) if wording_file else style_in_folder(locate(tokenizer))
        self._wording = style.wording if style else DEFAULT_WORDING
        # The wording matters only with a released model's tokenizer, and one that came with the tokenizer is right.
        self._checks_wording = tokenizer != "bytes" and (bool(wording_file) or not style)
        options = replace(options, wording=self._wording)
        files, skipped_files = find_inputs(inputs, locate(out))
        files, side_tables = without_side_tables(files, options)
        if skipped_files or side_tables:
            inform(f"not read as corpus files: {some([*side_tables, *skipped_files], 3)}")
        self.job = Preparation(files, locate(out), load_tokenizer(tokenizer, split_pattern), options)
        if wording_file and self.job.kind is not DatasetKind.CHAT:
            inform("warning: --wording has no effect, since the inputs are not conversations")

    def run(
        self, on_progress: Callable[[int], None], on_first_document: Callable[[list[dict[str, Any]]], None]
    ) -> Manifest | None:
        """Writes the dataset and returns its manifest, or None if other jobs of a ``--share`` have yet to finish."""
        job = self.job
        job.on_skip = self._report_skip
        job.on_unread = self._report_unread_fields
        job.on_first = on_first_document
        job.on_progress = on_progress
        return job.run()

    def report(self, manifest: Manifest | None) -> None:
        """Tells `inform` what was left out or may be wrong, once `run` has returned `manifest`."""
        if self.job.is_outdated:
            self._inform(
                f"warning: an earlier release made {self._out}, and read fewer masks and forms. "
                "Prepare it into a new folder"
            )
        self._report_unread_fields(self.job.unread)
        for reason, count in self.job.left_out.items():
            tokens = self.job.left_out_tokens[reason]
            in_all = f" ({tokens:,} tokens in all)" if tokens else ""
            self._inform(f"left out {count:,} of the records, which {reason}{in_all}")
        if manifest and manifest.chat and self._checks_wording:
            warning = default_wording_warning(self._wording, manifest.chat.options)
            if warning:
                self._inform(f"warning: {warning}")

    def _report_skip(self, message: str) -> None:
        if self._skips_shown < _MAX_SKIPS_SHOWN:
            self._skips_shown += 1
            self._inform(f"skipped {message}")

    def _report_unread_fields(self, fields: Iterable[str]) -> None:
        """Warns once about each field of the records that is not read, as soon as it is met."""
        new = sorted(set(fields) - self._fields_named)
        if not new or len(self._fields_named) >= _MAX_FIELDS_NAMED:
            return
        self._fields_named.update(new)
        message_fields = [name for name in new if name in MESSAGE_FIELDS]
        hint = ""
        if message_fields and self.job.kind is DatasetKind.TEXT:
            hint = f". To tune on the conversations: --text-field {message_fields[0]}"
        self._inform(f"warning: these fields are not read, and have no effect: {some(new, _MAX_FIELDS_NAMED)}{hint}")
