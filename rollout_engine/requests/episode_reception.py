"""Checks a call for episodes whole, and sizes each for the context and the pool."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollout_engine.config import MAX_ROLLOUTS_PER_CALL, CollectOptions, SamplingParams
from rollout_engine.errors import ArgumentError, about_prompt
from rollout_engine.hogwild.options import HogwildOptions, Text
from rollout_engine.hogwild.team import FIRST_WORKER, Design, Team, Tokens, write_limit
from rollout_engine.hogwild.wording import fill, with_wording
from rollout_engine.kernels.layout import PAGE_SIZE, Ints
from rollout_engine.requests.arguments import as_list
from rollout_engine.requests.episode_call import EpisodeRequest
from rollout_engine.requests.prompts import (
    CHAT_KEYWORDS,
    PromptEncoder,
    checked_ids,
    encode_text,
    is_chat,
    split_chat_keywords,
)
from rollout_engine.requests.reception import Reception
from rollout_engine.requests.request import Request
from rollout_engine.requests.vocabulary import Vocabulary
from rollout_engine.scheduling.sequence import Rules, Sequence


@dataclass(frozen=True)
class _Encoder:
    vocabulary: Vocabulary
    context: int
    workers: int

    def __call__(self, name: str, text: Text | None, **numbers: int) -> Tokens:
        if not text:
            return ()
        if isinstance(text, str):
            filled = fill(text, workers=self.workers, **numbers)
            try:
                text = encode_text(filled, self.vocabulary, self.context, False)
            except ArgumentError as error:
                raise ArgumentError(f"{name}: {error}") from None
        return tuple(checked_ids(name, text, self.vocabulary).tolist())


@dataclass(frozen=True)
class _Labels:
    """Not a closure, as it travels to a pool's replicas."""

    encode: _Encoder
    text: Text | None
    known: dict[tuple[int, int], Tokens] = field(default_factory=dict)

    def __call__(self, worker: int, step: int) -> Tokens:
        if (worker, step) not in self.known:
            self.known[worker, step] = self.encode("label", self.text, worker=worker, step=step)
        return self.known[worker, step]


