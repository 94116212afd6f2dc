"""The features of recent pictures and clips, in the host's memory."""

import hashlib
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from rollout_engine.kernels.lora import AdapterFactors
from rollout_engine.vision.content import Piece
from rollout_engine.vision.lru import LruCache

_MOST_LISTED_PIECES = 1 << 18


class FeatureCache:
    """For one version of the tower's weights. `adapter` is what `adapter_key` gave.

    It holds pieces by their pixel values, which are all that a trainer's forward pass has. An
    item's digest leads to its pieces without running the processor.
    """

    def __init__(self, nbytes: int) -> None:
        self._features: LruCache[bytes, Tensor] = LruCache(nbytes)
        self._pieces: LruCache[bytes, list[bytes]] = LruCache(_MOST_LISTED_PIECES)

    @property
    def nbytes(self) -> int:
        return self._features.size

    def of_item(self, digest: bytes, adapter: bytes) -> list[Tensor] | None:
        keys = self._pieces.get(digest) or []
        found = [own for key in keys if (own := self._features.get(adapter + key)) is not None]
        return found if keys and len(found) == len(keys) else None

    def note_item(self, digest: bytes, keys: list[bytes]) -> None:
        self._pieces.put(digest, keys, len(keys))

    def find(self, key: bytes, adapter: bytes) -> Tensor | None:
        return self._features.get(adapter + key)

    def of_piece(self, key: bytes, adapter: bytes, encode: Callable[[], Tensor]) -> Tensor:
        """It encodes the piece unless it has it."""
        if (features := self.find(key, adapter)) is None:
            with torch.inference_mode(False), torch.no_grad():
                features = encode().cpu()
            self._features.put(adapter + key, features, features.nbytes)
        return features

    def clear(self) -> None:
        self._features.clear()


def piece_key(piece: Piece, dtype: torch.dtype) -> bytes:
    """Of the piece as a tower of that type sees it."""
    return _digest([piece.pixel_values.to(dtype), piece.layout])


def adapter_key(factors: AdapterFactors) -> bytes:
    """Equal adapters have equal keys, and an empty one has none."""
    ordered = sorted(factors.items())
    scales = repr([(name, float(own.scale)) for name, own in ordered]).encode()
    tensors = (factor.float() for _, own in ordered for factor in own[:2])
    return _digest(tensors, scales) if factors else b""


def _digest(tensors: Iterable[Tensor], start: bytes = b"") -> bytes:
    digest = hashlib.sha256(start)
    for tensor in tensors:
        digest.update(repr((tuple(tensor.shape), tensor.dtype)).encode())
        digest.update(tensor.detach().contiguous().view(torch.uint8).numpy(force=True).data)
    return digest.digest()
