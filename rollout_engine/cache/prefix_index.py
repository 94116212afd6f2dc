"""Finds the full pages that already hold the start of a sequence."""

import hashlib
from typing import NamedTuple

from rollout_engine.arrays import CacheKeys, Ints
from rollout_engine.cache.kinds import CacheKind

_DIGEST_BYTES = 16


class PrefixHash(NamedTuple):
    """How far a sequence is known to the index: a number of pages, and a digest of their tokens."""

    pages: int = 0
    digest: bytes = b""
    era: int = 0


class PrefixIndex:
    """Maps the digest of all tokens up to the end of a page to that page.

    Kernels are batch-invariant, so equal tokens mean equal bits, whoever computed them. That holds
    for one set of weights, so every hash starts from a root that stands for them.
    """

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self.era = 0
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._digest_of

    def start_era(self) -> None:
        """No match will find an earlier page, nor one that an earlier sequence publishes later."""
        self.era += 1

    def match(
        self, tokens: CacheKeys, kind: CacheKind, era: int | None = None
    ) -> tuple[list[int], PrefixHash]:
        """The longest start of `tokens` that need not be computed, and the pages still read there.

        It looks in the current era, unless the sequence brings pages of an earlier one.
        """
        era = self.era if era is None else era
        best = prefix = PrefixHash(0, era.to_bytes(_DIGEST_BYTES, "little"), era)
        pages: list[int] = []
        first_cached = 0  # of the run of cached pages that ends at `prefix`
        while (prefix.pages + 1) * self._page_size <= len(tokens):
            if first_cached > kind.first_needed_page(len(tokens)):
                break
            prefix = self._extend(prefix, tokens)
            pages.append(self._page_of.get(prefix.digest, -1))
            if pages[-1] < 0:
                first_cached = prefix.pages
            elif first_cached <= kind.first_needed_page(prefix.pages * self._page_size):
                best = prefix
        return pages[kind.first_needed_page(best.pages * self._page_size) : best.pages], best

    def publish(self, prefix: PrefixHash, tokens: CacheKeys, pages: Ints) -> PrefixHash:
        """Adds the full pages of `tokens` that lie beyond `prefix`."""
        for page in pages[prefix.pages : len(tokens) // self._page_size].tolist():
            prefix = self._extend(prefix, tokens)
            if prefix.digest not in self._page_of:
                self._page_of[prefix.digest] = page
                self._digest_of[page] = prefix.digest
        return prefix

    def digests(self, pages: list[int]) -> dict[int, bytes]:
        """Of those that are in the index."""
        return {page: self._digest_of[page] for page in pages if page in self._digest_of}

    def forget(self, page: int) -> bytes:
        """Returns its digest."""
        digest = self._digest_of.pop(page)
        del self._page_of[digest]
        return digest

    def _extend(self, prefix: PrefixHash, tokens: CacheKeys) -> PrefixHash:
        start = prefix.pages * self._page_size
        content = prefix.digest + tokens[start : start + self._page_size].tobytes()
        digest = hashlib.blake2b(content, digest_size=_DIGEST_BYTES).digest()
        return PrefixHash(prefix.pages + 1, digest, prefix.era)
