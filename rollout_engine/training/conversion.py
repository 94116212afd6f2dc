"""Gives a trainer's model the precision flow of an engine with dtype="fp8"."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.weak import WeakTensorKeyDictionary

from rollout_engine.errors import ArgumentError, CheckpointError
from rollout_engine.kernels.quantised import FP8, unquantised_dtype
from rollout_engine.kernels.reference import results_in_turn
from rollout_engine.kernels.rounding import rounded
from rollout_engine.kernels.sum_tree import weighted_sum
from rollout_engine.models.config import ModelConfig
from rollout_engine.models.registry import family_of
from rollout_engine.training.fp8_arithmetic import arithmetic_on
from rollout_engine.training.linear_products import Fp8Products, Saved
from rollout_engine.validation import wrong_type
from rollout_engine.weights.configs import text_config
from rollout_engine.weights.modules import decoder_modules, transformers_model
from rollout_engine.weights.names import unwrapped

_Model = TypeVar("_Model", bound=nn.Module)
_UNQUANTISED = unquantised_dtype(FP8)


def convert_to_fp8(model: _Model) -> _Model:
    """In place, and returns `model`. Its parameters stay as they are, as the master weights.

    Every linear layer and expert multiplies in FP8, forwards and backwards, but for those that
    the engine does not quantise, such as the head and the routers. The other weights are rounded
    to bf16 as they are used. A vision tower is left alone, and so are LoRA's factors, which an
    engine applies on top of the quantised weights too.
    """
    if not isinstance(model, nn.Module):
        raise wrong_type("model", "a torch module", model)
    inner = transformers_model(model)
    head = inner.get_output_embeddings() if inner else None
    modules = {name: m for name, m in decoder_modules(model) if ".lora_" not in f".{name}"}
    spared = {*(head.modules() if head else ()), *(_never_quantised(inner) if inner else ())}
    mixtures: list[Any] = [m for m in modules.values() if {"gate", "experts"} <= m._modules.keys()]
    spared |= {part for mixture in mixtures for part in mixture.gate.modules()}
    layers = {
        name: module
        for name, module in modules.items()
        if isinstance(module, nn.Linear) and module not in spared
    }
    _check(modules, layers)
    for layer in layers.values():
        layer.__class__ = Fp8Linear
    for packed in (m.experts for m in mixtures if hasattr(m.experts, "gate_up_proj")):
        packed.forward = partial(_mix_in_fp8, packed)
    for module in modules.values():
        if not isinstance(module, Fp8Linear):
            _round_weight_in_use(module)
        bases = (child._modules.get("base_layer", child) for child in module.children())
        if module in mixtures or any(isinstance(base, Fp8Linear) for base in bases):
            _before_forward(module, _check_later_adapters)
    if inner and head:
        _before_forward(inner, _round_a_new_head)
    return model


# The compiler cannot follow our kernels, and would drop a rounding as a cast that is undone.
_uncompiled = torch.compiler.disable


class Fp8Linear(nn.Linear):
    multiplies_in_fp8 = True  # tells an engine what dtype="auto" means for this model

    @_uncompiled
    def forward(self, input: Tensor) -> Tensor:
        products, device = Fp8Products(arithmetic_on(input.device)), input.device.type
        rows = input.reshape(-1, self.in_features)
        y = _Product.apply(rows, self.weight, products, _quantised_once(input, rows, products))
        if self.bias is not None:
            y = y + rounded(self.bias, _UNQUANTISED)
        autocast = torch.is_autocast_enabled(device)
        result: Tensor = y.to(torch.get_autocast_dtype(device) if autocast else input.dtype)
        return result.view(*input.shape[:-1], self.out_features)


@_uncompiled
def _mix_in_fp8(packed: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """For transformers 5's experts. A gate and its up projection are quantised apart."""
    products, rows = Fp8Products(arithmetic_on(hidden.device)), packed.down_proj.shape[2]
    gate_up, down = packed.gate_up_proj.flatten(0, 1).split(rows), packed.down_proj.unbind()

    def expert(index: int, x: Tensor) -> Tensor:
        saved = products.save(x.detach())
        gate, up = (
            _Product.apply(x, w, products, saved) for w in gate_up[2 * index : 2 * index + 2]
        )
        inner = (packed.act_fn(gate) * up).to(x.dtype)
        result: Tensor = _Product.apply(inner, down[index], products, products.save(inner.detach()))
        return result

    return weighted_sum(results_in_turn(expert, hidden, top_k_index), top_k_weights).to(
        hidden.dtype
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, products: Fp8Products, saved: Saved
    ) -> Tensor:
        context.products = products
        context.save_for_backward(weight, *(saved if context.needs_input_grad[1] else ()))
        return products.result(saved, weight)

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *saved), products, needs = (
            context.saved_tensors,
            context.products,
            context.needs_input_grad,
        )
        dx = products.input_gradient(dy, weight) if needs[0] else None
        return dx, products.weight_gradient(dy, saved) if needs[1] else None, None, None


