"""What a `MediaItem` holds: a picture or a clip, and how to make its pixel values."""

import copy
import hashlib
import json
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout_engine.vision.decoding import Decoded, decode
from rollout_engine.vision.lru import LruCache
from rollout_engine.vision.torch_defaults import plain_torch


class Piece(NamedTuple):
    """What the tower encodes in one pass: a tile of SmolVLM, or a whole item of Qwen."""

    pixel_values: Tensor  # [3, height, width], or [patches, values]
    layout: Tensor  # which pixels of the tile count, or the grid of patches: time, height, width


class Content:
    """Pixel values take many times the memory of a picture, so only a bounded cache has them."""

    def __init__(
        self,
        decoded: Decoded,
        settings: dict[str, Any],
        preprocessor: Any,
        recent: LruCache[bytes, list[Piece]] | None = None,
    ) -> None:
        kind, pixels, metadata, file = decoded
        self.kind, self.pixel_count = kind, decoded.pixel_count
        self.source = file or decoded
        self.nbytes = len(file) if file else pixels.nbytes
        self.settings = settings  # those of mm_processor_kwargs that concern its kind
        self.preprocessor = preprocessor  # transformers' image processor or video processor
        self.recent = recent
        self.rope_inputs: dict[str, Tensor] = {}
        """For Qwen, the processor's other outputs: its grid, and the seconds between its frames."""
        described = [kind, pixels.dtype.name, pixels.shape, metadata, settings]
        self.header = json.dumps(described, sort_keys=True, separators=(",", ":")).encode()
        """All that it has but the pixels. That is enough to fix its placeholders."""
        digest = hashlib.sha256(self.header)
        digest.update(pixels.data)
        self.digest = digest.digest()
        """It is part of the noise's address, so its definition must never change."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"recent": None}

    def decoded(self) -> Decoded:
        return decode(self.kind, self.source, f"the {self.kind}")

    def processor_arguments(self) -> tuple[Any, dict[str, Any]]:
        """The picture or the clip, and its keywords, as the preprocessor takes them."""
        from PIL import Image

        (kind, pixels, metadata, _), keywords = self.decoded(), copy.deepcopy(self.settings)
        if kind == "image" and pixels.dtype == np.uint8:
            return Image.fromarray(pixels), keywords
        keywords["input_data_format"] = "channels_last"
        # The processor's own apply_chat_template samples frames in these cases too.
        asked = keywords.get("fps") or keywords.get("num_frames")
        own_rate = getattr(self.preprocessor, "fps", None)
        can_sample = own_rate and {"fps", "duration"} <= metadata.keys()
        if "frames_indices" in metadata:  # they have been sampled already
            keywords.setdefault("do_sample_frames", False)
        elif asked or can_sample:
            keywords.setdefault("do_sample_frames", True)
        if metadata:
            indices = {"frames_indices": list(range(len(pixels)))}
            keywords["video_metadata"] = [indices | copy.deepcopy(metadata)]
        return pixels.copy(), keywords  # a processor may normalise floats in place

    def pieces(self) -> list[Piece]:
        if self.recent and (pieces := self.recent.get(self.digest)):
            return pieces
        value, keywords = self.processor_arguments()
        with plain_torch("cpu"):
            return self.remember(self.preprocessor([value], **keywords, return_tensors="pt"))

    def remember(self, outputs: Any) -> list[Piece]:
        """Takes the pieces from what a processor has made of this item alone."""
        if (grid := outputs.get(f"{self.kind}_grid_thw")) is not None:
            name = "pixel_values" if self.kind == "image" else "pixel_values_videos"
            pieces = [Piece(outputs[name], grid[0])]
        else:
            tiles, masks = outputs["pixel_values"][0], outputs.get("pixel_attention_mask")
            masks = torch.ones_like(tiles[:, 0]) if masks is None else masks[0]
            pieces = list(map(Piece, tiles, masks.bool().reshape(len(tiles), *tiles.shape[-2:])))
        if self.recent:
            self.recent.put(self.digest, pieces, sum(t.nbytes for piece in pieces for t in piece))
        return pieces
