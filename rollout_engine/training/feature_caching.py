"""Lets transformers' own forward pass take a frozen tower's features from a cache."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from rollout_engine.config import EngineConfig
from rollout_engine.errors import ArgumentError, WeightError
from rollout_engine.models.vision import VisionConfig
from rollout_engine.training.feature_store import STORES, FeatureStore, tower_entry
from rollout_engine.training.live_tower import LiveTower
from rollout_engine.training.overrides import forward_replaced
from rollout_engine.training.pieces import distinct, gridded
from rollout_engine.validation import integer, wrong_type
from rollout_engine.vision.content import Piece
from rollout_engine.weights.modules import module_tensors, transformers_model


def cache_features(
    model: nn.Module, engine: Any = None, nbytes: int | None = None
) -> "FeatureCaching":
    """From now on, the model's frozen tower encodes a picture or a clip only once.

    It keeps up to `nbytes` of features in the host's memory, by default as many as an engine does.
    An `engine` in this process lends its own, while its tower has the same weights and type.

    Every pass looks at the tower anew. If that or its projector learns, has dropout, or has
    weights that cannot be read in place, it runs as it would without this call.
    """
    inner = transformers_model(model) if isinstance(model, nn.Module) else None
    if inner is None:
        raise wrong_type("model", "a transformers model", model)
    if not (vision := VisionConfig.of(inner.config)) or not (entry := tower_entry(model, vision)):
        raise ArgumentError(f"{inner.config.model_type} has no vision tower that the engine runs")
    if engine is not None and not hasattr(engine, "_local_tower"):
        raise wrong_type("engine", "a RolloutEngine", engine)
    nbytes = EngineConfig.feature_cache_bytes if nbytes is None else nbytes
    store = FeatureStore(
        vision, integer("nbytes", nbytes, 0, 2**48), engine and engine._local_tower
    )
    return FeatureCaching(entry, store)


class FeatureCaching:
    """What `cache_features` returns. It counts SmolVLM's tiles, and Qwen's pictures and clips."""

    def __init__(self, entry: nn.Module, store: FeatureStore) -> None:
        self._entry, self._store = entry, store
        self._method = "get_image_features" if store.vision.tiled else "forward"
        self._serve: Callable[..., Any] = _serve_tiles if store.vision.tiled else _serve_grids
        STORES[entry] = store
        if not self._hook:
            # It has no state and is no closure, so that a copy of the model runs its own tower.
            hook: Any = partial(self._serve, entry, own := getattr(entry, self._method))
            hook.__wrapped__ = own  # transformers reads its signature
            vars(entry)[self._method] = hook

    @property
    def encoded(self) -> int:
        """The pieces that went through the tower, apart from passes that it ran on its own."""
        return self._store.encoded

    @property
    def hits(self) -> int:
        """The pieces that came from this cache or the engine's. A pass counts equal ones once."""
        return self._store.hits

    def remove(self) -> None:
        """Gives the model its own tower back, unless a later `cache_features` has taken over."""
        if STORES.get(self._entry) is not self._store:
            return
        del STORES[self._entry]
        self._store.clear()
        if hook := self._hook:
            del vars(self._entry)[self._method]
            if getattr(self._entry, self._method) != hook.__wrapped__:
                vars(self._entry)[self._method] = hook.__wrapped__

    @property
    def _hook(self) -> Any:
        hook = vars(self._entry).get(self._method)
        return hook if isinstance(hook, partial) and hook.func is self._serve else None


@dataclass
class _TowerOutput(BaseModelOutputWithPooling):
    """It lacks the states in front of the projector, which the models do not read."""

    deepstack_features: list[Tensor] | None = None


def _serve_grids(
    visual: nn.Module, own: Callable[..., Any], hidden_states: Tensor, grid_thw: Any, **options: Any
) -> Any:
    """In place of `forward` of Qwen's tower, which trainers' patches of the model call too."""
    if not (tower := _frozen_tower(visual, {"visual": visual}, hidden_states, options)):
        return own(hidden_states, grid_thw, **options)
    pieces = gridded(hidden_states, grid_thw, ("pixel_values", "grid_thw"))
    first, *others = torch.cat(_features(tower, pieces)).to(hidden_states.dtype).unbind(1)
    return _TowerOutput(pooler_output=first, deepstack_features=others or None)


