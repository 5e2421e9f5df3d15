"""Reads the loss masks, weights and labels by which a record keeps some or all of its text out of the loss.

A field that "stays unread" is not marked as read in its `TrackedObject`, and so is reported to the user as unused.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from k3train.data.prepare.parsing.dialects import (
    INVERTED_MASK_FIELDS,
    MASK_FIELDS,
    PREFERENCE_FIELDS,
    TOKEN_MASK_FIELDS,
)
from k3train.data.prepare.parsing.tracking import TrackedObject, as_flag, is_empty
from k3train.data.prepare.records import BrokenRecord, LeftOut, Segment, Untrained, excerpt, parse_if_text

_NO_LABEL = -100
# Ids are clamped to this, so that an absurd one fits into int64 and is later refused as outside the vocabulary.
_LARGEST_ID = 2**62


def mask_of(source: TrackedObject) -> bool | None:
    """Returns whether the loss is to cover a message or a part, or None if none of its fields says."""
    flags = [source.flag(name) for name in MASK_FIELDS if source.key(name)]
    flags += [source.flag(name) for name in PREFERENCE_FIELDS if as_flag(source.peek(name)) is not None]
    given = [flag for flag in flags if flag is not None]
    given += [not flag for flag in map(source.flag, INVERTED_MASK_FIELDS) if flag is not None]
    return all(given) if given else None


def mark_redundant_masks_read(source: TrackedObject) -> None:
    """Marks as read the masks that say "do not train" on a message that is never trained on anyway.

    A mask that asks for training stays unread, so that the user is told that it has no effect.
    """
    for name in (*MASK_FIELDS, *PREFERENCE_FIELDS):
        if as_flag(source.peek(name)) is False:
            source.mark_read(name)
    for name in INVERTED_MASK_FIELDS:
        if as_flag(source.peek(name)):
            source.mark_read(name)


def check_weight(record: TrackedObject) -> None:
    """Raises `LeftOut` for a record whose own weight is 0. A weight other than 0 or 1 stays unread."""
    for name in MASK_FIELDS:
        if record.key(name) and as_flag(record.peek(name)) is not None and not record.flag(name):
            raise LeftOut(f"have {name} 0 or false")
    for name in INVERTED_MASK_FIELDS:
        if record.key(name) and as_flag(record.peek(name)) is not None and record.flag(name):
            raise LeftOut(f"have {name} true")


def with_masked_spans(content: list[Any], message: TrackedObject) -> list[Any]:
    """Splits a reply's content by axolotl's ``train_detail``, which lists the spans of characters to train on."""
    spans = message.get("train_detail")
    if is_empty(spans):
        return content
    try:
        (text,) = content
        trained = np.zeros(len(text), bool)
        for span in spans:
            # ``end_offset`` is inclusive, and -1 means the end of the text.
            trained[span["begin_offset"] : span["end_offset"] + 1 or None] = span["train"]
    except (KeyError, TypeError, ValueError):
        raise BrokenRecord("train_detail needs one text, and spans with begin_offset, end_offset and train") from None
    return _split_by_mask(text, trained)


def _split_by_mask(content: Any, trained: np.ndarray) -> list[Segment]:
    """Splits a text or an array of ids where the mask `trained` changes, and wraps the masked runs as `Untrained`."""
    edges = [0, *(np.flatnonzero(np.diff(trained)) + 1), len(content)] if len(content) else []
    runs = ((content[start:stop], trained[start]) for start, stop in itertools.pairwise(edges))
    return [run if is_trained else Untrained(run) for run, is_trained in runs]


def check_preference(record: TrackedObject) -> None:
    """Raises `LeftOut` for a conversation that is labelled a bad example. A label that is text stays unread."""
    for name in PREFERENCE_FIELDS:
        value = record.peek(name)
        # `flag` refuses a number other than 0 or 1: the labels are then classes, and class 0 must not be dropped.
        is_number = isinstance(value, int | float) or (isinstance(value, str) and value.lstrip("-").isdecimal())
        if (is_number or as_flag(value) is not None) and not record.flag(name):
            raise LeftOut(f"have {name} 0 or false")


def flags_in(record: TrackedObject, name: str) -> list[bool] | None:
    """Returns a field's list of 0s and 1s as booleans, or None if the field holds no list."""
    listed = _list_in(record, name)
    if listed is None:
        return None
    if wrong := [value for value in listed if value not in (0, 1)]:
        raise BrokenRecord(
            f"{name} must list 0s and 1s, not {excerpt(wrong[0])}. If it is no mask: --ignore-field {name}"
        )
    return [bool(value) for value in listed]


def _list_in(record: TrackedObject, name: str) -> list[Any] | None:
    value = record.peek(name)
    if isinstance(value, str) and value.startswith("["):
        value = parse_if_text(value, name)
    if is_empty(value) or not isinstance(value, list):
        return None
    record.mark_read(name)
    return value


def masked_ids(listed: list[int], record: TrackedObject) -> list[Segment]:
    """Returns a record's token ids without their padding, split into trained and untrained runs."""
    ids = np.array([max(-_LARGEST_ID, min(item, _LARGEST_ID)) for item in listed], np.int64)
    if _list_in(record, "mask"):
        raise BrokenRecord(
            "a 1 in mask means trained in some libraries, and masked in others. Give it as loss_mask, with 1 for each "
            "trained token, or pass --ignore-field mask"
        )
    trained = _labelled(listed, record)
    for name in TOKEN_MASK_FIELDS:
        trained &= _token_mask(record, name, len(ids))
    kept = _token_mask(record, "attention_mask", len(ids))
    ids = ids[kept]
    trained = trained[kept]
    # The first token is never a target, so masking it alone does not make a document with a mask.
    return [ids] if trained[1:].all() else _split_by_mask(ids, trained)


def _token_mask(record: TrackedObject, name: str, length: int) -> np.ndarray:
    flags = flags_in(record, name)
    if flags is None:
        return np.ones(length, bool)
    if len(flags) != length:
        raise BrokenRecord(f"{name} has {len(flags)} entries for {length} token ids")
    return np.array(flags)


def _labelled(ids: list[int], record: TrackedObject) -> np.ndarray:
    """Returns which ids have a label other than -100. The labels may be aligned with the ids, or shifted by one."""
    labels = _list_in(record, "labels")
    if labels is None:
        return np.ones(len(ids), bool)
    for aligned in (labels, [_NO_LABEL, *labels[:-1]]):
        if len(aligned) == len(ids) and all(label in (_NO_LABEL, id_) for label, id_ in zip(aligned, ids, strict=True)):
            return np.array([label != _NO_LABEL for label in aligned], bool)
    raise BrokenRecord(
        f"labels must repeat the {len(ids)} token ids, with {_NO_LABEL} for each that is not trained on. "
        "If they are labels of another kind: --ignore-field labels"
    )
