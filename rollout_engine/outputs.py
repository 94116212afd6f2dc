"""What the engine returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, NoReturn, overload

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray
    from typing_extensions import Self

    from rollout_engine.sampling_mask import SamplingMask

FinishReason = Literal["stop", "length", "pruned", "aborted"]


@dataclass(kw_only=True)
class Rollout:
    """One sample. The lists have an entry for each new token, the one that ended it included."""

    token_ids: list[int]
    logprobs: list[float]
    """Under the distribution really sampled from; 0.0 when greedy."""
    raw_logprobs: list[float]
    """Log-softmax of the model's untouched logits."""
    tempered_logprobs: list[float]
    """After temperature alone, which is what a trainer recomputes; the raw ones when greedy."""
    versions: list[int]
    """The version of the weights that sampled each token."""
    text: str | None
    """Without special tokens, cut before a stop string. None without a tokenizer."""
    finish_reason: FinishReason
    index: int
    """The index that keyed its noise."""
    top_logprobs: list[dict[int, float]] | None = None
    """If asked for: each position's likeliest ids, best first, with raw log-probabilities."""
    sampling_mask: SamplingMask | None = None
    """If asked for: for each token, the ids that top-k, top-p and min-p kept."""
    survival_probability: float = 1.0
    """With which a pruner let it go on past `detect_at`, whether it then did or not."""
    reused_tokens: int = 0
    """The leading tokens that `lenience` kept. They have the current weights' log-probabilities."""
    quality: float | None = field(default=None, compare=False)
    """A pruner's chance that it succeeds, if it reached `detect_at`."""
    hidden_state: NDArray[np.float32] | None = field(default=None, compare=False, repr=False)
    """What the pruner saw: the state from which its token number `detect_at` was drawn."""
    routed_experts: NDArray[np.int16] | None = field(default=None, compare=False, repr=False)
    """If asked for: [prompt + prefix + new tokens - 1, layers with experts, experts a token]."""


@dataclass(frozen=True, eq=False)
class GroupTensors(Mapping[str, "torch.Tensor"]):
    """A group as padded CPU tensors, a row for each rollout. Read by attribute or by key.

    It also has its group's temperature and types. Those are attributes, and not keys.
    """

    input_ids: torch.Tensor
    """[n, context + longest]: the prompt, any `prefix`, the completion, then padding."""
    attention_mask: torch.Tensor
    completion_ids: torch.Tensor
    """[n, longest], like all below: the last columns of `input_ids`."""
    completion_mask: torch.Tensor
    logprobs: torch.Tensor
    raw_logprobs: torch.Tensor
    tempered_logprobs: torch.Tensor
    versions: torch.Tensor
    """-1 in the padding."""
    _: KW_ONLY
    temperature: float | None = None
    """None in a batch that was put together from bare tensors."""
    dtype: str | None = None
    kv_dtype: str | None = None
    auto_dtype: bool = False

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._keys():
            raise KeyError(name)
        tensor: torch.Tensor = getattr(self, name)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys())

    def __len__(self) -> int:
        return len(self._keys())

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """A copy on `device`, with the same temperature and types."""
        moved = {name: t.to(device=device, non_blocking=non_blocking) for name, t in self.items()}
        return replace(self, **moved)  # type: ignore[arg-type]

    def _keys(self) -> list[str]:
        return [item.name for item in fields(self) if item.init and not item.kw_only]


NO_EPISODE_INPUT = (
    "an episode has no input_ids: its workers also saw each other and inserted text, so no "
    "sequence of ids gives their log-probabilities. Score it with "
    "rollout_engine.training.episode_logprobs(model, episode)"
)


@dataclass(frozen=True, eq=False)
class EpisodeTensors(GroupTensors):
    """An episode's workers as tensors. It lacks `input_ids`, since no model could use them."""

    input_ids: torch.Tensor = field(init=False, repr=False)

    def __getattr__(self, name: str) -> NoReturn:
        lacking = f"{type(self).__name__!r} object has no attribute {name!r}"
        raise AttributeError(NO_EPISODE_INPUT if name == "input_ids" else lacking)

    def __getitem__(self, name: str) -> torch.Tensor:
        if name == "input_ids":
            raise KeyError(NO_EPISODE_INPUT)
        return super().__getitem__(name)


