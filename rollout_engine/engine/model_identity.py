"""Tells whether a saved state is from the model that an engine serves."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import astuple
from typing import Any

import numpy as np

from rollout_engine.errors import StateFileError
from rollout_engine.layers.rotary import Rope
from rollout_engine.models.spec import ModelSpec

_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "head_norm",
    "qkv_bias",
    "output_bias",
    "mlp_bias",
    "windows",
    "norm_eps",
    "norm_offset",
    "embedding_scale",
    "gated_attention",
    "recurrent_layers",
)
# A file without these is from a release whose models all had Llama's kind of layer.
_LLAMAS = {"unrotated": 0, "ropes": (), "norm_offset": 0.0, "recurrent_layers": ()}
_ROUNDING = 1e-5  # by which two versions of transformers may differ in the same frequencies


def model_identity(spec: ModelSpec, tokenizer: Any) -> dict[str, Any]:
    """Its architecture and vocabulary, but not its weights, which training changes."""
    tokens = None
    if tokenizer is not None:
        vocabulary = json.dumps(sorted(tokenizer.get_vocab().items())).encode()
        tokens = hashlib.blake2b(vocabulary, digest_size=8).hexdigest()
    experts: dict[str, Any] = {}
    if spec.experts:
        experts = vars(spec.experts) | {"sigmoid": tuple(spec.experts.sigmoid or ())}
    return {
        **vars(spec.cache_shape),
        "scale": spec.cache_shape.softmax_scale,
        "number of experts": experts.get("count", 0),
        **{f"experts' {name}": value for name, value in experts.items() if name != "count"},
        **{name: getattr(spec, name) for name in _FIELDS},
        "activation": spec.epilogue.name,
        "latent attention": astuple(spec.latent_heads) if spec.latent_heads else (),
        "recurrence": astuple(spec.recurrent_shape) if spec.recurrent_shape else (),
        "rotary embedding": _numbers([spec.rope]),
        "other rotary embedding": _numbers(spec.other_ropes),
        "tokenizer": tokens,
    }


def check_same_model(saved: dict[str, Any], own: dict[str, Any]) -> None:
    """Compares what the file has. An engine without a tokenizer goes with any."""
    for name, theirs in (_LLAMAS | saved).items():
        if isinstance(theirs, np.ndarray):
            same_size = theirs.shape == own[name].shape
            if not (same_size and np.allclose(theirs, own[name], rtol=_ROUNDING, atol=0)):
                raise StateFileError(f"it is from another model: its {name} differs")
        elif theirs is not None and own[name] is not None and theirs != own[name]:
            raise StateFileError(
                f"it is from another model: its {name} is {theirs}, not {own[name]}"
            )


def _numbers(ropes: Iterable[Rope]) -> np.ndarray:
    return np.array([x for rope in ropes for x in (*rope.frequencies.tolist(), rope.scale)])
