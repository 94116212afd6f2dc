"""From a plan to samples on the CPU."""

from dataclasses import replace

import torch

from rollout_engine.kernels.layout import Ints
from rollout_engine.kernels.protocol import HostKernels
from rollout_engine.kernels.sampling import Samples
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
        cache = self._cache = kernels.new_cache(spec.cache_shape, pages, rotary)
        tokens = torch.zeros(limits.max_step_tokens, dtype=torch.int32, device="cpu")
        hidden = torch.zeros(_LOGIT_ROWS, spec.hidden_size, dtype=torch.float32, device="cpu")
        routes = model.new_routes(len(tokens))
        self._routes = routes.numpy()
        self._forward = kernels.capture(lambda tokens: model.forward(tokens, cache, routes), tokens)
        self._logits = kernels.capture(model.logits, hidden)

    def run(self, plan: StepPlan) -> Samples:
        with phase("forward"):
            for moves in plan.page_moves(self._pool_pages):
                self._cache.copy_pages(moves)
            if len(plan.key_moves):
                self._cache.move_keys(plan.key_moves)
            self._cache.plan(plan.layout)
            hidden = self._forward(torch.from_numpy(plan.tokens))
        with phase("sample"):
            return self._sample(hidden, plan)

    def _sample(self, hidden: torch.Tensor, plan: StepPlan) -> Samples:
        samples = Samples.empty(plan.draws)
        for start in range(0, len(plan.sample_rows), _LOGIT_ROWS):
            part = slice(start, start + _LOGIT_ROWS)
            logits = self._logits(hidden.index_select(0, torch.from_numpy(plan.sample_rows[part])))
            draws = replace(plan.draws, rows=plan.draws.rows[part])
            self._kernels.sample(logits, draws, self._always_banned, samples[part])
        states = hidden.numpy()[plan.watched_rows] if len(plan.watched_rows) else None
        return replace(samples, hidden_states=states, routes=self._routes[:, : len(hidden)])
