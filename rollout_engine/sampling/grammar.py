"""Grammars, which llguidance compiles and follows."""

import json
import os
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from rollout_engine.host import usable_cores
from rollout_engine.sampling.bitmask import Bitmask, bitmask_words
from rollout_engine.sampling.grammar_tokenizer import grammar_tokenizer

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

_CACHED_GRAMMARS = 256
_MOST_THREADS = 16
# The layout of `json.dumps`. With free whitespace, a model can write spaces without end.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Vocabulary(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def tokenizer(self) -> Any: ...


def json_schema_grammar(schema: str) -> str:
    """All grammars are written in llguidance's dialect of Lark."""
    tree = json.loads(schema)
    if isinstance(own_layout := tree.get("x-guidance", {}), dict):  # or llguidance refuses it
        tree["x-guidance"] = _JSON_LAYOUT | own_layout
    return f"start: %json {json.dumps(tree)}"


def regex_grammar(regex: str) -> str:
    from llguidance import regex_to_lark

    # Without `use_ascii`, a model may answer \d with a digit of any script.
    return f"start: /{regex_to_lark(regex, use_ascii='d')}/"


def choice_grammar(strings: Sequence[str]) -> str:
    # As one terminal, since the parser takes only some thousand alternatives.
    return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, strings))}"


def without_forcing(grammar: str) -> str:
    """Text that the grammar leaves no choice about may then be written with any tokens."""
    return f'%llguidance {{"no_forcing": true}}\n{grammar}'


class _Compiler:
    """For one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokenizer = grammar_tokenizer(vocabulary.tokenizer, vocabulary.size)
        self.compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)


# Kept apart from the vocabularies and the constraints, which both travel to a pool's replicas.
_compilers: WeakKeyDictionary[Vocabulary, _Compiler] = WeakKeyDictionary()


class Matcher:
    """Follows one completion through a grammar. The completion may only grow."""

    def __init__(self, vocabulary: Vocabulary, grammar: str) -> None:
        if vocabulary not in _compilers:
            _compilers[vocabulary] = _Compiler(vocabulary)
        compiler = _compilers[vocabulary]
        self.native = compiler.compiled(grammar).deep_copy()
        self.words = bitmask_words(compiler.tokenizer.vocab_size)
        self.eos_id: int = compiler.tokenizer.eos_token  # allowed where the text may end
        self._consumed = 0

    @property
    def error(self) -> str:
        """Empty unless the grammar is invalid, has refused a token, or has met a limit."""
        return self.native.get_error().replace("<non-verbose/>", "").strip()

    def advance(self, completion: list[int]) -> None:
        if self._consumed < len(completion):
            self.native.consume_tokens(completion[self._consumed :])
            self._consumed = len(completion)

    def forced_tokens(self, completion: list[int]) -> list[int]:
        """The next tokens, for as long as the grammar allows only one."""
        self.advance(completion)
        return self.native.compute_ff_tokens()


class Lookahead(NamedTuple):
    """Asks for the bitmask after a matcher's tokens, and for one after each token of a draft."""

    matcher: Matcher
    draft: list[int]


def compute_bitmasks(lookaheads: list[Lookahead]) -> Bitmask:
    """Their rows in turn, computed on several threads. Rows behind a refused guess allow all."""
    from llguidance import numpy as fill

    plain, drafting, rows = [], [], 0
    for matcher, draft in lookaheads:
        if draft:
            drafting.append((matcher.native, rows, draft))
        else:
            plain.append((matcher.native, rows))
        rows += 1 + len(draft)
    bitmasks = np.full((rows, lookaheads[0].matcher.words), -1, np.int32)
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

    return LLExecutor(min(usable_cores(), _MOST_THREADS))
