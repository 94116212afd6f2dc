"""One group on its way: its sequences, where they halt, and what to make of them."""

from typing import NamedTuple

from rollout_engine.config import SamplingParams
from rollout_engine.kernels.layout import Ints
from rollout_engine.kernels.noise import refresh_share, renewals, rollout_keys
from rollout_engine.outputs import Group, Rollout
from rollout_engine.requests.common import Common
from rollout_engine.requests.policy import Policy
from rollout_engine.sampling_mask import SamplingMask
from rollout_engine.scheduling.sequence import NEVER, Sequence
from rollout_engine.speculation.history import History
from rollout_engine.speculation.lenience import lenient_offer


class Fate(NamedTuple):
    survival_probability: float = 1.0
    pruned: bool = False


class Request:
    def __init__(
        self,
        common: Common,
        params: SamplingParams,
        prompt: Ints,
        seed: int,
        indices: range,
        budget: int,
        lane: int,
    ) -> None:
        self.common, self.params, self.prompt = common, params, prompt
        self.seed, self.indices, self.budget, self.lane = seed, indices, budget, lane
        keys = rollout_keys(seed, prompt, indices, params.epoch, params.refresh)
        self.sequences = [self._sequence(*pair) for pair in zip(indices, keys, strict=True)]
        if params.refresh:
            share = refresh_share(params.refresh)
            for sequence in self.sequences:
                sequence.renewals = renewals(sequence.index, params.epoch, share)
        self.fates: list[Fate] | None = None  # once the pruner has decided
        self._segment_ends: list[int] | None = None

    def afresh(self) -> "Request":
        return Request(
            self.common, self.params, self.prompt, self.seed, self.indices, self.budget, self.lane
        )

    def start_over(self) -> None:
        """Goes back to its first token, with the same Sequence objects.

        The scheduler must be reset before the next step, and the drafter must admit them again.
        """
        for sequence in self.sequences:
            sequence.start_over()
        self.fates = self._segment_ends = None

    def offer_earlier_rollouts(self, history: History) -> None:
        """If `lenience` asks for it."""
        if (lenience := self.params.lenience) is None:
            return
        earlier = history.of(self.prompt)
        for sequence in self.sequences:
            if trajectory := earlier.get((self.lane, sequence.index)):
                sequence.offer = lenient_offer(sequence, trajectory, lenience)

    def allow(self, tokens: int | None) -> None:
        """Each sequence halts after so many more."""
        self._segment_ends = [len(s.completion) + (tokens or NEVER) for s in self.sequences]

    def abort(self) -> None:
        """For one that is not in the loop."""
        for sequence in self.settle():
            sequence.finish_reason = "aborted"

    def settle(self) -> list[Sequence]:
        """Works out afresh who has ended and who halts where. Returns the unfinished."""
        for sequence in self.sequences:
            if not sequence.finish_reason:
                sequence.check_finished()  # a prefix may already have ended it
        if self.common.judge or self._segment_ends:
            self.decide()
            self._set_halts()
        for sequence in self.pruned():
            sequence.finish_reason = "pruned"
        return [sequence for sequence in self.sequences if not sequence.finish_reason]

    def decide(self) -> bool:
        """Prunes once all have reached `detect_at` or ended. True if that was now."""
        judge, detect_at = self.common.judge, self._gate
        if not judge or detect_at == NEVER:
            return False
        arrived = [i for i, sequence in enumerate(self.sequences) if not sequence.finish_reason]
        if any(len(self.sequences[i].completion) < detect_at for i in arrived):
            return False
        fates = [Fate()] * len(self.sequences)
        if states := [s for i in arrived if (s := self.sequences[i].hidden_state) is not None]:
            verdict = judge.decide(states, len(fates) - len(arrived), self.sequences[0].key)
            for i, probability, survives in zip(arrived, *verdict, strict=True):
                fates[i] = Fate(float(probability), not survives)
        self.fates = fates
        self._set_halts()
        return True

    def pruned(self) -> list[Sequence]:
        return [s for s, fate in zip(self.sequences, self.fates or (), strict=False) if fate.pruned]

    def group(self, policy: Policy) -> Group:
        fates = self.fates or [Fate()] * len(self.sequences)
        return Group(
            prompt_ids=self.prompt.tolist(),
            seed=self.seed,
            rollouts=[
                self._rollout(*pair, policy.version)
                for pair in zip(self.sequences, fates, strict=True)
            ],
            prefix_ids=list(self.common.prefix),
            pad_token_id=self.common.vocabulary.pad_id,
            temperature=self.params.temperature,
            dtype=policy.dtype,
            kv_dtype=policy.kv_dtype,
            auto_dtype=policy.auto_dtype,
        )

    @property
    def _gate(self) -> int:
        """The length at which its sequences wait for each other."""
        judge = self.common.judge
        if judge and judge.prunes and self.fates is None:
            return self.sequences[0].watch_at
        return NEVER

    def _set_halts(self) -> None:
        gate, ends = self._gate, self._segment_ends or [NEVER] * len(self.sequences)
        for sequence, end in zip(self.sequences, ends, strict=True):
            sequence.halt_at = min(gate, end)

    def _sequence(self, index: int, key: int) -> Sequence:
        prefix, judge = self.common.prefix, self.common.judge
        sequence = Sequence(
            self.prompt,
            self.common.rules,
            key,
            self.budget,
            list(prefix),
            len(prefix),
            index=index,
            lane=self.lane,
        )
        if self.params.top_logprobs:
            sequence.top_logprobs = []
        if self.params.sampling_mask:
            sequence.sampling_mask = []
        if self.common.route_shape:
            sequence.routes = []
        if judge and len(prefix) < judge.settings.detect_at:
            sequence.watch_at = judge.settings.detect_at
        return sequence

    def _rollout(self, sequence: Sequence, fate: Fate, version: int) -> Rollout:
        assert sequence.finish_reason
        sampled, raw, tempered = sequence.logprobs().tolist()
        rollout = Rollout(
            token_ids=sequence.completion[sequence.prefix_length :],
            logprobs=sampled,
            raw_logprobs=raw,
            tempered_logprobs=tempered,
            versions=list(sequence.versions(version)),
            text=self.common.text(sequence),
            finish_reason=sequence.finish_reason,
            index=sequence.index,
            top_logprobs=sequence.top_logprobs,
            survival_probability=fate.survival_probability,
            reused_tokens=sequence.reused,
        )
        if sequence.sampling_mask is not None:
            rollout.sampling_mask = SamplingMask(sequence.sampling_mask)
        if self.common.route_shape:
            rollout.routed_experts = sequence.routed_experts(self.common.route_shape)
        judge, state = self.common.judge, sequence.hidden_state
        # A shorter one's state would be that of a rejected draft.
        if judge and state is not None and len(sequence.completion) >= sequence.watch_at:
            rollout.hidden_state, rollout.quality = state, judge.chance(state)
        return rollout
