"""Finds the full pages that already hold the start of a sequence."""

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_DIGEST_BYTES = 16


class Chain(NamedTuple):
    """How far a sequence is known to the index: a number of pages, and a digest of their tokens."""

    pages: int = 0
    digest: bytes = b""
    era: int = 0


class PrefixIndex:
    """Maps the digest of all tokens up to the end of a page to that page.

    Kernels are batch-invariant, so equal tokens mean equal bits, whoever computed them. That holds
    for one set of weights, so every chain starts from a root that stands for them.
    """

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._era = 0
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._digest_of

    def start_era(self) -> None:
        """No match will find an earlier page, nor one that an earlier chain publishes later."""
        self._era += 1

    def match(self, tokens: NDArray[np.int32], era: int | None = None) -> tuple[list[int], Chain]:
        """In the current era, unless the sequence brings pages of an earlier one."""
        pages: list[int] = []
        era = self._era if era is None else era
        chain = Chain(0, era.to_bytes(_DIGEST_BYTES, "little"), era)
        while (chain.pages + 1) * self._page_size <= len(tokens):
            longer = self._extend(chain, tokens)
            if longer.digest not in self._page_of:
                break
            pages.append(self._page_of[longer.digest])
            chain = longer
        return pages, chain

    def publish(self, chain: Chain, tokens: NDArray[np.int32], pages: NDArray[np.int32]) -> Chain:
        """Adds the full pages of `tokens` that lie beyond `chain`."""
        for page in pages[chain.pages : len(tokens) // self._page_size].tolist():
            chain = self._extend(chain, tokens)
            if chain.digest not in self._page_of:
                self._page_of[chain.digest] = page
                self._digest_of[page] = chain.digest
        return chain

    def digests(self, pages: list[int]) -> dict[int, bytes]:
        """Of those that are in the index."""
        return {page: self._digest_of[page] for page in pages if page in self._digest_of}

    def forget(self, page: int) -> bytes:
        """Returns its digest."""
        digest = self._digest_of.pop(page)
        del self._page_of[digest]
        return digest

    def _extend(self, chain: Chain, tokens: NDArray[np.int32]) -> Chain:
        start = chain.pages * self._page_size
        content = chain.digest + tokens[start : start + self._page_size].tobytes()
        digest = hashlib.blake2b(content, digest_size=_DIGEST_BYTES).digest()
        return Chain(chain.pages + 1, digest, chain.era)
