"""What runs inside the trainer. Plain torch, on any device; no engine is needed."""

from rollout_engine.training.advantages import group_advantages, survival_weights
from rollout_engine.training.importance import importance_weights
from rollout_engine.training.mismatch import Mismatch, mismatch_report

__all__ = [
    "Mismatch",
    "group_advantages",
    "importance_weights",
    "mismatch_report",
    "survival_weights",
]
