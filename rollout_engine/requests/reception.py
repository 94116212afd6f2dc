"""Checks a call whole before any of it runs, and makes its requests."""

import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rollout_engine.config import FRESH_SEED_BITS, SamplingParams
from rollout_engine.errors import ArgumentError, PromptError, about_prompt, warn
from rollout_engine.forks import lineage
from rollout_engine.kernels.layout import Ints
from rollout_engine.pruning.judge import Judge
from rollout_engine.pruning.pruner import Pruner
from rollout_engine.requests.arguments import as_list, split_params
from rollout_engine.requests.common import Common
from rollout_engine.requests.prompts import PromptEncoder, checked_ids, split_chat_keywords
from rollout_engine.requests.request import Request
from rollout_engine.requests.rules import make_rules
from rollout_engine.requests.seed_watch import SeedWatch
from rollout_engine.requests.stop_strings import StopStrings
from rollout_engine.requests.vocabulary import Vocabulary
from rollout_engine.speculation.history import History
from rollout_engine.validation import wrong_type


@dataclass(frozen=True)
class Capacity:
    context: int
    pool_tokens: int
    hidden_size: int
    step_tokens: int
    route_shape: tuple[int, int] | None = None  # of a token's experts, if they are recorded


class Reception:
    def __init__(
        self, vocabulary: Vocabulary, capacity: Capacity, history: History, seed: int | None
    ) -> None:
        self.vocabulary, self.capacity, self.history = vocabulary, capacity, history
        self.seeds = None if seed is None else random.Random(seed)
        self._lineage = lineage()
        self._seed_watch = SeedWatch()
        self._warned_of_overflow = False

    def receive(self, prompts: Iterable[Any], keywords: dict[str, Any]) -> list[Request]:
        chat, keywords = split_chat_keywords(keywords)
        encoder = PromptEncoder(self.vocabulary, self.capacity.context, chat)
        judge = self._judge_of(keywords.pop("pruner", None))
        listed = as_list(prompts, "prompts", "generate_group")
        shared, per_prompt = split_params(keywords, len(listed))
        if shared.lenience is not None:
            self._check_history()
        common = self.common(shared, judge)
        checked = [
            self.check(i, prompt, params.max_new_tokens, len(params.prefix), encoder)
            for i, (prompt, params) in enumerate(zip(listed, per_prompt, strict=True))
        ]

        unseeded = any(params.seed is None for params in per_prompt)
        fresh = self.fresh_seed() if unseeded else 0
        started: Counter[tuple[bytes, int]] = Counter()
        requests = []
        for (prompt, budget), params in zip(checked, per_prompt, strict=True):
            seed = fresh if params.seed is None else params.seed
            # A repeated prompt continues the indices, or its rollouts would repeat too.
            first = params.first_index + started[prompt.tobytes(), seed]
            started[prompt.tobytes(), seed] += params.n
            indices, lane = range(first, first + params.n), self.history.claim_lane(prompt, first)
            requests.append(Request(common, params, prompt, seed, indices, budget, lane))
            requests[-1].offer_earlier_rollouts(self.history)
        if not unseeded and shared.refresh is None and not shared.prefix and shared.temperature:
            self._seed_watch.note(requests, self.history.updates)
        if judge and requests:
            _warn_of_idle_pruner(judge, requests)
        return requests

    def fresh_seed(self) -> int:
        if self.seeds and self._lineage != lineage():  # this is a forked child's first seed
            self._lineage = lineage()
            self.seeds.seed(repr([self.seeds.getrandbits(FRESH_SEED_BITS), self._lineage]))
        return (self.seeds or random.SystemRandom()).getrandbits(FRESH_SEED_BITS)

    def common(self, params: SamplingParams, judge: Judge | None) -> Common:
        checked_ids("prefix", params.prefix, self.vocabulary)
        stop_strings = StopStrings(params.stop, self.vocabulary) if params.stop else None
        rules = make_rules(params, self.vocabulary, stop_strings)
        prefix, route_shape = list(params.prefix), self.capacity.route_shape
        return Common(self.vocabulary, rules, stop_strings, prefix, judge, route_shape)

    def check(
        self,
        index: int,
        prompt: Any,
        limit: int | None,
        prefix: int,
        encoder: PromptEncoder | None = None,
    ) -> tuple[Ints, int]:
        """The prompt's ids, and the most tokens that its completions may have."""
        context, pool_tokens = self.capacity.context, self.capacity.pool_tokens
        with about_prompt(index):
            ids = (encoder or PromptEncoder(self.vocabulary, context, {})).encode(prompt)
        budget = min(limit or context, context - len(ids))
        if prefix > budget:
            raise PromptError(
                index,
                f"its {len(ids)} tokens and the {prefix} of prefix exceed the context of {context}",
            )
        if len(ids) + budget > pool_tokens:
            raise PromptError(
                index,
                f"one sequence needs {len(ids) + budget} tokens ({len(ids)} of prompt and "
                f"{budget} new), but the KV cache pool holds {pool_tokens}; lower max_new_tokens, "
                "or raise kv_cache_tokens, memory_fraction or device_fraction",
            )
        return ids, budget

    def _check_history(self) -> None:
        if not self.history.capacity:
            raise ArgumentError("lenience reuses earlier rollouts, but history_tokens is 0")
        if self.history.overflowed and not self._warned_of_overflow:
            self._warned_of_overflow = True
            warn(
                f"the history has outgrown history_tokens={self.history.capacity}, so lenience "
                "finds few earlier rollouts or none; raise it to hold an epoch",
                RuntimeWarning,
            )

    def _judge_of(self, pruner: Any) -> Judge | None:
        if pruner is None:
            return None
        if not isinstance(pruner, Pruner):
            raise wrong_type("pruner", "a Pruner", pruner)
        judge = pruner.snapshot()
        if judge.head and len(judge.head.mean) != self.capacity.hidden_size:
            raise ArgumentError(
                f"pruner was trained on hidden states of {len(judge.head.mean)}, but the model's "
                f"have {self.capacity.hidden_size}"
            )
        return judge


def _warn_of_idle_pruner(judge: Judge, requests: list[Request]) -> None:
    causes = {judge.why_idle(len(r.sequences), len(r.common.prefix), r.budget) for r in requests}
    if all(causes):
        warn(
            f"the pruner can prune nothing in this call: {'; '.join(sorted(causes))}. "
            "If it is meant only to score, pass pruner.scoring_only()",
            UserWarning,
        )
