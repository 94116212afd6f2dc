"""What runs inside the trainer. No engine is needed."""

from rollout_engine.training.advantages import group_advantages, survival_weights
from rollout_engine.training.conversion import convert_to_fp8
from rollout_engine.training.exact import exact_forward, exact_logprobs
from rollout_engine.training.feature_caching import FeatureCaching, cache_features
from rollout_engine.training.importance import importance_weights
from rollout_engine.training.mismatch import Mismatch, mismatch_report
from rollout_engine.training.replay import episode_logprobs
from rollout_engine.training.scorer import ExactOutput
from rollout_engine.weights.modules import is_converted_to_fp8

__all__ = [
    "ExactOutput",
    "FeatureCaching",
    "Mismatch",
    "cache_features",
    "convert_to_fp8",
    "episode_logprobs",
    "exact_forward",
    "exact_logprobs",
    "group_advantages",
    "importance_weights",
    "is_converted_to_fp8",
    "mismatch_report",
    "survival_weights",
]
