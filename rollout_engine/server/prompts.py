"""A request's prompts, from what the client sent to what the engine takes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from rollout_engine.media import PromptMedia
from rollout_engine.server.data_urls import files_in
from rollout_engine.server.errors import ApiError, queue_full
from rollout_engine.server.media_fields import SentItem, SentMedia
from rollout_engine.server.settings import ServerSettings
from rollout_engine.tokenization.prompts import PromptEncoder
from rollout_engine.tokenization.vocabulary import Vocabulary
from rollout_engine.vision.decoding import KINDS, Decoded, decode


@dataclass(frozen=True)
class ServedPrompt:
    """It is checked and tokenised, so the engine's thread has nothing slow left to do."""

    ids: list[int]
    media: PromptMedia | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def for_engine(self, end: int | None = None) -> Any:
        return {"input_ids": self.ids[:end], "media": self.media}


class RequestEncoder:
    """For the prompts of one request. It blocks, so it belongs on a thread."""

    def __init__(self, vocabulary: Vocabulary, context: int, settings: ServerSettings) -> None:
        defaults = {"mm_processor_kwargs": settings.mm_processor_kwargs}
        self.library = PromptEncoder(vocabulary, context, defaults)
        self._vocabulary, self._most_pixels = vocabulary, settings.max_queued_pixels
        self._decoded: dict[tuple[str, str], Decoded] = {}  # a batch often repeats a picture
        self._pixels = 0

    def encode(self, prompt: Any, sent: SentMedia) -> ServedPrompt:
        if sent.items:
            self._vocabulary.require_media()
            if not isinstance(prompt, Mapping):
                prompt = {"prompt" if isinstance(prompt, str) else "input_ids": prompt}
            prompt = {**prompt, "mm_processor_kwargs": sent.processor_settings}
            for kind in KINDS:
                own = [item for item in sent.items if item.kind == kind]
                prompt[f"{kind}s"] = [self._decode(item, sent) for item in own]
        ids, media = self.library.encode_with_media(prompt)
        return ServedPrompt(ids.tolist(), media)

    def _decode(self, item: SentItem, sent: SentMedia) -> Decoded:
        kind, url, name = item
        if (kind, url) not in self._decoded:
            files = files_in(name, url, kind)
            source = files[0] if kind == "image" else (files, sent.metadata_for(len(files)))
            self._decoded[kind, url] = decode(kind, source, name)
            self._pixels += self._decoded[kind, url].pixel_count
            if self._pixels > self._most_pixels:  # a small file can unpack to a huge picture
                limit = f"the limit of {self._most_pixels:,} pixels (max_queued_pixels)"
                raise ApiError(413, f"the request's images and videos exceed {limit}", name)
        return self._decoded[kind, url]


class QueuedPixels:
    """Bounds the decoded pictures of all requests. Equal ones share memory, and count once."""

    def __init__(self, limit: int) -> None:
        self._limit, self._total = limit, 0
        self._holders: Counter[bytes] = Counter()

    @contextmanager
    def holding(self, prompts: Sequence[ServedPrompt]) -> Iterator[None]:
        items = (item for prompt in prompts if prompt.media for item in prompt.media.items)
        sizes = {item.digest: item.content.pixel_count for item in items}
        added = sum(size for digest, size in sizes.items() if digest not in self._holders)
        if self._total + added > self._limit:
            raise queue_full(f"{self._limit:,} pixels of images and videos (max_queued_pixels)")
        self._total += added
        self._holders.update(sizes.keys())
        try:
            yield
        finally:
            for digest, size in sizes.items():
                self._holders[digest] -= 1
                if not self._holders[digest]:
                    del self._holders[digest]
                    self._total -= size