@dataclass(kw_only=True)
class Group:
    """The rollouts of one prompt."""

    prompt_ids: list[int]
    seed: int
    rollouts: list[Rollout]
    prefix_ids: list[int] = field(default_factory=list)
    """The `prefix` that the rollouts went on from. They do not repeat it."""
    pad_token_id: int = 0
    ticket: int | None = field(default=None, compare=False)
    """What `submit` returned, if the group came from it."""
    data: Any = field(default=None, compare=False)
    """The caller's own, from `collect(data=...)`."""
    temperature: float | None = field(default=None, compare=False)
    """None, like the types, in a group that no engine made."""
    dtype: str | None = field(default=None, compare=False)
    """The type of the engine's weights when the group ended. The next is its cache's."""
    kv_dtype: str | None = field(default=None, compare=False)
    auto_dtype: bool = field(default=False, compare=False)
    """Whether the engine chose `dtype` itself, which leaves wider norms and biases unrounded."""

    def __len__(self) -> int:
        return len(self.rollouts)

    def __iter__(self) -> Iterator[Rollout]:
        return iter(self.rollouts)

    @overload
    def __getitem__(self, index: int) -> Rollout: ...
    @overload
    def __getitem__(self, index: slice) -> list[Rollout]: ...
    def __getitem__(self, index: int | slice) -> Rollout | list[Rollout]:
        return self.rollouts[index]

    def survivors(self) -> Group:
        """A copy without the pruned rollouts."""
        return replace(self, rollouts=[r for r in self if r.finish_reason != "pruned"])

    def to_tensors(self) -> GroupTensors:
        """Pads on the right. Masks come from lengths, so an end token equal to the pad counts."""
        import torch

        parts = self._tensors_and_settings()
        ids = parts["completion_ids"]
        context = ids.new_tensor(self.prompt_ids + self.prefix_ids).expand(len(self), -1)
        return GroupTensors(torch.cat([context, ids], dim=1), **parts)

    def _tensors_and_settings(self) -> dict[str, Any]:
        """All of a batch but its `input_ids`."""
        import torch

        longest = max((len(rollout.token_ids) for rollout in self), default=0)

        def padded(rows: list[list[Any]], fill: float, dtype: torch.dtype) -> torch.Tensor:
            filled = [row + [fill] * (longest - len(row)) for row in rows]
            return torch.tensor(filled, dtype=dtype, device="cpu").reshape(len(rows), longest)

        mask = padded([[1] * len(r.token_ids) for r in self], 0, torch.int64)
        context = mask.new_ones(len(self), len(self.prompt_ids) + len(self.prefix_ids))
        return {
            "attention_mask": torch.cat([context, mask], dim=1),
            "completion_ids": padded([r.token_ids for r in self], self.pad_token_id, torch.int64),
            "completion_mask": mask,
            "logprobs": padded([r.logprobs for r in self], 0.0, torch.float32),
            "raw_logprobs": padded([r.raw_logprobs for r in self], 0.0, torch.float32),
            "tempered_logprobs": padded([r.tempered_logprobs for r in self], 0.0, torch.float32),
            "versions": padded([r.versions for r in self], -1, torch.int64),
            "temperature": self.temperature,
            "dtype": self.dtype,
            "kv_dtype": self.kv_dtype,
            "auto_dtype": self.auto_dtype,
        }


COMMON = 0
"""The block of an episode that holds its prompt, and then its finished steps."""


@dataclass(frozen=True, slots=True)
class Write:
    """Tokens that go to the end of a block."""

    block: int
    tokens: tuple[int, ...]
    view: tuple[int, ...]
    """The blocks that stand before it, in order, as they are at the end of the pass."""
    draws: tuple[int, ...] = ()
    """The writers whose next token is drawn after its last: the workers, then the conclusion."""


@dataclass(frozen=True, slots=True)
class Pass:
    """Writes that see each other."""

    writes: tuple[Write, ...]
    merged: tuple[int, ...] = ()
    """The blocks whose tokens first move to the end of the common block."""


@dataclass(kw_only=True)
class Episode(Group):
    """One Hogwild! episode. Its rollouts are the workers, without the text that was inserted."""

    answer: str | None
    """What `answer_pattern` found, in a worker's step or in the conclusion."""
    conclusion: Rollout | None
    """The greedy tokens after `answer_suffix`, if no worker had given an answer."""
    passes: list[Pass] = field(repr=False)
    """Who saw what, which is all that a trainer needs to score it."""

    def to_tensors(self) -> EpisodeTensors:
        """The workers' tokens, masks and log-probabilities, without `input_ids`."""
        return EpisodeTensors(**self._tensors_and_settings())


class Collected(list[Group]):
    """The groups that `collect` or `drain` returns."""

    set_aside: list[Group]
    """Those that the filter refused. They are no longer pending either."""


@dataclass(frozen=True)
class Progress:
    """How far a call has come. Its `progress` callback gets one after every step."""

    finished_rollouts: int
    total_rollouts: int
    generated_tokens: int


@dataclass
class Stats:
    """Running totals since the engine was made."""

    forward_steps: int = 0
    prefill_tokens: int = 0
    """Computed, not served from the cache. Includes what is computed again after preemption,
    an update or sleep, and what is scored."""
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    kv_tokens_in_use: int = 0
    """Now, not a total: the size of the pages that live sequences hold."""
    running_sequences: int = 0
    """Now, like the next."""
    waiting_sequences: int = 0
    cached_tokens: int = 0
    """Found in the prefix cache, and so not computed."""
    scored_tokens: int = 0
    weight_updates: int = 0
    verifications: int = 0
    """Drafts. Each gives one token more than it had accepted."""
    swapped_tokens: int = 0
    """Brought back from the swap space, and so not computed again."""
    pruned_rollouts: int = 0
    restarted_groups: int = 0
    """Carried groups that were started again, as they had become too stale."""
    moved_rollouts: int = 0
    """From a busy replica of a pool to an idle one."""
