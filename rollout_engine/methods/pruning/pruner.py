"""Pruner: learns from finished rollouts which unfinished ones are worth their tokens (ARRoL)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollout_engine import storage
from rollout_engine.config import MAX_ROLLOUTS_PER_CALL
from rollout_engine.errors import ArgumentError
from rollout_engine.methods.pruning import calibration
from rollout_engine.methods.pruning.head import Features, Head
from rollout_engine.methods.pruning.rewards import rewards_of
from rollout_engine.methods.pruning.settings import PrunerSettings
from rollout_engine.methods.pruning.snapshot import PrunerSnapshot
from rollout_engine.methods.pruning.survival import Floats
from rollout_engine.outputs import Group
from rollout_engine.validation import items, one_for_each

_KIND, _FORMAT_VERSION = "rollout_engine pruner", 1


@dataclass(frozen=True, eq=False)
class _Examples:
    features: Features
    labels: Floats
    weights: Floats  # 1 / survival, since only survivors are labelled
    scores: Floats  # from before the head was trained on them, or it would seem too sure

    def then(self, newer: "_Examples", limit: int) -> "_Examples":
        pairs = zip(vars(self).values(), vars(newer).values(), strict=True)
        return _Examples(*(np.concatenate(pair)[-limit:] for pair in pairs))


class Pruner:
    """Pass it to a call as `pruner=`, and `observe` the rewards. See docs/methods.md."""

    def __init__(
        self, detect_at: int = 64, keep: float = 0.5, warmup_steps: int = 20, **settings: Any
    ) -> None:
        named = {"detect_at": detect_at, "keep": keep, "warmup_steps": warmup_steps}
        self._snapshot = PrunerSnapshot(PrunerSettings.from_keywords(named | settings))
        self._examples: _Examples | None = None

    @property
    def settings(self) -> PrunerSettings:
        return self._snapshot.settings

    @property
    def steps(self) -> int:
        """The calls of `observe` so far."""
        return self._snapshot.steps

    def snapshot(self) -> PrunerSnapshot:
        return self._snapshot

    def scoring_only(self) -> "Pruner":
        """A copy that prunes nothing, and still gives rollouts their `quality`."""
        copy = Pruner()
        copy._snapshot = replace(self._snapshot, settings=replace(self.settings, keep=1.0))
        copy._examples = self._examples
        return copy

    def observe(self, groups: Sequence[Group], rewards: Any) -> None:
        """One training step's `rewards[g][i]`, with None for a rollout that has none."""
        snapshot, settings = self._snapshot, self.settings
        listed = items("groups", groups, MAX_ROLLOUTS_PER_CALL)
        states, labels, weights = [], [], []
        for g, theirs in enumerate(one_for_each("rewards", rewards, len(listed), "groups")):
            checked = rewards_of(listed[g], theirs, f"rewards[{g}]")
            for rollout, reward in zip(listed[g], checked, strict=True):
                if len(rollout.token_ids) > settings.detect_at and rollout.quality is None:
                    _check_watched(listed[g], settings.detect_at, g)
                if reward is not None and rollout.hidden_state is not None:
                    states.append(rollout.hidden_state)
                    labels.append(float(reward >= settings.success_reward))
                    weights.append(1 / rollout.survival_probability)
        if states:
            snapshot = self._learn(np.stack(states), np.array(labels), np.array(weights))
        self._snapshot = replace(snapshot, steps=snapshot.steps + 1)

    def save(self, path: storage.FilePath) -> None:
        """Replaces the file whole or not at all."""
        examples = self._examples and vars(self._examples)
        state = {"judge": self._snapshot.state(), "examples": examples}
        storage.write(path, _KIND, _FORMAT_VERSION, state)

    @classmethod
    def load(cls, path: storage.FilePath) -> "Pruner":
        pruner = cls()
        with storage.reading(path, _KIND, _FORMAT_VERSION) as state:
            pruner._snapshot = PrunerSnapshot.from_state(state["judge"])
            pruner._examples = _Examples(**state["examples"]) if state["examples"] else None
        return pruner

    def _learn(self, features: Features, labels: Floats, weights: Floats) -> PrunerSnapshot:
        snapshot, width = self._snapshot, features.shape[1]
        rng = np.random.default_rng([self.settings.seed, snapshot.steps])
        head = snapshot.head or Head.untrained(width, rng)
        if len(head.mean) != width:
            raise ArgumentError(
                f"the pruner was trained on hidden states of {len(head.mean)}, not {width}"
            )
        new = _Examples(features, labels, weights, np.array([head.score(row) for row in features]))
        known = self._examples.then(new, self.settings.buffer_size) if self._examples else new
        head = head.trained(known.features, known.labels, known.weights, rng)
        self._examples = known
        chances = calibration.fit(known.scores, known.labels, known.weights)
        return replace(snapshot, head=head, calibration=chances)


def _check_watched(group: Group, detect_at: int, number: int) -> None:
    if len(group.prefix_ids) < detect_at:
        raise ArgumentError(f"group {number} has no hidden states: generate it with this pruner")
