"""A model before it is loaded, wherever it comes from, and the loading itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollout_engine.config import DTYPES
from rollout_engine.errors import CheckpointError
from rollout_engine.kernels.protocol import Kernels
from rollout_engine.models.decoder import Decoder
from rollout_engine.models.parameters import Shape
from rollout_engine.models.spec import ModelSpec
from rollout_engine.validation import wrong_type

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class StoredTensor:
    shape: Shape
    dtype: str
    read: Callable[[], Tensor]


@dataclass(frozen=True)
class Checkpoint:
    config: Any
    generation_config: dict[str, Any]
    tokenizer: Any
    tensors: dict[str, StoredTensor]

    @classmethod
    def from_model(cls, model: Any, tokenizer: Any) -> "Checkpoint":
        if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
            raise wrong_type("model", "a transformers model", model)
        if tokenizer is not None and not hasattr(tokenizer, "apply_chat_template"):
            raise wrong_type("tokenizer", "a transformers tokenizer", tokenizer)
        tensors = {}
        for name, tensor in model.state_dict().items():
            if tensor.is_meta:
                raise CheckpointError(f"{name} is on the meta device, so it has no values")
            dtype = str(tensor.dtype).removeprefix("torch.")
            tensors[name] = StoredTensor(tuple(tensor.shape), dtype, tensor.detach)
        generation: Any = getattr(model, "generation_config", None)
        return cls(model.config, generation.to_dict() if generation else {}, tokenizer, tensors)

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

    def load(self, spec: ModelSpec, kernels: Kernels, dtype: str) -> Decoder:
        """Copies the weights, one tensor at a time, into the back end's layout."""
        # Older Llama checkpoints store the rotary frequencies, which transformers ignores too.
        tensors = {n: t for n, t in self.tensors.items() if not n.endswith("rotary_emb.inv_freq")}
        for name, stored in tensors.items():
            if stored.dtype not in (*DTYPES, "float64"):
                raise CheckpointError(f"{name} is stored as {stored.dtype}, which is not supported")
        tied = self.config.tie_word_embeddings and _merge_tied(tensors)

        stored_dtype = _lossless_dtype(tensors) if dtype == "auto" else dtype
        model = Decoder(spec, kernels, getattr(torch, stored_dtype), tied)
        model.parameters.check({name: stored.shape for name, stored in tensors.items()})
        for name, stored in tensors.items():
            tensor = stored.read()
            # Matrices are cast as they are written; a chosen dtype rounds norms and biases too.
            model.parameters.write(
                name, tensor if dtype == "auto" else tensor.to(model.parameters.dtype)
            )
        return model


def _merge_tied(tensors: dict[str, StoredTensor]) -> bool:
    """Leaves one of the tied pair. False if both are there and differ: then both are meant."""
    if _HEAD not in tensors:
        return True
    if _EMBEDDING in tensors and not tensors[_EMBEDDING].read().equal(tensors[_HEAD].read()):
        return False
    tensors[_EMBEDDING] = tensors.pop(_HEAD)
    return True


def _lossless_dtype(tensors: dict[str, StoredTensor]) -> str:
    dtypes = {stored.dtype for stored in tensors.values() if len(stored.shape) == 2}
    return dtypes.pop() if dtypes in ({"bfloat16"}, {"float16"}) else "float32"
