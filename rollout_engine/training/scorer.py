"""Runs the engine's decoder and sampler on a trainer's live parameters, under autograd."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rollout_engine.config import EngineConfig, SamplingParams
from rollout_engine.errors import ArgumentError
from rollout_engine.kernels.formats import dtype_name
from rollout_engine.kernels.protocol import Attention, Recurrence
from rollout_engine.kernels.training import TrainingKernels
from rollout_engine.media import FeatureRows
from rollout_engine.models.decoder import Decoder
from rollout_engine.models.vision import tower_dtype
from rollout_engine.outputs import GroupTensors
from rollout_engine.requests.sampling_setup import inverse_temperature
from rollout_engine.training.differentiable import Differentiable
from rollout_engine.training.feature_store import store_of
from rollout_engine.training.head import Head
from rollout_engine.training.layers import LayerSetup, LiveLayer
from rollout_engine.training.live_matrices import LiveMatrix
from rollout_engine.training.live_tower import LiveTower
from rollout_engine.training.live_weights import LiveWeights
from rollout_engine.training.overrides import forward_replaced
from rollout_engine.training.placeholders import Placeholders
from rollout_engine.training.routing import Routing, router_loss
from rollout_engine.weights.checkpoint import Checkpoint, Weights
from rollout_engine.weights.modules import checkpointed_layers, transformers_model
from rollout_engine.weights.names import is_used
from rollout_engine.worker.backends import choose_backend, open_training_kernels

# A plain tuple of ExactOutput's fields, in which DDP can find the tensors.
_Tensors = tuple[Tensor, Tensor | None, Tensor | None]
_MakeAttention = Callable[[TrainingKernels], Attention]
_MakeRecurrence = Callable[[TrainingKernels], Recurrence]


@dataclass(frozen=True)
class ExactOutput:
    """What `exact_forward` returns. Every tensor is differentiable."""

    logprobs: Tensor
    entropies: Tensor | None = None
    """Of the tempered distribution that each token came from, in the shape of `logprobs`."""
    router_loss: Tensor | None = None
    """transformers' `aux_loss`, without its coefficient. None for a model without experts."""


@dataclass(frozen=True)
class Rows:
    """What one pass computes."""

    tokens: Tensor
    scoring_rows: Tensor  # [targets]: the row that predicts each target
    targets: Tensor
    entropies: bool = False
    routing: Routing = field(default_factory=Routing)
    placeholders: Placeholders | None = None


class Scorer:
    """For one call. What the caller leaves open is as it was for `sampled`, if that is given."""

    def __init__(
        self,
        model: nn.Module,
        sampled: GroupTensors | None,
        temperature: float | None,
        compute_dtype: object,
        **options: object,
    ) -> None:
        self._model = model
        source = Checkpoint.from_model(model, None, live=True)
        wrappers = (m for m in model.modules() if isinstance(m, DistributedDataParallel))
        self._ddp = next(wrappers, None)
        self.store = store_of(model, source.vision) if source.vision else None
        if self.store:  # whose config has the tower's shapes already
            source = replace(source, vision=self.store.vision)
        self.spec = source.spec
        options |= {"device": str(_device_of(model)), "threads": torch.get_num_threads()}
        self._config = EngineConfig.from_keywords(options)
        if compute_dtype is None and sampled is not None:
            compute_dtype = _compute_dtype_of(sampled, self._config.dtype)
        if compute_dtype is not None:
            self._config = EngineConfig.from_keywords(options | {"compute_dtype": compute_dtype})
        if self._config.backend == "reference":
            raise ArgumentError(
                "backend='reference' is not batch-invariant, so it has no exact mode"
            )
        if sampled is not None and self._config.kv_dtype in (None, "auto"):
            self._config = replace(self._config, kv_dtype=sampled.kv_dtype)
        self._scale = inverse_temperature(_temperature(temperature, sampled))
        self._weights = self._stored(source, sampled)
        if any(stored.read_quantised for stored in self._weights.tensors.values()):
            raise ArgumentError("the model's weights are FP8 codes; training needs master weights")

    def _stored(self, source: Checkpoint, sampled: GroupTensors | None) -> Weights:
        if self._config.dtype != "auto":
            return source.weights(self._config.dtype)
        if sampled is None or sampled.dtype is None:
            return source.weights("auto").on(choose_backend(self._config)[0])
        if sampled.auto_dtype:  # such an engine leaves wider norms and biases unrounded
            own = source.weights("auto")
            if dtype_name(own.dtype) == sampled.dtype:
                return own
        return source.weights(sampled.dtype)

    def run(
        self, rows: Rows, attention: _MakeAttention, recurrence: _MakeRecurrence | None = None
    ) -> ExactOutput:
        """The result has a value for each target."""
        forward = partial(self._forward, rows, attention, recurrence)
        if self._ddp is None:
            return ExactOutput(*forward())
        _refuse_an_idle_tower(self._ddp, runs_tower=bool(self.store))
        # DDP averages the gradients only of what its own `forward` has returned.
        with forward_replaced(self._ddp.module, lambda _: forward()):
            return ExactOutput(*self._ddp(rows.tokens))

    def _forward(
        self, rows: Rows, attention: _MakeAttention, recurrence: _MakeRecurrence | None
    ) -> _Tensors:
        spec, dtype = self.spec, self._weights.dtype
        kernels = open_training_kernels(self._config, spec, dtype, len(rows.tokens))
        weights, device = LiveWeights(self._weights), kernels.forward.device
        setup = LayerSetup(
            kernels, weights, rows.routing.to(device), checkpointed_layers(self._model)
        )
        loads: list[Tensor] = []
        recorder = Differentiable(kernels, padding_id=_padding_id(self._model))
        with torch.autocast(device.type, enabled=False):
            features = self._features(rows.placeholders, device, bool(setup.checkpointed))
            decoder = Decoder(
                spec, recorder, dtype, tied=False, make_layer=partial(LiveLayer, setup, loads)
            )
            weights.read(None)
            weights.load(decoder.parameters)
            states = recurrence(kernels) if recurrence else None
            hidden = decoder.forward(
                rows.tokens.to(device),
                attention(kernels),
                decoder.new_routes(0),
                states=states,
                features=features,
            )
            matrix = cast(LiveMatrix, decoder.head)
            head = Head(kernels, matrix.spec, self._scale, rows.entropies)
            scores = head.score(matrix.weights[0].value, hidden[rows.scoring_rows], rows.targets)
            return *scores, router_loss(loads)

    def _features(
        self, placeholders: Placeholders | None, device: torch.device, checkpointed: bool
    ) -> FeatureRows | None:
        if not self.store:
            return None
        dtype = tower_dtype(device, self._weights.dtype, self._config.compute_dtype)
        tower = LiveTower(self.store, self._weights.tower, device, dtype)
        pieces = placeholders.pieces if placeholders else []
        must_join = tower.runs_on_some_rank(bool(pieces))
        if placeholders and pieces:
            return placeholders.feature_rows(tower.encode(pieces, checkpointed))
        if self._ddp and not self._ddp.find_unused_parameters:
            must_join = torch.is_grad_enabled() and not tower.frozen
        return tower.no_features() if must_join else None


