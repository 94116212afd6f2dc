"""An engine's tower: its weights and adapters, and the features that each step takes."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout_engine.errors import TowerError
from rollout_engine.kernels.lora import AdapterFactors, Factors
from rollout_engine.media import FeatureRows, MediaItem, MediaRows
from rollout_engine.models.vision import VisionConfig
from rollout_engine.outputs import Stats
from rollout_engine.vision.encoder import TowerEncoder
from rollout_engine.vision.feature_cache import FeatureCache, adapter_key, piece_key


class TowerAdapter(NamedTuple):
    key: bytes
    factors: AdapterFactors


NO_TOWER_ADAPTER = TowerAdapter(b"", {})


class Tower:
    def __init__(
        self, vision: VisionConfig, device: torch.device, dtype: torch.dtype, cache_bytes: int
    ) -> None:
        self.vision, self.device, self.dtype = vision, device, dtype
        self.weights: dict[str, Tensor] = {}
        self.cache = FeatureCache(cache_bytes)
        self._adapters: dict[int, TowerAdapter] = {}  # by slot, of those that change the tower
        # A prefill may take several steps over one item, whatever the cache has room for.
        self._unfinished: dict[tuple[bytes, bytes], Tensor] = {}

    @torch.inference_mode(False)
    def write(self, name: str, tensor: Tensor) -> None:
        """A frozen tower comes again in every update, and then keeps its features."""
        new = tensor.detach().to(
            self.device, self.dtype, copy=True, memory_format=torch.contiguous_format
        )
        if name not in self.weights or not self.weights[name].to(self.device).equal(new):
            self.clear_features()
            self.weights[name] = new

    @torch.inference_mode(False)
    def adapter_of(self, factors: AdapterFactors) -> TowerAdapter:
        """A copy of the tower's part. A factor that is still zero changes nothing."""
        copy = partial(Tensor.to, device=self.device, dtype=torch.float32, copy=True)
        own = {
            name: Factors(copy(a.detach()), copy(b.detach()), scale)
            for name, (a, b, scale) in factors.items()
            if name in self.vision.shapes and b.any()
        }
        return TowerAdapter(adapter_key(own), own)

    def set_adapter(self, slot: int, adapter: TowerAdapter) -> None:
        self._adapters[slot] = adapter

    def clear_adapters(self) -> None:
        self._adapters.clear()

    def clear_features(self) -> None:
        self.cache.clear()
        self._unfinished = {}

    @torch.inference_mode(False)
    def move_weights(self, device: torch.device) -> None:
        for name, weight in self.weights.items():
            self.weights[name] = weight.to(device)

    def features(self, media: Sequence[MediaRows], totals: Stats) -> FeatureRows:
        """In the host's memory."""
        known, unfinished, values = self._unfinished.copy(), {}, []
        for item, slot, rows, first in media:
            adapter = self._adapters.get(slot, NO_TOWER_ADAPTER)
            key = item.digest, adapter.key
            if key not in known:
                try:
                    known[key] = self._of_item(item, adapter, totals)
                except Exception as error:  # such as a clip for which the device has no room
                    reason = f"its {item.content.kind} could not be encoded: {error}"
                    raise TowerError(item.digest, reason) from error
            elif not first:
                totals.feature_cache_hits += 1
            values.append(known[key][first : first + len(rows)])
            if first + len(rows) < len(item.positions):
                unfinished[key] = known[key]
        self._unfinished = unfinished
        all_rows = np.concatenate([own.rows for own in media], dtype=np.int64)
        return FeatureRows(torch.from_numpy(all_rows), torch.cat(values))

    @cached_property
    def _encoder(self) -> TowerEncoder:
        return TowerEncoder(self.vision, self.device, self.dtype)

    def _of_item(self, item: MediaItem, adapter: TowerAdapter, totals: Stats) -> Tensor:
        if found := self.cache.of_item(item.digest, adapter.key):
            totals.feature_cache_hits += 1
            return torch.cat(found)
        keys, found = [], []
        for piece in item.content.pieces():
            encode = partial(self._encoder.encode_piece, piece, self.weights, adapter.factors)
            keys.append(piece_key(piece, self.dtype))
            found.append(self.cache.of_piece(keys[-1], adapter.key, encode))
        self.cache.note_item(item.digest, keys)
        totals.encoded_media += 1
        return torch.cat(found)
