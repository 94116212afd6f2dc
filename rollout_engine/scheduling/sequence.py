"""One rollout on its way through the scheduler."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rollout_engine.cache.prefix_index import Chain
from rollout_engine.kernels.layout import Ints, Records
from rollout_engine.kernels.sampling import LOGPROB_BYTES, Samples
from rollout_engine.outputs import FinishReason, Pass
from rollout_engine.scheduling.offer import Offer

NEVER = 2**62
ROUTE = np.int16  # an expert's number
Distribution = tuple[float, ...]  # the temperature, the truncations and the penalties


@dataclass(frozen=True, eq=False, slots=True)
class Rules:
    """How sequences sample and stop."""

    draw: Records  # a DRAW with the fields that are the same for all of them
    stop_ids: frozenset[int] = frozenset()
    min_new_tokens: int = 0
    ends_in_stop_string: Callable[[Ints, list[int]], bool] | None = None
    distribution: Distribution = ()
    penalised: bool = False


@dataclass(eq=False, slots=True)
class Cohort:
    """What is known of siblings that were queued together."""

    wave: int | None = None  # the queue's
    expected_length: int | None = None  # the ordering's


class Script(Protocol):
    """What an episode does."""

    @property
    def writers(self) -> "list[Sequence]":
        """They take its draws, and are never queued."""

    def passes(self) -> Iterator[Pass]:
        """From the first, which is the prompt. The same tokens always give the same passes."""


UNQUEUED, _NO_CHAIN = Cohort(), Chain()


@dataclass(eq=False, slots=True)
class Sequence:
    """A stem of given tokens, then tokens that get log-probabilities.

    Those are sampled one by one or, to be scored, are in `completion` from the start.
    """

    prompt: Ints
    rules: Rules
    key: int  # of its noise
    max_new_tokens: int
    completion: list[int]
    prefix_length: int = 0  # of the completion's start that belongs to the stem
    packed_logprobs: bytearray = field(default_factory=bytearray)  # one append a token, no floats
    top_logprobs: list[dict[int, float]] | None = None
    sampling_mask: list[Ints] | None = None  # for each recorded token, as kernels/masks.py has it
    routes: list[bytes] | None = None  # the experts of each token before its last, as ROUTEs
    finish_reason: FinishReason | None = None
    earlier_versions: tuple[int, ...] = ()  # of the tokens from before the last weight update
    job: int = 0
    index: int = 0  # in its group
    lane: int = 0  # in the history, apart from others in flight with the same prompt and index
    renewals: int = 0  # of its noise, by `refresh`
    offer: Offer | None = None
    halt_at: int = NEVER  # a length of the completion, at which it waits until this is raised
    watch_at: int = NEVER  # the same, for the token whose hidden state it keeps
    hidden_state: NDArray[np.float32] | None = None
    drafting: Any = None  # the drafter's
    script: Script | None = None  # of the episode that it hosts

    # The scheduler's.
    cohort: Cohort = UNQUEUED
    probe: bool = False  # it runs ahead of its siblings, to tell their length
    rank: int = 0  # in order of arrival
    slot: int = -1  # in the Batch, while it runs
    chain: Chain = _NO_CHAIN
    followers: "list[Sequence] | None" = None  # siblings that wait for its prefill

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.completion)

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.max_new_tokens

    @property
    def stem_length(self) -> int:
        """The tokens that it shares with its siblings."""
        return len(self.prompt) + self.prefix_length

    @property
    def recorded(self) -> int:
        """The tokens that have their log-probabilities."""
        return len(self.packed_logprobs) // LOGPROB_BYTES

    @property
    def unscored(self) -> int:
        """The tokens at its end that wait for theirs."""
        return len(self.completion) - self.prefix_length - self.recorded

    @property
    def hosted_tokens(self) -> int:
        return sum(len(writer.completion) for writer in self.script.writers) if self.script else 0

    @property
    def halted(self) -> bool:
        return len(self.completion) >= self.halt_at and not self.finish_reason

    @property
    def reused(self) -> int:
        """The new tokens that came from its offer."""
        return min(self.offer.end, len(self.completion)) - self.prefix_length if self.offer else 0

    def versions(self, current: int) -> tuple[int, ...]:
        return self.earlier_versions + (current,) * (self.recorded - len(self.earlier_versions))

    def stamp_versions(self, current: int) -> None:
        """Before the version changes."""
        self.earlier_versions = self.versions(current)
        for writer in self.script.writers if self.script else ():
            writer.stamp_versions(current)

    def tokens(self, start: int = 0) -> Ints:
        completion = self.completion[max(start - len(self.prompt), 0) :]
        return np.concatenate([self.prompt[start:], np.array(completion, np.int32)])

    def logprobs(self) -> NDArray[np.float32]:
        """[(sampled, raw, tempered), new tokens]"""
        # Of a copy: a bytearray that has a view cannot grow.
        return np.frombuffer(bytes(self.packed_logprobs), np.float32).reshape(-1, 3).T

    def routed_experts(self, shape: tuple[int, int]) -> NDArray[np.int16]:
        return np.frombuffer(bytearray().join(self.routes or ()), ROUTE).reshape(-1, *shape)

    def append(self, token: int, logprobs: bytes) -> bool:
        """Records a sampled token; True if it was the last."""
        if self.offer:
            self.offer.judge(len(self.completion), token, logprobs)
        self.completion.append(token)
        self.packed_logprobs += logprobs
        return self.check_finished()

    def append_details(self, samples: Samples, row: int) -> None:
        """Records what else it has asked for of the draw that gave its newest token."""
        if self.top_logprobs is not None:
            self.top_logprobs.append(samples.top_of(row))
        if self.sampling_mask is not None:
            assert samples.masks is not None
            self.sampling_mask.append(samples.masks[row])

    def start_over(self) -> None:
        """Forgets all that it has gained. It gets new lists, as others may hold the old ones."""
        self.completion = self.completion[: self.prefix_length]
        self.packed_logprobs = bytearray()
        self.top_logprobs = None if self.top_logprobs is None else []
        self.sampling_mask = None if self.sampling_mask is None else []
        self.routes = None if self.routes is None else []
        self.finish_reason = self.offer = self.hidden_state = self.drafting = None
        self.earlier_versions, self.halt_at = (), NEVER

    def drop_partial_token(self) -> None:
        """Undoes the recording of a token that an exception cut short."""
        details = [each for each in (self.top_logprobs, self.sampling_mask) if each is not None]
        tokens = min([self.recorded, *map(len, details)])
        if self.routes is not None:
            tokens = min(tokens, max(len(self.routes) + 1 - self.stem_length, 0))
        for each in details:
            del each[tokens:]
        del self.completion[self.prefix_length + tokens :]
        del self.packed_logprobs[tokens * LOGPROB_BYTES :]
        self.finish_reason = None

    def check_finished(self) -> bool:
        completion, rules = self.completion, self.rules
        if len(completion) > rules.min_new_tokens and (
            completion[-1] in rules.stop_ids
            or (rules.ends_in_stop_string and rules.ends_in_stop_string(self.prompt, completion))
        ):
            self.finish_reason = "stop"
        elif len(completion) >= self.max_new_tokens:
            self.finish_reason = "length"
        else:
            return False
        return True