def _serve_tiles(
    base: Any, own: Callable[..., Any], pixel_values: Tensor, *others: Any, **options: Any
) -> Any:
    """Around SmolVLM's `get_image_features`, which still drops padding and shapes its result."""
    parts = {"vision_model": base.vision_model, "connector": base.connector}
    if not (tower := _frozen_tower(base, parts, pixel_values, options)):
        return own(pixel_values, *others, **options)
    side, pieces = base.config.vision_config.patch_size, list[Piece]()

    def take_tiles(pixel_values: Tensor, patch_attention_mask: Tensor, **_: Any) -> _TowerOutput:
        masks = patch_attention_mask.repeat_interleave(side, 1).repeat_interleave(side, 2)
        pieces.extend(map(Piece, pixel_values, masks))
        return _TowerOutput()

    def give_features(_: None) -> Tensor:
        return torch.stack(_features(tower, pieces))[:, :, 0].to(pieces[0].pixel_values.dtype)

    with (
        forward_replaced(base.vision_model, take_tiles),
        forward_replaced(base.connector, give_features),
    ):
        return own(pixel_values, *others, **options)


def _features(tower: LiveTower, pieces: list[Piece]) -> list[Tensor]:
    unequal, places = distinct(pieces)
    features = tower.encode(unequal)
    return [features[place] for place in places]


def _frozen_tower(
    entry: Any, parts: dict[str, nn.Module], pixels: Tensor, options: dict[str, Any]
) -> LiveTower | None:
    """None if this pass needs the model's own modules."""
    store, whole = STORES.get(entry), _TowerParts(parts)
    wants_states = options.get("output_hidden_states") or options.get("output_attentions")
    if not store or wants_states or options.get("return_dict") is False or pixels.requires_grad:
        return None
    readable = all(_is_readable(parameter, pixels.device) for parameter in whole.parameters())
    if not readable or any(map(_drops_out, whole.modules())):
        return None
    try:
        tensors = module_tensors(whole, live=True, tower=True)
    except WeightError:  # it has an adapter other than plain LoRA, say
        return None
    if {name: stored.shape for name, stored in tensors.items()} != store.vision.shapes:
        return None  # FSDP1 and ZeRO-3 have only flat shards between their own hooks
    if any(product.transposed for stored in tensors.values() for product in stored.unmerged):
        return None
    tower = LiveTower(store, tensors, pixels.device, _compute_dtype(store, entry, pixels.device))
    return tower if tower.frozen else None


def _is_readable(parameter: Tensor, device: torch.device) -> bool:
    """Neither offloaded nor quantised. The libraries that quantise have their own classes."""
    plain = type(parameter) in (Tensor, nn.Parameter) or hasattr(parameter, "device_mesh")
    return plain and parameter.device == device and parameter.itemsize > 1


def _drops_out(module: nn.Module) -> bool:
    own = module.p if isinstance(module, nn.Dropout) else vars(module).get("dropout")
    return module.training and bool(own or vars(module).get("attention_dropout"))


def _compute_dtype(store: FeatureStore, entry: nn.Module, device: torch.device) -> torch.dtype:
    """The model's own, or the engine's if autocast would narrow the products to that anyway."""
    shared, autocast = store.shared, torch.is_autocast_enabled(device.type)
    if shared and autocast and shared.dtype == torch.get_autocast_dtype(device.type):
        return shared.dtype
    return next(p.dtype for p in entry.parameters() if p.is_floating_point())


class _TowerParts(nn.Module):
    """The tower under its names in a checkpoint."""

    def __init__(self, parts: dict[str, nn.Module]) -> None:
        super().__init__()
        self.model = nn.ModuleDict(parts)

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        """Without the hooks, in which FSDP2 would shard what the running pass has gathered."""
        return dict(self.named_parameters(remove_duplicate=False))
