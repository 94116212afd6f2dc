"""A model before it is loaded, wherever it comes from, and the loading itself."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from rollout_engine.errors import CheckpointError
from rollout_engine.kernels.formats import named_dtype
from rollout_engine.models.config import ModelConfig
from rollout_engine.models.registry import model_spec
from rollout_engine.models.spec import ModelSpec
from rollout_engine.models.vision import VisionConfig
from rollout_engine.validation import wrong_type
from rollout_engine.weights.adapter import (
    merge_unadaptable,
    merged_into,
    take_products,
    unmerged_products,
)
from rollout_engine.weights.block_fp8 import merge_scales
from rollout_engine.weights.configs import mtp_layers, text_config
from rollout_engine.weights.fused import unfused
from rollout_engine.weights.lora import Products, attach_products, is_factor, scales_from_settings
from rollout_engine.weights.modules import (
    adapters_break_tie,
    changes_to_the_base,
    is_converted_to_fp8,
    module_tensors,
    transformers_model,
)
from rollout_engine.weights.names import EMBEDDING, HEAD, checkpoint_name
from rollout_engine.weights.packed_experts import outputs_first, unpacked
from rollout_engine.weights.precision import lossless_dtype, needs_float32
from rollout_engine.weights.tensors import StoredTensor, Write, merge_tied
from rollout_engine.weights.tower import take_tower


@dataclass(frozen=True)
class Weights:
    """A checkpoint's tensors as an engine will store them."""

    tensors: dict[str, StoredTensor]
    model_config: ModelConfig
    auto_dtype: bool  # the type follows the tensors, so norms and biases are not rounded to it
    tower: dict[str, StoredTensor] = field(default_factory=dict)
    adapter: Products = field(default_factory=dict)  # the policy's LoRA, as far as it is not merged
    base_is_lost: str | None = None  # see `AdapterSlots`

    def on(self, backend: str) -> "Weights":
        """On a CPU, `"auto"` does not round a merged product to the type of its base."""
        adapted = self.auto_dtype and any(stored.merged for stored in self.tensors.values())
        if backend != "cuda" and adapted and needs_float32(self.tensors, self.model_config):
            return replace(self, model_config=replace(self.model_config, dtype=torch.float32))
        return self

    @property
    def dtype(self) -> torch.dtype:
        return self.model_config.dtype

    def load(self, write: Write) -> None:
        for name, stored in self.tensors.items():
            write(name, stored, not self.auto_dtype)
        for name, stored in self.tower.items():
            write(name, stored, False)


class SavedAdapter(NamedTuple):
    """What PEFT writes to a folder."""

    settings: Mapping[str, Any]
    tensors: dict[str, StoredTensor]


