"""The rows of a batch of TRL's, as the groups that the engines sample."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from xxhash import xxh3_64

from rollout_engine.adapters.noise import digest
from rollout_engine.errors import about_prompt
from rollout_engine.vision.decoding import Decoded, decode


@dataclass(frozen=True)
class TrlPrompt:
    """Pictures of one size have the same placeholders, so the ids do not tell two prompts apart."""

    ids: list[int]
    picture_hashes: list[int]
    pictures: list[Decoded] = field(default_factory=list, compare=False)

    @property
    def key(self) -> int:
        """The same in every process and every epoch."""
        return digest([*self.ids, *self.picture_hashes])

    def without_pixels(self) -> "TrlPrompt":
        return TrlPrompt(self.ids, self.picture_hashes)

    def for_the_engine(self) -> Any:
        return {"input_ids": self.ids, "images": self.pictures} if self.pictures else self.ids


class WantedGroup(NamedTuple):
    prompt: TrlPrompt
    n: int


Wanted = dict[int, WantedGroup]  # by the row of the batch at which each starts


def read_prompts(ids: list[list[int]], images: list[Any] | None) -> list[TrlPrompt]:
    """TRL has a copy of the pictures for each row. Here siblings share theirs."""
    prompts: list[TrlPrompt] = []
    for row, (own_ids, given) in enumerate(zip(ids, images or [None] * len(ids), strict=True)):
        with about_prompt(row):
            pictures = [decode("image", each, f"image {i}") for i, each in enumerate(given or ())]
        prompt = TrlPrompt(own_ids, list(map(_hash, pictures)), pictures)
        prompts.append(prompts[-1] if prompts[-1:] == [prompt] else prompt)
    return prompts


def in_groups(prompts: list[TrlPrompt], size: int) -> Wanted:
    wanted, start = {}, 0
    for _, copies in groupby(prompts):
        end = start + len(list(copies))
        for row in range(start, end, size):
            wanted[row] = WantedGroup(prompts[row], min(size, end - row))
        start = end
    return wanted


def _hash(picture: Decoded) -> int:
    hashed = xxh3_64(repr(picture.pixels.shape).encode())
    hashed.update(picture.pixels.data)
    return hashed.intdigest()
