"""Joins a conversation's turns and the ids between them into one rollout."""

from dataclasses import replace
from typing import Any

import numpy as np

from rollout_engine.media import PromptMedia
from rollout_engine.outputs import (
    Conversation,
    ConversationFinishReason,
    Rollout,
    Turn,
    empty_rollout,
)
from rollout_engine.sampling.mask import SamplingMask

# Each list of a rollout, with its entry for a token that the model did not sample.
_FILLERS = {"logprobs": 0.0, "raw_logprobs": 0.0, "tempered_logprobs": 0.0, "versions": -1}


class Transcript:
    """`details` are the names of the TOKEN_DETAILS that its turns have."""

    def __init__(self, index: int, details: tuple[str, ...]) -> None:
        self.turns: list[Turn] = []
        self._loss_mask: list[int] = []
        self._whole = replace(
            empty_rollout(index, "aborted"),
            top_logprobs=[] if "top_logprobs" in details else None,
            sampling_mask=SamplingMask([]) if "sampling_mask" in details else None,
            entropies=[] if "entropy" in details else None,
        )

    def add(self, inserted: list[int], turn: Rollout) -> None:
        whole, count = self._whole, len(inserted)
        whole.token_ids += inserted + turn.token_ids
        self._loss_mask += [0] * count + [1] * len(turn.token_ids)
        end = len(whole.token_ids)
        self.turns.append(Turn(end - len(turn.token_ids), end, turn.finish_reason))
        for name, filler in _FILLERS.items():
            getattr(whole, name).extend([filler] * count + getattr(turn, name))
        if whole.top_logprobs is not None and turn.top_logprobs:
            whole.top_logprobs += [{} for _ in inserted] + turn.top_logprobs
        if whole.entropies is not None and turn.entropies:
            whole.entropies += [0.0] * count + turn.entropies
        if whole.sampling_mask is not None and turn.sampling_mask:
            # An inserted token was the only choice, which agrees with its log-probability of 0.
            runs = np.array(inserted, np.int32).reshape(-1, 1) + np.array([0, 1], np.int32)
            whole.sampling_mask += SamplingMask(runs) + turn.sampling_mask
        whole.text = turn.text
        whole.routed_experts = turn.routed_experts  # they cover the turn's prompt too

    def conversation(
        self,
        messages: list[dict[str, Any]],
        finish_reason: ConversationFinishReason,
        error: BaseException | None,
        media: PromptMedia | None,
    ) -> Conversation:
        fields: dict[str, Any] = vars(self._whole) | {"finish_reason": finish_reason}
        return Conversation(
            **fields,
            messages=messages,
            loss_mask=self._loss_mask,
            turns=self.turns,
            error=error,
            media=media,
        )
