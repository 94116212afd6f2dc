"""From a plan to samples on the CPU."""

from dataclasses import replace

import torch

from rollout_engine.kernels.layout import Ints
from rollout_engine.kernels.protocol import HostKernels
from rollout_engine.kernels.sampling import Draws, Samples
from rollout_engine.models.decoder import Decoder
from rollout_engine.profiling import phase
from rollout_engine.scheduling.limits import Limits
from rollout_engine.scheduling.plan import StepPlan

# Logits are the widest activations by far, so they are made and used a few rows at a time.
_LOGIT_ROWS = 64


class HostRunner:
    def __init__(
        self,
        model: Decoder,
        kernels: HostKernels,
        limits: Limits,
        context: int,
        always_banned: Ints,
    ) -> None:
        spec = model.spec
        self._kernels = kernels
        self._always_banned = always_banned
        rotary = spec.rope.table(min(context, limits.pool_tokens))
        self._pool_pages = limits.pages  # the swap space lies behind them
        pages = limits.pages + limits.swap_pages
        self._cache = kernels.new_cache(spec.cache_shape, pages, rotary)
        self._max_step_tokens = limits.max_step_tokens
        self.capture(model)

    def capture(self, model: Decoder) -> None:
        """Runs this model from now on, over the same cache."""
        spec, kernels, cache = model.spec, self._kernels, self._cache
        tokens = torch.zeros(self._max_step_tokens, dtype=torch.int32, device="cpu")
        hidden = torch.zeros(_LOGIT_ROWS, spec.hidden_size, dtype=torch.float32, device="cpu")
        routes = model.new_routes(len(tokens))
        self._routes = routes.numpy()
        self._forward = kernels.capture(lambda tokens: model.forward(tokens, cache, routes), tokens)
        self._logits = kernels.capture(model.logits, hidden)

    def run(self, plan: StepPlan) -> Samples:
        # Both native calls leave the caches cold, so as little as possible happens between them.
        draws = plan.draws
        samples = Samples.empty(draws, routes=self._routes[:, : len(plan.tokens)])
        starts = range(0, len(plan.sample_rows), _LOGIT_ROWS)
        parts = (slice(row, row + _LOGIT_ROWS) for row in starts)
        chunks = [
            (plan.sample_rows[p], Draws(draws.rows[p], draws.histories, draws.banned), samples[p])
            for p in parts
        ]
        with phase("forward"):
            for moves in plan.page_moves(self._pool_pages):
                self._cache.copy_pages(moves)
            if len(plan.key_moves):
                self._cache.move_keys(plan.key_moves)
            self._cache.plan(plan.layout)
            hidden = self._forward(plan.tokens)
        with phase("sample"):
            for rows, own_draws, own_samples in chunks:
                logits = self._logits(hidden.take(rows, axis=0))
                if len(draws.rows):  # of tensor-parallel ranks, only the first draws
                    self._kernels.sample(logits, own_draws, self._always_banned, own_samples)
        if len(plan.watched_rows):
            return replace(samples, hidden_states=hidden[plan.watched_rows])
        return samples
