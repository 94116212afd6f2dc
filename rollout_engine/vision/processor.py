"""Asks transformers' processor what stands for a picture or a clip in a prompt."""

import json
import reprlib
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
import transformers
from packaging.version import Version
from torch import Tensor

from rollout_engine.arrays import Ints
from rollout_engine.errors import ArgumentError, failing_as, needing_extra
from rollout_engine.models.vision import VisionConfig
from rollout_engine.validation import wrong_type
from rollout_engine.vision.content import Content, Piece
from rollout_engine.vision.decoding import KINDS, MAX_CLIP_PIXELS, Decoded
from rollout_engine.vision.lru import LruCache
from rollout_engine.vision.torch_defaults import plain_torch

_OLDEST_TRANSFORMERS = "5.10"
_RECENT_PIXEL_BYTES = 512 << 20
_RECENT_EXPANSION_TOKENS = 1 << 22
_ROPE_INPUTS = ("image_grid_thw", "video_grid_thw", "second_per_grid_ts")
_NOT_SETTINGS = {
    *("return_tensors", "return_metadata", "return_row_col_info", "video_metadata", "device"),
    *("data_format", "input_data_format"),
}


class Expansion(NamedTuple):
    """What the processor writes in place of an item's one token."""

    ids: Ints
    text: str
    replaces_wrapper: bool  # and of the tokens around it, as Qwen3-VL does for a clip
    rope_inputs: dict[str, Tensor]


