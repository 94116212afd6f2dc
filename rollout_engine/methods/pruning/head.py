"""A two-layer network from a hidden state to a score, and its training."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from rollout_engine.methods.pruning.survival import Floats

Features = NDArray[np.float32]

_WIDTH = 64
_UPDATES, _BATCH = 16, 128  # for each `observe`
_LEARNING_RATE, _WEIGHT_DECAY = 1e-3, 0.1


@dataclass(frozen=True, eq=False)
class Head:
    mean: Features
    scale: Features
    layers: list[Features]  # the first's weights and bias, then the second's
    moments: list[list[Features]]  # AdamW's two for each, once it has been trained
    updates: int = 0

    @classmethod
    def untrained(cls, inputs: int, rng: np.random.Generator) -> "Head":
        layers = [rng.normal(0, inputs**-0.5, (_WIDTH, inputs))]
        layers += [np.zeros(_WIDTH), np.zeros((1, _WIDTH)), np.zeros(1)]
        ones = np.ones(inputs, np.float32)
        return cls(0 * ones, ones, [layer.astype(np.float32) for layer in layers], [])

    def score(self, features: Features) -> float:
        """In (0, 1). One state at a time and without BLAS, so that its bits depend on no other."""
        first, first_bias, second, second_bias = self.layers
        x = (features.astype(np.float64) - self.mean) / self.scale
        hidden = np.maximum((first * x).sum(1) + first_bias, 0)
        return float(0.5 + 0.5 * np.tanh(((second[0] * hidden).sum() + second_bias[0]) / 2))

    def trained(
        self, features: Features, labels: Floats, weights: Floats, rng: np.random.Generator
    ) -> "Head":
        """A new head, since calls in flight hold on to this one."""
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            return self._trained(features, labels, weights, rng)

    def _trained(
        self, features: Features, labels: Floats, weights: Floats, rng: np.random.Generator
    ) -> "Head":
        mean, scale = features.mean(0), features.std(0)
        scale += 0.1 * scale.mean() + 1e-6  # a feature that has not varied yet must not dominate
        layers = [torch.from_numpy(layer.copy()).requires_grad_() for layer in self.layers]
        optimizer = torch.optim.AdamW(layers, _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
        for layer, (first, second) in zip(layers, self.moments, strict=False):
            optimizer.state[layer] = {
                "step": torch.tensor(self.updates, dtype=torch.float32, device="cpu"),
                "exp_avg": torch.from_numpy(first.copy()),
                "exp_avg_sq": torch.from_numpy(second.copy()),
            }
        for rows in rng.choice(len(labels), (_UPDATES, _BATCH), p=weights / weights.sum()):
            x = torch.from_numpy((features[rows] - mean) / scale)
            logits = functional.linear(functional.linear(x, *layers[:2]).relu(), *layers[2:])
            targets = torch.from_numpy(labels[rows, None]).float()
            functional.binary_cross_entropy_with_logits(logits, targets).backward()
            optimizer.step()
            optimizer.zero_grad()
        moments = [
            [optimizer.state[layer][name].numpy() for name in ("exp_avg", "exp_avg_sq")]
            for layer in layers
        ]
        arrays = [layer.detach().numpy() for layer in layers]
        return Head(mean, scale, arrays, moments, self.updates + _UPDATES)