def _temperature(given: float | None, sampled: GroupTensors | None) -> float:
    if given is None and sampled is not None:
        if sampled.temperature is None:
            raise ArgumentError(
                "this batch lacks its temperature and types: its groups differ in temperature, or "
                "no engine made this batch. Score each temperature on its own, pass them, or "
                "keep those of the engine's batch with dataclasses.replace(batch, **tensors)"
            )
        given = sampled.temperature
    return SamplingParams.from_keywords({"temperature": given}).temperature


def _compute_dtype_of(sampled: GroupTensors, dtype: str) -> str | None:
    """It goes with weights in bf16, so a caller who names another `dtype` does not get it."""
    if sampled.dtype != "bfloat16" or dtype not in ("auto", "bfloat16"):
        return None
    if sampled.compute_dtype is None:
        raise ArgumentError(
            "this batch's groups differ in compute_dtype. Score each kind on its own, or pass it"
        )
    return sampled.compute_dtype


def _padding_id(model: nn.Module) -> int | None:
    """Its embedding does not learn. Trainers often change the config's, which then has no say."""
    embedding = transformers_model(model).get_input_embeddings()  # a vision tower has others
    return next(m.padding_idx for m in embedding.modules() if isinstance(m, nn.Embedding))


def _device_of(model: nn.Module) -> torch.device:
    devices = {parameter.device for parameter in model.parameters()}
    meshes = (getattr(parameter, "device_mesh", None) for parameter in model.parameters())
    if {mesh.device_type for mesh in meshes if mesh is not None} - {d.type for d in devices}:
        raise ArgumentError(
            "the model's parameters are offloaded, which exact mode does not support"
        )
    if len(devices) != 1:
        listed = ", ".join(sorted(map(str, devices)))
        raise ArgumentError(f"the model must be on one device, but it is on {listed}")
    return devices.pop()


def _refuse_an_idle_tower(wrapper: DistributedDataParallel, runs_tower: bool) -> None:
    """DDP would wait for its gradients, and leave those in the same bucket unaveraged."""
    if wrapper.find_unused_parameters or wrapper.static_graph or not torch.is_grad_enabled():
        return
    for name, parameter in wrapper.named_parameters():
        if parameter.requires_grad and not is_used(name, runs_tower):
            raise ArgumentError(
                f"{name} gets no gradient from text, and DDP would wait for one: freeze the vision "
                "tower before wrapping the model, or give DDP find_unused_parameters=True"
            )
