"""Probes the sampler at a model's vocabulary. Each row has other settings."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from rollout_engine.kernels.protocol import Kernels
from rollout_engine.kernels.reference import ReferenceKernels
from rollout_engine.sampling.bitmask import bitmask_of
from rollout_engine.sampling.metadata import DRAW, LogitBias, Samples, SamplingMetadata, SeenTokens
from rollout_engine.worker.tuning.probe import Batch, Probe, Sizes
from rollout_engine.worker.tuning.tolerances import APPROXIMATION, Expected

_MOST_ROWS = 256
_TOP = 3
_HISTORY = 40
_LIKELY = 24  # tokens. They hold nearly all the mass, so no cutoff falls on a near-tie
_PLAIN = {"top_p": 1, "inverse_temperature": 1, "repetition_penalty": 1}
_SETTINGS: tuple[dict[str, float], ...] = (
    {},
    {"inverse_temperature": 0, "bitmask": 2, "entropy": 1},
    {"inverse_temperature": 0.3, "top_logprobs": _TOP, "entropy": 1},
    {"top_k": 5, "bitmask": 1},
    {"top_p": 0.8, "inverse_temperature": 1.4},
    {"top_k": 12, "top_p": 0.9, "min_p": 0.05, "bias": 1},
    {"repetition_penalty": 1.1, "presence_penalty": 0.4, "frequency_penalty": 0.2, "bias": 1},
    {"try_reuse": 1, "reuse_token": 0, "accept_threshold": -np.inf, "inverse_temperature": 0.7},
)


class SamplerProbe(Probe):
    def __init__(self, kernels: Kernels, sizes: Sizes, vocabulary: int) -> None:
        super().__init__(kernels, replace(sizes, distinct_rows=len(_SETTINGS)))
        # NumPy makes them, so that every device draws from the logits that the tests have tried.
        random, count = np.random.default_rng(0), len(_SETTINGS)
        logits = random.standard_normal((count, vocabulary), dtype=np.float32)
        likely = 1 + random.permutation(vocabulary - 1)[:_LIKELY].astype(np.int32)
        logits[:, likely] += 14
        self._logits = torch.from_numpy(logits).to(self.device)

        rows = np.zeros(count, DRAW)
        for index, settings in enumerate(_SETTINGS):
            for name, value in (_PLAIN | settings).items():
                rows[name][index] = value
        rows["key"] = random.integers(2**64, size=count, dtype=np.uint64)
        rows["prompt_length"], rows["position"] = _HISTORY // 4, _HISTORY // 2
        history = SeenTokens.of(random.choice(likely, _HISTORY), _HISTORY // 4, _HISTORY // 2)
        few = bitmask_of(likely[1:5], vocabulary)
        biased = np.sort(likely[::2])
        bias = LogitBias(biased, random.standard_normal(len(biased), dtype=np.float32))
        self._draws = SamplingMetadata(rows, {0: history}, np.stack([~few, few]), [bias])
        self._always_banned = likely[:1]

    def batches(self) -> Iterator[Batch]:
        everything, *others = self.selections(_MOST_ROWS)
        # A row alone goes through only the kernels that its settings need.
        for rows in (everything, *everything[:, None], *others):
            draws = replace(self._draws, rows=self._draws.rows[rows.tolist()])
            run = partial(self._sample, self.kernels, self._logits[rows], draws)
            yield Batch(f"a batch of {len(rows)}", rows, run)

    def expected(self, rows: Tensor) -> Sequence[Expected]:
        tokens, logprobs = (result[rows].double() for result in self._reference)
        return Expected(tokens), Expected(logprobs, 4 * APPROXIMATION * (1 + logprobs.abs()))

    @cached_property
    def _reference(self) -> tuple[Tensor, Tensor]:
        return self._sample(ReferenceKernels(), self._logits.cpu(), self._draws)

    def _sample(
        self, kernels: Kernels, logits: Tensor, draws: SamplingMetadata
    ) -> tuple[Tensor, Tensor]:
        """The tokens, and the log-probabilities with the entropy, as wide in every batch."""
        out = Samples.empty(draws)
        kernels.sample(logits.clone(), draws, self._always_banned, out)
        spare = ((0, 0), (0, _TOP - out.top_tokens.shape[1]))
        tokens = np.column_stack([out.tokens, np.pad(out.top_tokens, spare, constant_values=-1)])
        entropies = np.zeros(len(logits), np.float32) if out.entropies is None else out.entropies
        logprobs = np.column_stack([out.logprobs, np.pad(out.top_logprobs, spare), entropies])
        return torch.from_numpy(tokens).to(self.device), torch.from_numpy(logprobs).to(self.device)