class MediaProcessor:
    """One engine's. It loads the processor only when a prompt needs it."""

    def __init__(self, vision: VisionConfig, load: Callable[[], Any] | None) -> None:
        self.vision, self._load = vision, load
        self._contents: WeakValueDictionary[bytes, Content] = WeakValueDictionary()
        self._expansions: LruCache[bytes, Expansion] = LruCache(_RECENT_EXPANSION_TOKENS)
        self._pieces: LruCache[bytes, list[Piece]] = LruCache(_RECENT_PIXEL_BYTES)

    @property
    def has_processor(self) -> bool:
        return self._load is not None

    @cached_property
    def processor(self) -> Any:
        require_recent_transformers()
        if self._load is None:
            raise ArgumentError(
                "images and video need the model's processor; pass it in place of the tokenizer, "
                "as in from_model(model, processor)"
            )
        with needing_extra("vision", "the model's processor"):
            import PIL  # noqa: F401
            import torchvision  # noqa: F401

            if self.vision.config.model_type == "smolvlm":
                import num2words  # noqa: F401
        with failing_as(ArgumentError, "the model's processor could not be loaded"):
            return self._load()

    @cached_property
    def empty_model(self) -> Any:
        """For its `get_rope_index`."""
        return self.vision.empty_model()

    @cached_property
    def wrapper_ids(self) -> list[int]:
        """Qwen's templates put an item's token between these two."""
        config = self.vision.config
        return (
            [] if self.vision.tiled else [config.vision_start_token_id, config.vision_end_token_id]
        )

    @property
    def wrapper(self) -> list[str]:
        return list(self.processor.tokenizer.convert_ids_to_tokens(self.wrapper_ids)) or ["", ""]

    def token(self, kind: str) -> str:
        """What a chat template writes for an item."""
        self._preprocessor(kind)
        return str(getattr(self.processor, f"{kind}_token"))

    def content(self, decoded: Decoded, settings: Mapping[str, Any] | None) -> Content:
        """Equal ones are one object for as long as any prompt has them."""
        own = self._settings(settings or {})[decoded.kind]
        preprocessor, pixels = self._preprocessor(decoded.kind), decoded.pixels
        rescales = own.get("do_rescale", preprocessor.do_rescale)
        if rescales and pixels.dtype.kind == "f" and 0 < pixels.max() <= 1:
            raise ArgumentError(
                f"the {decoded.kind} has values from 0 to 1, which would turn black; multiply them "
                "by 255"
            )
        content = Content(decoded, own, preprocessor, self._pieces)
        content.rope_inputs = self.expansion(content).rope_inputs
        return self._contents.setdefault(content.digest, content)

    def made(self, content: Content) -> bool:
        """Another engine's content may have another processor's settings."""
        return content.recent is self._pieces

    def clear(self) -> None:
        self._pieces.clear()

    def expansion(self, content: Content) -> Expansion:
        if not (expansion := self._expansions.get(content.header)):
            expansion = self._expand(content)
            self._expansions.put(content.header, expansion, len(expansion.ids))
        return expansion

    def _expand(self, content: Content) -> Expansion:
        processor, kind = self.processor, content.kind
        value, keywords = content.processor_arguments()
        with failing_as(ArgumentError, f"the processor refused the {kind}"), plain_torch("cpu"):
            outputs = processor(
                text=[self.token(kind).join(self.wrapper)],
                **{f"{kind}s": [[value]], f"{kind}s_kwargs": keywords},
                add_special_tokens=False,
                return_tensors="pt",
            )
            rope = {
                name: torch.as_tensor(outputs[name]) for name in _ROPE_INPUTS if name in outputs
            }
            pieces = content.remember(outputs)
        ids = outputs["input_ids"][0].tolist()
        counts = [self.vision.feature_count(*piece) for piece in pieces]
        fits = all(counts) and sum(counts) == ids.count(self.vision.placeholder_id(kind))
        # Another merge_size gives the same count, with the patches in another order.
        merge = getattr(content.preprocessor, "merge_size", None)
        if not fits or content.settings.get("merge_size", merge) != merge:
            raise ArgumentError(
                f"with these settings, the processor's {kind} does not fit the model's tower; "
                "leave the sizes of tiles and patches as the model has them"
            )
        wrapped = [ids[0], ids[-1]] == self.wrapper_ids
        ids = ids[1:-1] if wrapped else ids
        return Expansion(
            np.array(ids, np.int32),
            processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False),
            bool(self.wrapper_ids) and not wrapped,
            rope,
        )

    def _preprocessor(self, kind: str) -> Any:
        if (found := getattr(self.processor, f"{kind}_processor", None)) is None:
            raise ArgumentError(f"a {type(self.processor).__name__} takes no {kind}")
        return found

    def _settings(self, given: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """For each kind, those that its processor reads. It would ignore the others."""
        settings: dict[str, dict[str, Any]] = {kind: {} for kind in KINDS}
        for name, value in given.items():
            nested = [kind for kind in KINDS if name == f"{kind}s_kwargs"]
            for key, item in (checked_settings(name, value) if nested else {name: value}).items():
                if not (kinds := [k for k in nested or KINDS if key in self._setting_names[k]]):
                    known = sorted(set[str]().union(*self._setting_names.values()))
                    raise ArgumentError(
                        f"mm_processor_kwargs has {key!r}, which is not one of this processor's "
                        f"settings: {', '.join(known)}"
                    )
                for kind in kinds:
                    settings[kind][key] = item
        return settings

    @cached_property
    def _setting_names(self) -> dict[str, set[str]]:
        found = {kind: getattr(self.processor, f"{kind}_processor", None) for kind in KINDS}
        return {
            kind: set(own.valid_kwargs.__annotations__) - _NOT_SETTINGS if own else set()
            for kind, own in found.items()
        }


def require_recent_transformers() -> None:
    if Version(transformers.__version__).release < Version(_OLDEST_TRANSFORMERS).release:
        raise ArgumentError(
            f"images and video need transformers {_OLDEST_TRANSFORMERS} or later, but "
            f"{transformers.__version__} is installed"
        )


def checked_settings(name: str, value: Any) -> dict[str, Any]:
    """A copy of `mm_processor_kwargs` as JSON would give it, without the values that are None."""

    def bounded(digits: str) -> int:
        if abs(number := int(digits)) > MAX_CLIP_PIXELS:
            raise ValueError(f"{number:,} is above the limit of {MAX_CLIP_PIXELS:,}")
        return number

    if not isinstance(value, Mapping):
        raise wrong_type(name, "a mapping from the processor's settings to their values", value)
    try:
        text = json.dumps(dict(value), allow_nan=False, default=lambda number: number.tolist())
        settings = json.loads(text, parse_int=bounded)
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"{name}={reprlib.repr(value)} cannot be used: {error}") from None
    return {key: item for key, item in settings.items() if item is not None}
