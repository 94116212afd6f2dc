"""How single tokens are shown beside their log-probabilities."""

import re
from typing import Any, NamedTuple

from rollout_engine.tokenization.detokenizer import INCOMPLETE

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE writes the printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - {*_PRINTABLE}))
}


class TokenName(NamedTuple):
    text: str
    """As OpenAI has it, a token that is not whole characters reads like `bytes:\\xe2\\x80`."""
    id_text: str
    utf8: list[int]
    characters: int
    """Those that begin in it."""


class TokenNames(dict[int, TokenName]):
    """By id. Each is worked out when it is first needed."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, token: int) -> TokenName:
        data, id_text = self._bytes_of(token), f"token_id:{token}"
        try:
            text = data.decode() or id_text
        except UnicodeDecodeError:
            text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        characters = sum(byte & 0xC0 != 0x80 for byte in data)
        name = self[token] = TokenName(text, id_text, list(data), characters)
        return name

    def _bytes_of(self, token: int) -> bytes:
        piece = None if self._tokenizer is None else self._tokenizer.convert_ids_to_tokens(token)
        if not piece:  # a row of a padded embedding
            return b""
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        # SentencePiece drops the space of the first token, so this one comes second.
        to_text = self._tokenizer.convert_tokens_to_string
        text: str = to_text(["a", piece])[len(to_text(["a"])) :]
        if INCOMPLETE in text and all(character in _BYTE_OF_CHARACTER for character in piece):
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        return text.encode()
