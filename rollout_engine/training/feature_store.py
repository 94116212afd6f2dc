"""The features that a trainer's frozen tower has given, and those of an engine beside it."""

import hashlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollout_engine.config import EngineConfig
from rollout_engine.kernels.lora import AdapterFactors
from rollout_engine.models.vision import VisionConfig
from rollout_engine.vision.content import Piece
from rollout_engine.vision.encoder import TowerEncoder
from rollout_engine.vision.feature_cache import FeatureCache, adapter_key, piece_key
from rollout_engine.vision.processor import require_recent_transformers
from rollout_engine.vision.tower import Tower

_CHECKSUM_ROW_BYTES = 4096


class TowerWeights(NamedTuple):
    """Whole, and in the type in which the tower computes."""

    tensors: dict[str, Tensor]
    factors: AdapterFactors
    device: torch.device
    dtype: torch.dtype


class FeatureStore:
    """One model's. Its keys have a checksum of the weights, which every pass computes anew.

    A tensor's version would be cheaper, but it misses writes through `.data`, by fused optimisers
    and to FSDP's shards.
    """

    def __init__(
        self,
        vision: VisionConfig,
        nbytes: int = EngineConfig.feature_cache_bytes,
        shared: Tower | None = None,
    ) -> None:
        self.vision, self.encoded, self.hits = vision, 0, 0
        self._cache = FeatureCache(nbytes)
        self._shared = weakref.ref(shared) if shared else lambda: None
        self.encoder = cache(partial(_new_encoder, vision))

    @property
    def shared(self) -> Tower | None:
        """The engine's, until that is closed."""
        return self._shared()

    @cached_property
    def empty_model(self) -> nn.Module:
        """For its `get_rope_index`."""
        require_recent_transformers()
        return self.vision.empty_model()

    def features(self, pieces: Sequence[Piece], weights: TowerWeights) -> list[Tensor]:
        """Without gradients. The tensors may be the cache's own, which nobody may change."""
        tensors, factors, device, dtype = weights
        version = checksum(tensors)
        adapter = adapter_key({name: own for name, own in factors.items() if own.b.any()})
        from_engine = cache(partial(self._engine_lookup, weights, version, adapter))

        def find_or_encode(piece: Piece, key: bytes) -> Tensor:
            if (found := from_engine()(key)) is not None:
                return found
            self.encoded += 1
            return self.encoder(device, dtype).encode_piece(piece, tensors, factors)

        features, before = [], self.encoded
        for piece in pieces:
            key, tower = piece_key(piece, dtype), version + device.type.encode() + adapter
            features.append(self._cache.of_piece(key, tower, partial(find_or_encode, piece, key)))
        self.hits += len(pieces) - (self.encoded - before)
        return [own.to(device) for own in features]

    def clear(self) -> None:
        self._cache.clear()

    def _engine_lookup(
        self, weights: TowerWeights, version: bytes, adapter: bytes
    ) -> Callable[[bytes], Tensor | None]:
        tower = self.shared
        if not tower or (tower.device.type, tower.dtype) != (weights.device.type, weights.dtype):
            return lambda _: None
        theirs = tower.weights.copy()
        if checksum(theirs) != version:
            return lambda _: None

        def find(key: bytes) -> Tensor | None:
            found = tower.cache.find(key, adapter)
            # Another thread may have updated the engine since. That replaces the tensors.
            return found if all(tower.weights[name] is t for name, t in theirs.items()) else None

        return find


STORES: weakref.WeakKeyDictionary[nn.Module, FeatureStore] = weakref.WeakKeyDictionary()
"""By `tower_entry`. A copy of a model has none of the original's."""


def tower_entry(model: nn.Module, vision: VisionConfig) -> nn.Module | None:
    """What takes pixel values: Qwen's tower, or SmolVLM's base model. A trainer may delete it."""
    for module in model.modules():
        children = dict(module.named_children())
        if children.keys() >= set(vision.tower_modules):
            return module if vision.tiled else children["visual"]
    return None


def store_of(model: nn.Module, vision: VisionConfig) -> FeatureStore | None:
    entry = tower_entry(model, vision)
    return None if entry is None else STORES.setdefault(entry, FeatureStore(vision))


def checksum(tensors: Mapping[str, Tensor]) -> bytes:
    """Of the sums of their bits along rows and along columns, which are made on their device."""
    names, sums = sorted(tensors), []
    for name in names:
        raw = tensors[name].detach().reshape(-1).view(torch.uint8)
        if len(raw) % _CHECKSUM_ROW_BYTES or raw.storage_offset() % 8:
            raw = functional.pad(raw, (0, -len(raw) % _CHECKSUM_ROW_BYTES))
        words = raw.view(torch.int64).view(-1, _CHECKSUM_ROW_BYTES // 8)
        sums += [words.sum(0), words.sum(1)]
    digest = hashlib.sha256(repr([(name, tensors[name].dtype) for name in names]).encode())
    digest.update(torch.cat([own.to(sums[0].device) for own in sums]).numpy(force=True).data)
    return digest.digest()


def _new_encoder(vision: VisionConfig, device: torch.device, dtype: torch.dtype) -> TowerEncoder:
    require_recent_transformers()
    return TowerEncoder(vision, device, dtype)