@dataclass(frozen=True)
class Checkpoint:
    config: Any  # of the text model, as `text_config` gives it
    generation_config: dict[str, Any]
    tokenizer: Any
    tensors: dict[str, StoredTensor]
    untied: bool = False  # whatever the config says
    converted_to_fp8: bool = False
    changed_by_peft: str | None = None  # as `changes_to_the_base` says it
    saved_adapter: SavedAdapter | None = None
    vision: VisionConfig | None = None
    load_processor: Callable[[], Any] | None = None

    @classmethod
    def from_model(cls, model: Any, tokenizer: Any, live: bool = False) -> "Checkpoint":
        """`live` tensors pass gradients on, so each keeps its own name even if it is tied."""
        inner = transformers_model(model) if isinstance(model, torch.nn.Module) else None
        if inner is None:
            raise wrong_type("model", "a transformers model", model)
        if tokenizer is not None and not hasattr(tokenizer, "apply_chat_template"):
            raise wrong_type("tokenizer", "a transformers tokenizer", tokenizer)
        processor = _snapshot(tokenizer) if hasattr(tokenizer, "image_processor") else None
        vision = VisionConfig.of(inner.config)
        generation: Any = getattr(inner, "generation_config", None)
        settings = generation.to_dict() if generation else {}
        return cls(
            config=text_config(inner.config),
            generation_config=settings,
            tokenizer=processor.tokenizer if processor else tokenizer,
            tensors=module_tensors(model, live, tower=bool(vision)),
            untied=live or adapters_break_tie(model),
            converted_to_fp8=is_converted_to_fp8(model),
            changed_by_peft=changes_to_the_base(model, tower=bool(vision)),
            vision=vision,
            load_processor=(lambda: processor) if processor else None,
        )

    def special_ids(self, name: str) -> list[int]:
        """`eos_token_id` or `pad_token_id`, from the most specific place that has it."""
        for ids in (
            self.generation_config.get(name),
            getattr(self.config, name, None),
            getattr(self.tokenizer, name, None),
        ):
            listed = ids if isinstance(ids, list | tuple) else [] if ids is None else [ids]
            if not all(isinstance(token, int) for token in listed):
                raise CheckpointError(f"{name} must be an id or a list of ids, got {ids!r}")
            if listed:
                return [token for token in listed if 0 <= token < self.config.vocab_size]
        return []

    @cached_property
    def spec(self) -> ModelSpec:
        return model_spec(self.config)

    def weights(self, dtype: str) -> Weights:
        """Refuses tensors that are not the model's."""
        if dtype == "auto" and self.converted_to_fp8:
            dtype = "fp8"
        model = ModelConfig(self.spec, torch.float32, False, mtp_layers(self.config), self.vision)
        tensors, changed = self._own_tensors(self.tensors, model), self.changed_by_peft
        if self.saved_adapter:
            changed = self._add_saved_adapter(self.saved_adapter, tensors, model)
        merge_unadaptable(tensors, model)
        adapter, changed = unmerged_products(tensors), changed or merged_into(tensors)
        tower = take_tower(tensors, model)
        tied = self.config.tie_word_embeddings and not self.untied and merge_tied(tensors)

        stored_dtype = lossless_dtype(tensors) if dtype == "auto" else dtype
        model = replace(model, dtype=named_dtype(stored_dtype), tied=tied)
        if (dtype, stored_dtype) == ("auto", "fp8"):
            _refuse_a_mixture(tensors, model)
        model.check({name: stored.shape for name, stored in tensors.items()})
        return Weights(tensors, model, dtype == "auto", tower, adapter, changed)

    def _add_saved_adapter(
        self, adapter: SavedAdapter, tensors: dict[str, StoredTensor], model: ModelConfig
    ) -> str | None:
        """Returns a description of the whole tensors that it replaces, if it has any."""
        own = self._own_tensors(adapter.tensors, model)
        whole = sorted(name for name in own if not is_factor(name))
        products = take_products(own, scales_from_settings(adapter.settings), model)
        if self.config.tie_word_embeddings and {EMBEDDING, HEAD} & {*own, *products}:
            for name, twin in ((EMBEDDING, HEAD), (HEAD, EMBEDDING)):
                if twin in tensors:
                    tensors.setdefault(name, tensors[twin])
        tensors |= own
        attach_products(tensors, products)
        return f"the policy's adapter replaces {whole[0]}" if whole else None

    @staticmethod
    def _own_tensors(given: dict[str, StoredTensor], model: ModelConfig) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for name, whole in given.items():
            if (known := checkpoint_name(name, bool(model.vision))) is None or model.skips(known):
                continue
            whole.check_dtype(name)
            for piece, stored in unpacked(known, outputs_first(known, whole, model.spec)):
                if tensors.setdefault(piece, stored) is not stored:
                    raise CheckpointError(f"{piece} is stored twice, the second time as {name}")
        merge_scales(tensors)
        return unfused(tensors, model)


def _snapshot(processor: Any) -> Any:
    """With its own settings, since what an engine caches of a picture depends on them."""
    own = copy.copy(processor)
    for name in vars(own).keys() & {"image_processor", "video_processor"}:
        setattr(own, name, copy.deepcopy(getattr(own, name)))
    return own


def _refuse_a_mixture(tensors: dict[str, StoredTensor], model: ModelConfig) -> None:
    for name, stored in tensors.items():
        if model.is_quantisable(name) and stored.dtype != "fp8":
            raise CheckpointError(
                f"{name} is {stored.dtype} while other weights are FP8; pass dtype='fp8' to "
                "quantise it too, or dtype='bfloat16' to widen the others"
            )
