"""A model's ids and, if it has one, its tokenizer."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from rollout_engine.arrays import Ints
from rollout_engine.errors import ArgumentError
from rollout_engine.vision.processor import MediaProcessor
from rollout_engine.weights.checkpoint import Checkpoint


@dataclass(frozen=True, eq=False)
class Vocabulary:
    size: int
    tokenizer: Any
    eos_ids: frozenset[int]
    pad_id: int
    unknown_ids: Ints  # rows of a padded embedding that the tokenizer has no token for
    special_ids: dict[str, int]  # of the tokens that decoding leaves out
    model_type: str = ""  # by which transformers knows the format of a reply
    warnings_given: set[str] = field(default_factory=set)  # those that an engine gives only once
    media: MediaProcessor | None = None  # if the engine runs a tower

    def __getstate__(self) -> dict[str, Any]:
        """A pool's replicas get their prompts encoded."""
        return vars(self) | {"media": None}

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Vocabulary":
        size, tokenizer = checkpoint.config.vocab_size, checkpoint.tokenizer
        eos_ids = checkpoint.special_ids("eos_token_id")
        unknown, special, vision = np.zeros(0), {}, checkpoint.vision
        if tokenizer is not None:
            # A chat model's config often keeps the end token of its base model.
            if (own := tokenizer.eos_token_id) is not None and own < size:
                eos_ids = [*eos_ids, own]
            unknown = np.setdiff1d(np.arange(size), [*tokenizer.get_vocab().values(), *eos_ids])
            added = tokenizer.added_tokens_decoder.items()
            special = {token.content: id for id, token in added if token.special and id < size}
        return cls(
            size=size,
            tokenizer=tokenizer,
            eos_ids=frozenset(eos_ids),
            pad_id=[*checkpoint.special_ids("pad_token_id"), *eos_ids, 0][0],
            unknown_ids=unknown.astype(np.int32),
            special_ids=special,
            model_type=checkpoint.config.model_type,
            media=MediaProcessor(vision, checkpoint.load_processor) if vision else None,
        )

    @cached_property
    def silent_ids(self) -> frozenset[int]:
        return frozenset(self.special_ids.values())

    def require_media(self) -> MediaProcessor:
        if self.media is None:
            raise ArgumentError(
                "this engine takes no image or video: its model has no vision tower that the "
                "engine can run, or language_model_only is set"
            )
        return self.media

    def forget_pictures(self) -> None:
        if self.media:
            self.media.clear()

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))
