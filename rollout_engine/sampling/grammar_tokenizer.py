"""A tokenizer as llguidance needs it, in which a token stands for what it adds to the text."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_NO_TEXT = b"\xff"  # no UTF-8 text has this byte, so llguidance marks special tokens with it


class _TextTokens:
    """llguidance's own reading takes added tokens such as Qwen's `<think>` for special ones.

    It would then force such a token where a grammar spells it, and refuse it once it is sampled.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Any, size: int) -> None:
        from llguidance.hf import from_tokenizer

        plain = self._plain = from_tokenizer(tokenizer, max(size, len(tokenizer)), slices=[])
        self.eos_token_id = tokenizer.eos_token_id
        self.tokens = [plain.decode_bytes([token]) for token in range(size)]
        self._unusable: dict[int, str] = {}  # those that text spells but a rollout cannot have
        for token, added in tokenizer.added_tokens_decoder.items():
            if token < size:
                self.tokens[token] = _NO_TEXT * added.special + added.content.encode()
            if token >= size or added.special:
                self._unusable[token] = added.content

    def __call__(self, text: bytes) -> list[int]:
        tokens = []
        for token in self._plain.tokenize_bytes(text):
            if token in self._unusable:
                for character in self._unusable[token]:
                    tokens += self._plain.greedy_tokenize(character)
            else:
                tokens.append(token)
        return tokens


def grammar_tokenizer(tokenizer: Any, size: int) -> "LLTokenizer":
    """For a model with `size` ids. Making it takes a second or two."""
    from llguidance import LLTokenizer, TokenizerWrapper

    return LLTokenizer(TokenizerWrapper(_TextTokens(tokenizer, size)))
