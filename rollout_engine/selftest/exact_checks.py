"""Exact mode as a whole: its bits against the engine's, and its gradient against transformers'."""

from typing import Any

import torch
from torch import Tensor

from rollout_engine.kernels.int8 import quantise_weights
from rollout_engine.outputs import Group, to_tensors
from rollout_engine.selftest.engine_checks import Case
from rollout_engine.selftest.subject import Figures, Subject, require
from rollout_engine.training import exact_logprobs

Gradients = dict[str, Tensor]

# A gradient's least cosine with the one in fp32, and how far the ratio of their norms may be from
# 1: as a whole, then for one parameter. Rounding alone takes up to about half of each margin,
# but for most of the first in FP8 and int8.
_BFLOAT16_BOUNDS = (0.999, 0.01), (0.995, 0.03)
_FP8_BOUNDS = (0.98, 0.04), (0.9, 0.15)


def exact_mode(subject: Subject, dtype: str, kv_dtype: str | None = None) -> Figures:
    """The rollouts of a group share their prompt, and the prompts share their start."""
    case = Case(subject, torch.float32, tiny="tiny-int8" if dtype == "int8" else "tiny")
    with subject.engine(case.model, dtype=dtype, kv_dtype=kv_dtype) as engine:
        groups = case.run(engine, temperature=0.8)
    batch = to_tensors(groups)
    logprobs = exact_logprobs(case.model, batch, backend=subject.backend)
    require(logprobs.cpu().equal(batch.tempered_logprobs), "the trainer has the rollout's bits")

    ours = gradients_of(case.model, logprobs)
    if dtype == "int8":
        _round_layers_to_int8(case.model)
    expected = torch.cat([transformers_logprobs(case.model, group, 0.8) for group in groups])
    figures = compare_gradients(ours, gradients_of(case.model, expected), dtype == "fp8")
    return figures | {"mean_error": float((logprobs - expected).detach().abs().mean())}


def transformers_logprobs(model: Any, group: Group, temperature: float) -> Tensor:
    """For rollouts of one length."""
    ids, start = group.to_tensors().input_ids.to(model.device), len(group.prompt_ids)
    logits: Tensor = model(ids).logits[:, start - 1 : -1] / temperature
    return logits.log_softmax(-1).gather(2, ids[:, start:, None])[..., 0]


@torch.no_grad()
def _round_layers_to_int8(model: Any) -> None:
    """Otherwise the weights' rounding would use up the margins, which are those of bf16."""
    for weight in (each for each in model.model.layers.parameters() if each.ndim == 2):
        rotation = quantise_weights(torch.eye(weight.shape[1], device=weight.device)).dequantise()
        weight.copy_(quantise_weights(weight.bfloat16()).dequantise() @ rotation.T)


def compare_gradients(ours: Gradients, theirs: Gradients, in_fp8: bool) -> Figures:
    """In direction and length: as a whole, and for each parameter, which the whole would hide."""
    whole, each = _FP8_BOUNDS if in_fp8 else _BFLOAT16_BOUNDS
    joined = (torch.cat(list(gradients.values())) for gradients in (ours, theirs))
    cosine, scale = _compare("the gradient", next(joined), next(joined), *whole)
    scales = [_compare(f"{name}'s gradient", ours[name], theirs[name], *each)[1] for name in theirs]
    return {"cosine": cosine, "scale": scale, "scales_of_parameters": [min(scales), max(scales)]}


def _compare(
    name: str, ours: Tensor, theirs: Tensor, least_cosine: float, scale_error: float
) -> tuple[float, float]:
    cosine = float(ours @ theirs / ours.norm() / theirs.norm())
    scale = float(ours.norm() / theirs.norm())
    claim = f"{name} has a cosine of {least_cosine} with transformers', not {cosine:.4f}"
    require(cosine >= least_cosine, claim)
    require(
        abs(scale - 1) <= scale_error, f"{name} has transformers' scale, not {scale:.3f} times it"
    )
    return cosine, scale


def gradients_of(model: torch.nn.Module, logprobs: Tensor) -> Gradients:
    names, parameters = zip(*model.named_parameters(), strict=True)
    parts = torch.autograd.grad(logprobs.sum(), parameters)
    return {name: part.flatten().double() for name, part in zip(names, parts, strict=True)}
