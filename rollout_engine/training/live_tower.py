"""A trainer's tower during one pass, which runs as the engine's does."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollout_engine.media import FeatureRows
from rollout_engine.training.feature_store import FeatureStore, TowerWeights
from rollout_engine.training.live_weights import sources_of
from rollout_engine.vision.content import Piece
from rollout_engine.weights.adapter import read_factors
from rollout_engine.weights.tensors import StoredTensor

_ALIGNMENT = 64  # of the engine's copies. A library may add in another order at other addresses


class LiveTower:
    """Reading its weights is collective if they are sharded. They stay whole for the whole pass."""

    def __init__(
        self,
        store: FeatureStore,
        tensors: Mapping[str, StoredTensor],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._store, self._tensors, self._device, self._dtype = store, tensors, device, dtype
        self._sources = [tensor for stored in tensors.values() for tensor in sources_of(stored)]
        self.frozen = not any(tensor.requires_grad for tensor in self._sources)

    def encode(self, pieces: Sequence[Piece], checkpointed: bool = False) -> list[Tensor]:
        """[placeholders, levels, hidden] for each piece."""
        weights = self._read()
        if self.frozen:
            return self._store.features(pieces, weights)
        encode = self._store.encoder(self._device, self._dtype).encode_piece
        if checkpointed and torch.is_grad_enabled():
            encode = partial(checkpoint, encode, use_reentrant=False, preserve_rng_state=False)
        self._store.encoded += len(pieces)
        return [encode(piece, weights.tensors, weights.factors) for piece in pieces]

    def no_features(self) -> FeatureRows:
        """For a rank with text alone, which must gather and reduce what the others do."""
        weights, vision = self._read(), self._store.vision
        factors = [factor for own in weights.factors.values() for factor in own[:2]]
        zero = sum(tensor[:0].sum() for tensor in (*weights.tensors.values(), *factors))
        shape = 0, vision.levels, vision.config.text_config.hidden_size
        values = torch.zeros(shape, device=self._device) + zero
        return FeatureRows(torch.zeros(0, dtype=torch.long, device=self._device), values)

    def runs_on_some_rank(self, runs_here: bool) -> bool:
        """Among those over which it is sharded. All of them must ask."""
        mesh = next((t.device_mesh for t in self._sources if hasattr(t, "device_mesh")), None)
        if mesh is None:
            return runs_here
        count = torch.tensor(int(runs_here), device=self._device)
        for group in mesh.get_all_groups():
            torch.distributed.all_reduce(count, group=group)
        return bool(count)

    def _read(self) -> TowerWeights:
        tensors, factors = {}, {}
        for name, stored in self._tensors.items():
            tensor = stored.read().to(self._device, self._dtype).contiguous()
            tensors[name] = tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor
            if stored.unmerged:
                factors[name] = read_factors(stored.unmerged)
        return TowerWeights(tensors, factors, self._device, self._dtype)
