"""Reads what a tokenizer or a collator returns: `input_ids`, and a mask that marks the padding."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rollout_engine.errors import ArgumentError
from rollout_engine.tokenization.media_parts import MEDIA_FIELDS
from rollout_engine.validation import is_list, wrong_type

_IGNORED_LABEL = -100
_READ = ("input_ids", "attention_mask", "position_ids")
# These describe the tokens or a loss, and change nothing that a causal model computes.
_DESCRIPTIVE = (
    "token_type_ids",
    "special_tokens_mask",
    "offset_mapping",
    "length",
    "overflow_to_sample_mapping",
    "assistant_masks",
    "completion_mask",
    "labels",
    "mm_token_type_ids",
)


def is_encoding(value: Any) -> bool:
    return isinstance(value, Mapping) and "input_ids" in value


def is_batch(encoding: Mapping[str, Any]) -> bool:
    ids = encoding["input_ids"]
    return is_list(ids) and (getattr(ids, "ndim", 1) > 1 or (len(ids) > 0 and is_list(ids[0])))


def rows(batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    """An encoding for each row."""
    media = {name: batch[name] for name in MEDIA_FIELDS if batch.get(name) is not None}
    columns = _columns({name: v for name, v in batch.items() if name not in media}) | media
    count = len(batch["input_ids"])
    ids = batch["input_ids"]
    of_tensors = isinstance(ids, list | tuple) and all(isinstance(row, Tensor) for row in ids)
    if of_tensors and len(set(map(len, ids))) == 1:
        raise ArgumentError(
            "input_ids is a list of tensors of one length, which torch's default collator makes "
            "with a tensor for each position. Use DataCollatorWithPadding; or, if each tensor is "
            "a prompt, torch.stack them"
        )
    for name, column in columns.items():
        if not is_list(column) or len(column) != count:
            raise ArgumentError(f"{name} must have a row for each of the {count} of input_ids")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def unpadded(value: Any) -> Any:
    """The ids of one prompt or completion. Bare ids lose only the dimension of a batch of one."""
    if not is_encoding(value):
        return value[0] if getattr(value, "ndim", 1) == 2 and len(value) == 1 else value
    if is_batch(value):
        if (count := len(value["input_ids"])) != 1:
            raise ArgumentError(
                f"input_ids has {count} rows; give the whole batch to a call that takes a list, "
                "such as generate_groups or score_batch"
            )
        [value] = rows(value)
    columns = _columns(value)
    if len(columns) == 1:
        return columns["input_ids"]
    ids = _row("input_ids", columns["input_ids"])
    mask = _row("attention_mask", columns.get("attention_mask", np.ones(len(ids))), len(ids))
    if not np.isin(mask, (0, 1)).all():
        raise ArgumentError("attention_mask must hold only 0 and 1; packed rows are not supported")
    kept = mask.astype(bool)
    if "position_ids" in columns:
        positions = _row("position_ids", columns["position_ids"], len(ids))[kept]
        if (positions != np.arange(len(positions))).any():
            raise ArgumentError(
                "position_ids must count the tokens from 0; packed rows are not supported"
            )
    return ids[kept]


def _columns(encoding: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in encoding.items():
        if name not in (*_READ, *_DESCRIPTIVE) and value is not None:
            raise ArgumentError(
                f"the field {name!r} beside input_ids is not supported; "
                "pass only input_ids and attention_mask, with any pictures in 'images' or 'videos'"
            )
    columns = {name: encoding[name] for name in _READ if encoding.get(name) is not None}
    if len(columns) == 1 and _has_ignored_label(encoding.get("labels")):
        raise ArgumentError(
            f"labels of {_IGNORED_LABEL} may mark padding or packed rows, and there is no "
            "attention_mask to say so; add one, or leave labels out"
        )
    return columns


def _has_ignored_label(labels: Any) -> bool:
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    return any(map(_has_ignored_label, labels)) if is_list(labels) else labels == _IGNORED_LABEL


def _row(name: str, values: Any, length: int | None = None) -> NDArray[Any]:
    if not is_list(values) or (len(values) and is_list(values[0])):
        raise wrong_type(name, "a flat list of integers", values)
    if length is not None and len(values) != length:
        raise ArgumentError(f"{name} has {len(values)} values for {length} input_ids")
    try:
        return np.asarray(values.tolist() if hasattr(values, "tolist") else values)
    except ValueError:
        raise wrong_type(name, "a flat list of integers", values) from None