# Queries, keys and values have one input, and three copies of it would outweigh one in bf16.
_quantised_inputs = WeakTensorKeyDictionary()


def _quantised_once(x: Tensor, rows: Tensor, products: Fp8Products) -> Saved:
    if x.grad_fn is None:  # only an activation is sure to be short-lived, and to count its edits
        return products.save(rows.detach())
    version, saved = _quantised_inputs.get(x, (None, ()))
    if version != x._version:
        saved = products.save(rows.detach())
        _quantised_inputs[x] = x._version, saved
    return tuple(saved)


def _never_quantised(model: Any) -> list[nn.Module]:
    """As the engine's layers declare them. An architecture that it does not load has none."""
    try:
        config = text_config(model.config)
        # A field that model_spec would refuse may be overridden where the engine is made.
        spec = family_of(config.model_type).read_spec(config)
    except CheckpointError:
        return []
    declared = ModelConfig(spec, FP8, False).parameters
    names = {name for name, parameter in declared.items() if not parameter.quantisable}
    return [
        module for name, module in model.named_modules() if f"{unwrapped(name)}.weight" in names
    ]


def _check(modules: dict[str, nn.Module], layers: dict[str, nn.Linear]) -> None:
    for name, module in modules.items():
        _check_adapter(name, module)
    if not layers:
        raise ArgumentError("model has no torch.nn.Linear to convert")
    for name, layer in layers.items():
        if type(layer) not in (nn.Linear, Fp8Linear) or "forward" in vars(layer):
            raise ArgumentError(
                f"{name} is a {type(layer).__name__} that something else has changed; "
                "call convert_to_fp8 before sharding or patching the model"
            )


def _before_forward(module: nn.Module, hook: Callable[[Any, Any], None]) -> None:
    if hook not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(hook)


@_uncompiled
def _round_a_new_head(model: Any, arguments: Any) -> None:
    """`resize_token_embeddings` may replace the head after the conversion."""
    _round_weight_in_use(model.get_output_embeddings())


def _check_later_adapters(module: nn.Module, arguments: Any) -> None:
    """PEFT, or a trainer with a `peft_config`, may wrap the layers after their conversion."""
    for name, child in module.named_children():
        _check_adapter(name, child)


def _check_adapter(name: str, layer: Any) -> None:
    if "base_layer" not in layer._modules:
        return
    if hasattr(layer, "parameter_name"):
        raise ArgumentError(
            f"{unwrapped(name)} has LoRA through target_parameters, which PEFT adds to the weights "
            "before they are quantised, unlike the engine; use exact_logprobs(dtype='fp8')"
        )
    variants = getattr(layer, "lora_variant", None) or any(getattr(layer, "use_dora", {}).values())
    if variants or not hasattr(layer, "lora_A"):
        raise ArgumentError(
            f"{unwrapped(name)} has a PEFT adapter other than plain LoRA. The engine quantises "
            "that with its weights, which a converted layer would not match"
        )


def _round_weight_in_use(module: nn.Module) -> None:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    if not _read_by(module) or {_round_result, _shadow_weight} & set(hooks):
        return
    if type(module) is nn.Embedding:  # a subclass may scale its result, as Gemma's does
        module.register_forward_hook(_round_result)  # the same, on far fewer rows
    else:
        module.register_forward_pre_hook(_shadow_weight)
        module.register_forward_hook(_unshadow_weight, always_call=True)


def _read_by(module: nn.Module) -> list[Any]:
    """The modules whose weights it reads. A recurrent layer may not call its convolution."""
    own = [module] if module._parameters.get("weight") is not None else []
    convolution = module._modules.get("conv1d")
    return [*own, convolution] if isinstance(convolution, nn.Conv1d) else own


@_uncompiled
def _round_result(module: nn.Module, arguments: Any, result: Tensor) -> Tensor:
    return rounded(result, _UNQUANTISED)


@_uncompiled
def _shadow_weight(module: Any, arguments: Any) -> None:
    """An instance's attribute hides the parameter, whose name and owner stay as they are."""
    for owner in _read_by(module):
        vars(owner)["weight"] = rounded(owner.weight, _UNQUANTISED)


@_uncompiled
def _unshadow_weight(module: nn.Module, arguments: Any, result: Any) -> None:
    for owner in _read_by(module):
        vars(owner).pop("weight", None)