class EpisodeReception:
    """For one call."""

    def __init__(self, reception: Reception, keywords: Mapping[str, Any]) -> None:
        self._reception, self._vocabulary = reception, reception.vocabulary
        for name in ("prefix", "lenience", "pruner"):
            if keywords.get(name) is not None:
                raise ArgumentError(f"{name} does not apply to Hogwild! episodes")
        if given := keywords.keys() & CollectOptions.field_names():
            raise ArgumentError(f"collect's {min(given)} does not apply to Hogwild! episodes")
        if reception.capacity.route_shape:
            raise ArgumentError("routed_experts does not apply to Hogwild! episodes")
        chat, keywords = split_chat_keywords(keywords)
        self._prompts = PromptEncoder(self._vocabulary, reception.capacity.context, chat)
        own = HogwildOptions.field_names()
        options = HogwildOptions.from_keywords({k: v for k, v in keywords.items() if k in own})
        others = {k: v for k, v in keywords.items() if k not in (*own, "pruner")}
        self.params = SamplingParams.from_keywords(others, also_known=[*own, *CHAT_KEYWORDS])
        self._options = with_wording(options, self._vocabulary.tokenizer is not None)
        self._encode = _Encoder(self._vocabulary, reception.capacity.context, options.workers)
        self._design = self._make_design()
        self._common = reception.common(self.params, None)
        ends = {"stop_token_ids": self.params.stop_token_ids, "ignore_eos": self.params.ignore_eos}
        self._greedy = SamplingParams.from_keywords({"temperature": 0, **ends})
        self._greedy_common = reception.common(self._greedy, None)
        rows = max(PAGE_SIZE, options.workers * write_limit(options.workers))
        if rows > (most := reception.capacity.step_tokens):
            limit = (
                "kv_cache_tokens" if most == reception.capacity.pool_tokens else "max_step_tokens"
            )
            raise ArgumentError(
                f"a pass of these workers has up to {rows} tokens, but {limit} is {most}"
            )

    def receive(self, prompts: Iterable[Any]) -> list[EpisodeRequest]:
        params, listed = self.params, as_list(prompts, "prompts", "generate_hogwild")
        if len(listed) * params.n * self._options.workers > MAX_ROLLOUTS_PER_CALL:
            raise ArgumentError(
                f"prompts times n times workers exceeds the limit of {MAX_ROLLOUTS_PER_CALL:,}"
            )
        checked = []
        for index, prompt in enumerate(listed):
            with about_prompt(index):
                ids = self._encode_prompt(prompt)
                checked.append((ids, *self._sizes(len(ids))))
        seed = self._reception.fresh_seed() if params.seed is None else params.seed
        started, requests = Counter[bytes](), list[EpisodeRequest]()
        for ids, *sizes in checked:
            first = params.first_index + started[ids.tobytes()]
            started[ids.tobytes()] += params.n
            prompt = tuple(ids.tolist())
            requests += (
                self._request(ids, prompt, seed, first + e, sizes) for e in range(params.n)
            )
        return requests

    def _request(
        self, ids: Ints, prompt: Tokens, seed: int, episode: int, sizes: list[int]
    ) -> EpisodeRequest:
        (budget, spare, total), count = sizes, self._options.workers
        indices = range(episode * count, (episode + 1) * count)
        workers = Request(self._common, self.params, ids, seed, indices, budget, 0)
        conclusion = None
        if tokens := self._answer_tokens:
            conclusion = Request(
                self._greedy_common, self._greedy, ids, seed, indices[:1], tokens, 0
            )
        last = conclusion.sequences[0] if conclusion else None
        team = Team(self._design, prompt, workers.sequences, last, spare)
        # The first pass needs a row, so the prompt's last token is never the host's.
        stem = ids[: (len(ids) - 1) // PAGE_SIZE * PAGE_SIZE]
        host = Sequence(stem, Rules(self._common.rules.draw), 0, total - len(stem), [], script=team)
        return EpisodeRequest(host, team, workers, conclusion, self._options)

    @property
    def _answer_tokens(self) -> int:
        return self._options.answer_tokens if self._design.answer_suffix else 0

    def _sizes(self, prompt: int) -> tuple[int, int, int]:
        """A worker's budget, the spare tokens for later labels and nudges, and the total."""
        design, workers, capacity = self._design, self._options.workers, self._reception.capacity
        labels = sum(len(design.label(number + 1, 1)) for number in range(workers))
        fixed = prompt + len(design.others_header) + len(design.own_header) + labels
        if self._answer_tokens:
            fixed += len(design.answer_suffix) + self._answer_tokens
        if (room := capacity.context - fixed) < workers:
            raise ArgumentError(
                f"with its preamble, headers and conclusion it takes {fixed} tokens, which leave "
                f"no room for {workers} workers in the context of {capacity.context}"
            )
        inserts = bool(design.nudge or (labels and design.shares_steps))
        budget = self.params.max_new_tokens or capacity.context
        if workers * budget > room:
            budget = (room - room // 4 * inserts) // workers or 1
        spare = min(room - workers * budget, workers * budget) if inserts else 0
        total = fixed + workers * budget + spare

        # Each block may end in a partial page, and steps are held twice while they are merged.
        needed = total + (FIRST_WORKER + workers) * PAGE_SIZE
        if design.shares_steps:
            needed += labels + workers * (budget + PAGE_SIZE) + spare
        if needed > capacity.pool_tokens:
            raise ArgumentError(
                f"one episode may need {needed} tokens, but the KV cache pool holds "
                f"{capacity.pool_tokens}; lower max_new_tokens, or raise kv_cache_tokens"
            )
        return budget, spare, total

    def _encode_prompt(self, prompt: Any) -> Ints:
        """The preamble follows it: in a chat, within the last message."""
        preamble = self._options.preamble
        if isinstance(preamble, str) and is_chat(prompt):
            return self._prompts.encode(prompt, fill(preamble, workers=self._options.workers))
        ids = self._prompts.encode(prompt)
        return np.concatenate([ids, np.array(self._encode("preamble", preamble), np.int32)])

    def _make_design(self) -> Design:
        options, vocabulary = self._options, self._vocabulary
        if options.answer_pattern and vocabulary.tokenizer is None:
            raise ArgumentError("answer_pattern needs a tokenizer, and this engine has none")

        return Design(
            shares_steps=options.layout != "contiguous",
            sees_others=options.layout != "interleaved",
            others_header=self._encode("others_header", options.others_header),
            own_header=self._encode("own_header", options.own_header),
            label=_Labels(self._encode, options.label),
            nudge=self._encode("nudge", options.nudge),
            nudge_every=options.nudge_every,
            step_end_ids=frozenset(self._encode("step_end_ids", options.step_end_ids)),
            answer_pattern=re.compile(options.answer_pattern) if options.answer_pattern else None,
            answer_suffix=self._encode("answer_suffix", options.answer_suffix),
            decode=vocabulary.decode if vocabulary.tokenizer is not None else None,
        )
