"""Expands the tokens that stand for a prompt's items, and finds each item's placeholders."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rollout_engine.arrays import Ints
from rollout_engine.errors import ArgumentError
from rollout_engine.media import MediaItem, PromptMedia
from rollout_engine.vision.content import Content
from rollout_engine.vision.decoding import KINDS
from rollout_engine.vision.processor import MediaProcessor

TOKEN_TYPES = {"image": 1, "video": 2}  # in transformers' mm_token_type_ids


def expanded_text(processor: MediaProcessor, text: str, contents: Sequence[Content]) -> str:
    """A clip's timestamps are text, whose tokens depend on what stands beside them."""
    for kind, own in _by_kind(contents).items():
        token, expansions = processor.token(kind), list(map(processor.expansion, own))
        if text.count(token) != len(own):  # they are expanded already, or `locate` will object
            continue
        marks = [token.join(processor.wrapper)] * expansions[0].replaces_wrapper + [token]
        first, *rest = re.split("|".join(map(re.escape, marks)), text)
        text = first + "".join(e.text + after for e, after in zip(expansions, rest, strict=True))
    return text


def expanded_ids(processor: MediaProcessor, ids: Ints, contents: Sequence[Content]) -> Ints:
    for kind, own in _by_kind(contents).items():
        token = processor.processor.tokenizer.convert_tokens_to_ids(processor.token(kind))
        if len(places := np.flatnonzero(ids == token).tolist()) != len(own):
            continue
        pieces, done = [], 0
        for place, expansion in zip(places, map(processor.expansion, own), strict=True):
            wrapped = ids[max(place - 1, 0) : place + 2 : 2].tolist() == processor.wrapper_ids
            margin = int(wrapped and expansion.replaces_wrapper)
            pieces += [ids[done : place - margin], expansion.ids]
            done = place + 1 + margin
        ids = np.concatenate([*pieces, ids[done:]])
    return ids


def locate(
    processor: MediaProcessor, ids: Ints, contents: Sequence[Content], start: int = 0
) -> list[MediaItem]:
    """The items whose placeholders are all those from `start` on, in the order of the prompt."""
    vision, by_kind = processor.vision, _by_kind(contents)
    if vision.tiled and len(by_kind) > 1:
        raise ArgumentError("SmolVLM takes images or video in one prompt, but not both")
    found = []
    for kind in (by_kind or KINDS[:1]) if vision.tiled else KINDS:
        own, placeholder = by_kind.get(kind, []), vision.placeholder_id(kind)
        places = start + np.flatnonzero(ids[start:] == placeholder).astype(np.int32)
        patterns = [np.flatnonzero(processor.expansion(c).ids == placeholder) for c in own]
        if len(places) != (needed := sum(map(len, patterns))):
            expanded = f" (which would take {len(own)}, or {needed:,} once expanded)" * bool(own)
            raise ArgumentError(
                f"it has {len(places):,} {kind} placeholders (id {placeholder}), but "
                f"{len(own)} {kind}{'s' * (len(own) != 1)}{expanded}. To go on from ids that the "
                "model has sampled, pass {'input_ids': ids, 'media': group.media}"
            )
        for number, (content, pattern) in enumerate(zip(own, patterns, strict=True)):
            positions, places = np.split(places, [len(pattern)])
            if ((np.diff(positions) == 1) != (np.diff(pattern) == 1)).any():
                raise ArgumentError(
                    f"its placeholders do not fit {kind} {number}: they were expanded for another "
                    "one, or with other settings (mm_processor_kwargs)"
                )
            found.append(MediaItem(content.digest, positions, content))
    return sorted(found, key=lambda item: int(item.positions[0]))


def item_at(processor: MediaProcessor, content: Content, positions: Ints) -> MediaItem:
    """For placeholders that another engine has found."""
    placeholder = processor.vision.placeholder_id(content.kind)
    if (processor.expansion(content).ids == placeholder).sum() != len(positions):
        raise ArgumentError(f"this engine's processor gives its {content.kind} another size")
    return MediaItem(content.digest, positions, content)


def adopted(processor: MediaProcessor, media: PromptMedia) -> PromptMedia | None:
    """The same pictures and clips, as this processor takes them."""
    if all(processor.made(item.content) for item in media.items):
        return media
    items = []
    for item in media.items:
        content = processor.content(item.content.decoded(), item.content.settings)
        items.append(item_at(processor, content, item.positions))
    return prompt_media(processor, items)


def prompt_media(processor: MediaProcessor, items: Sequence[MediaItem]) -> PromptMedia | None:
    """The positions are those of transformers' own code, so they are the trainer's too."""
    if not items:
        return None
    if processor.vision.tiled:
        return PromptMedia(tuple(items))
    length = int(items[-1].positions[-1]) + 2  # with a token of text, which shows `rope_delta`
    types = token_types(items, length)[None]
    try:
        with torch.device("cpu"):
            positions, _ = processor.empty_model.get_rope_index(
                torch.zeros_like(types), mm_token_type_ids=types, **rope_inputs(items)
            )
    except (RuntimeError, StopIteration) as error:
        raise ArgumentError("M-RoPE needs a token between two pictures' placeholders") from error
    listed = positions[:, 0].T.clamp(max=2**30).numpy().astype(np.int32, order="C")
    return PromptMedia(tuple(items), listed[:-1], int(listed[-1, 0]) - (length - 1))


def token_types(items: Sequence[MediaItem], length: int) -> torch.Tensor:
    types = np.zeros(length, np.int64)
    for item in items:
        types[item.positions] = TOKEN_TYPES[item.content.kind]
    return torch.from_numpy(types)


def rope_inputs(items: Sequence[MediaItem]) -> dict[str, Any]:
    """Their grids and frame rates, as transformers' models take them."""
    each = [item.content.rope_inputs for item in items]
    names = dict.fromkeys(name for own in each for name in own)
    return {name: torch.cat([own[name] for own in each if name in own]) for name in names}


def _by_kind(contents: Sequence[Content]) -> dict[str, list[Content]]:
    by_kind = {kind: [each for each in contents if each.kind == kind] for kind in KINDS}
    return {kind: own for kind, own in by_kind.items() if own}
