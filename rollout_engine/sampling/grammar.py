"""Grammars, which llguidance compiles and follows."""

import os
import time
from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import count
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from rollout_engine.host import usable_cores
from rollout_engine.sampling.bitmask import Bitmask, bitmask_words
from rollout_engine.sampling.grammar_text import MAX_PROPERTIES
from rollout_engine.sampling.grammar_tokenizer import grammar_tokenizer

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 256
_MOST_THREADS = 16
_MATCHERS_IN_A_RUN = 8  # that share a lexer, as siblings are made one after another
_QUICK_COMPILATION_SECONDS = 0.02
# llguidance's limits on the work for one token, raised so that an object of MAX_PROPERTIES fits.
_PARSER_LIMITS: dict[str, Any] = {"max_items_in_row": 5 * MAX_PROPERTIES, "step_max_items": 500_000}


class Vocabulary(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def tokenizer(self) -> Any: ...


class _Compiled:
    """A grammar for one tokenizer. Any thread may use it.

    The copies of a matcher share its lexer, which remembers what it has worked out, and serves one
    thread at a time. So a grammar that compiles quickly gets up to one lexer for each thread.
    """

    def __init__(self, tokenizer: "LLTokenizer", grammar: str) -> None:
        self.tokenizer, self._grammar = tokenizer, grammar
        start = time.perf_counter()
        self._originals = {0: self.new_matcher()}
        quick = time.perf_counter() - start < _QUICK_COMPILATION_SECONDS
        self._lexers, self._copies = _thread_count() if quick else 1, count()

    def copied_matcher(self) -> "LLMatcher":
        lexer = next(self._copies) // _MATCHERS_IN_A_RUN % self._lexers
        if (original := self._originals.get(lexer)) is None:
            original = self._originals[lexer] = self.new_matcher()
        return original.deep_copy()

    def new_matcher(self) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False, **_PARSER_LIMITS)
        return LLMatcher(self.tokenizer, self._grammar, log_level=0, limits=limits)

    def forget_lexers(self) -> None:
        self._originals.clear()


# Kept apart from the vocabularies and the constraints, which both travel to a pool's replicas.
_compilers: WeakKeyDictionary[Vocabulary, Callable[[str], _Compiled]] = WeakKeyDictionary()


def _compiled(vocabulary: Vocabulary, grammar: str) -> _Compiled:
    if vocabulary not in _compilers:
        tokenizer = grammar_tokenizer(vocabulary.tokenizer, vocabulary.size)
        _compilers[vocabulary] = lru_cache(_CACHED_GRAMMARS)(partial(_Compiled, tokenizer))
    return _compilers[vocabulary](grammar)


class Matcher:
    """Follows one completion through a grammar. The completion may only grow."""

    def __init__(self, vocabulary: Vocabulary, grammar: str) -> None:
        self._compiled = _compiled(vocabulary, grammar)
        self.native = self._compiled.copied_matcher()
        self.words = bitmask_words(vocabulary.size)
        self.eos_id: int = self._compiled.tokenizer.eos_token  # allowed where the text may end
        self._consumed = 0

    @property
    def error(self) -> str:
        """Empty unless the grammar is invalid, has refused a token, or has met a limit."""
        return self.native.get_error().replace("<non-verbose/>", "").strip()

    def start_over(self) -> None:
        """With a lexer of its own, since other completions may have filled the shared one."""
        self._compiled.forget_lexers()
        self.native, self._consumed = self._compiled.new_matcher(), 0

    def advance(self, completion: list[int]) -> None:
        if self._consumed < len(completion):
            self.native.consume_tokens(completion[self._consumed :])
            self._consumed = len(completion)

    def forced_tokens(self, completion: list[int]) -> list[int]:
        """The next tokens, for as long as the grammar allows only one."""
        self.advance(completion)
        return self.native.compute_ff_tokens()


def compute_bitmasks(lookaheads: list[tuple[Matcher, list[int]]]) -> Bitmask:
    """For each matcher, a row after its tokens, and one after each token of its draft.

    They are computed on several threads. Rows behind a refused guess allow all.
    """
    from llguidance import numpy as fill

    plain, drafting, rows = [], [], 0
    for matcher, draft in lookaheads:
        if draft:
            drafting.append((matcher.native, rows, draft))
        else:
            plain.append((matcher.native, rows))
        rows += 1 + len(draft)
    bitmasks = np.full((rows, lookaheads[0][0].words), -1, np.int32)
    threads = _threads(os.getpid())
    if plain:
        fill.fill_next_token_bitmask_par(threads, plain, bitmasks)
    if drafting:
        fill.fill_next_token_bitmask_par_with_draft_tokens(threads, drafting, bitmasks)
    return bitmasks.view(np.uint32)


@cache
def _threads(process_id: int) -> "LLExecutor":
    """A forked child lacks its parent's threads, so each process has its own."""
    from llguidance import LLExecutor

    return LLExecutor(_thread_count())


@cache
def _thread_count() -> int:
    return min(usable_cores(), _MOST_THREADS)
