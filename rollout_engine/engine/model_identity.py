"""Tells whether a saved state is from the model that an engine serves."""

import hashlib
import json
from typing import Any

import numpy as np

from rollout_engine.errors import StateFileError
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
)
_ROUNDING = 1e-5  # by which two versions of transformers may differ in the same frequencies


def model_identity(spec: ModelSpec, tokenizer: Any) -> dict[str, Any]:
    """Its architecture and vocabulary, but not its weights, which training changes."""
    tokens = None
    if tokenizer is not None:
        vocabulary = json.dumps(sorted(tokenizer.get_vocab().items())).encode()
        tokens = hashlib.blake2b(vocabulary, digest_size=8).hexdigest()
    experts = vars(spec.experts) if spec.experts else {}
    return {
        **vars(spec.cache_shape),
        "number of experts": experts.get("count", 0),
        **{f"experts' {name}": value for name, value in experts.items() if name != "count"},
        **{name: getattr(spec, name) for name in _FIELDS},
        "rotary embedding": np.append(spec.rope.frequencies.numpy(), spec.rope.scale),
        "tokenizer": tokens,
    }


def check_same_model(saved: dict[str, Any], own: dict[str, Any]) -> None:
    """Compares what the file has. An engine without a tokenizer goes with any."""
    for name, theirs in saved.items():
        if isinstance(theirs, np.ndarray):
            if not np.allclose(theirs, own[name], rtol=_ROUNDING, atol=0):
                raise StateFileError(f"it is from another model: its {name} differs")
        elif theirs is not None and own[name] is not None and theirs != own[name]:
            raise StateFileError(
                f"it is from another model: its {name} is {theirs}, not {own[name]}"
            )
