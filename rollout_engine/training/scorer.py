"""Runs the engine's decoder and sampler on a trainer's live parameters, under autograd."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from rollout_engine.config import EngineConfig, SamplingParams
from rollout_engine.errors import ArgumentError, NumericalError
from rollout_engine.kernels.formats import dtype_name
from rollout_engine.kernels.protocol import Attention, Kernels
from rollout_engine.models.decoder import Decoder
from rollout_engine.outputs import GroupTensors
from rollout_engine.requests.sampling_setup import inverse_temperature
from rollout_engine.sampling.metadata import DRAW, INVALID_TOKEN, Samples, SamplingMetadata
from rollout_engine.training.differentiable import Differentiable
from rollout_engine.training.operations import Logprobs
from rollout_engine.weights.checkpoint import Checkpoint, Weights
from rollout_engine.worker.backends import choose_backend, open_kernels

_LOGITS_AT_ONCE = 2**26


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

    def logprobs(
        self,
        tokens: Tensor,
        attention: Callable[[Differentiable], Attention],
        targets: Tensor,
        rows: Tensor,
    ) -> Tensor:
        """Of each target, after the row of `tokens` that `rows` names for it."""
        forward = partial(self._forward, tokens, attention, targets, rows)
        return _inside_ddp(self._model, forward, tokens)

    def _forward(
        self,
        tokens: Tensor,
        attention: Callable[[Differentiable], Attention],
        targets: Tensor,
        rows: Tensor,
    ) -> Tensor:
        weights = self._weights
        kernels = open_kernels(self._config, self.spec, weights.dtype, len(tokens))
        recorder = Differentiable(kernels, weights.dtype, _padding_id(self._model))
        with torch.autocast(kernels.device.type, enabled=False):
            decoder = Decoder(self.spec, recorder, weights.dtype, weights.model_config.tied)
            weights.load(decoder.parameters.write)
            routes = decoder.new_routes(len(tokens))
            hidden = decoder.forward(tokens.to(kernels.device), attention(recorder), routes)[rows]
            recorder.free_buffers()

            # Logits outweigh all else, so those of all but the last rows are computed again.
            head = partial(_head, decoder, kernels, self._scale)
            size = max(1, _LOGITS_AT_ONCE // self.spec.vocab_size)
            *early, last = zip(
                hidden.split(size), targets.to(kernels.device).split(size), strict=True
            )
            parts = [
                checkpoint(head, *p, use_reentrant=False, preserve_rng_state=False) for p in early
            ]
            return torch.cat([*parts, head(*last)])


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


def _head(
    decoder: Decoder, kernels: Kernels, scale: float, hidden: Tensor, targets: Tensor
) -> Tensor:
    kernel = partial(_score, kernels, targets, scale)
    logprobs: Tensor = Logprobs.apply(kernel, decoder.logits(hidden), targets, scale or 1.0)
    return logprobs


def _score(kernels: Kernels, targets: Tensor, scale: float, logits: Tensor) -> Tensor:
    """As the engine scores: the sampler is forced to take each target."""
    rows, nothing = np.zeros(len(targets), DRAW), np.zeros(0, np.int32)
    rows["inverse_temperature"], rows["top_p"], rows["repetition_penalty"] = scale, 1, 1
    rows["try_reuse"], rows["reuse_token"], rows["accept_threshold"] = (
        1,
        targets.cpu().numpy(),
        -np.inf,
    )
    draws = SamplingMetadata(rows, {}, nothing)
    samples = Samples.empty(draws)
    kernels.sample(logits.detach(), draws, nothing, samples)
    if (samples.tokens == INVALID_TOKEN).any():
        raise NumericalError("the model's logits hold NaN or infinity; check its weights")
    return torch.tensor(samples.logprobs[:, 2], device=logits.device)


def _padding_id(model: nn.Module) -> int | None:
    """Its embedding does not learn. Trainers often change the config's, which then has no say."""
    return next(m.padding_idx for m in model.modules() if isinstance(m, nn.Embedding))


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


def _inside_ddp(model: nn.Module, forward: Callable[[], Tensor], ids: Tensor) -> Tensor:
    """DDP averages the gradients only of what its own `forward` has returned."""
    wrapper = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
    if wrapper is None:
        return forward()
    attributes = vars(wrapper.module)
    own = attributes.get("forward")
    attributes["forward"] = lambda _: forward()
    try:
        result: Tensor = wrapper(ids)
        return result
    finally:
        del attributes["forward"]
        if own:
            attributes["forward"] = own
