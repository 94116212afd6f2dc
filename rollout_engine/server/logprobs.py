"""Which of a token's log-probabilities a client gets, and OpenAI's and vLLM's layouts of them."""

import math
from itertools import accumulate, islice
from typing import Any, NamedTuple

from rollout_engine.config import SamplingParams
from rollout_engine.outputs import Rollout, StreamEvent
from rollout_engine.server.token_names import TokenNames

IMPOSSIBLE = -9999.0  # OpenAI's and vLLM's stand-in for minus infinity, which JSON lacks


class Scored(NamedTuple):
    """Tokens, each with its log-probability and with the likeliest ids at its position."""

    token_ids: list[int]
    logprobs: list[float]
    tops: list[dict[int, float]]

    @classmethod
    def sampled(cls, tokens: Rollout | StreamEvent, params: SamplingParams, mode: str) -> "Scored":
        tops = tokens.top_logprobs or [{}] * len(tokens.token_ids)
        if tokens.top_logprobs and mode != "raw_logprobs" and params.temperature not in (0, 1):
            tops = _tempered_tops(tokens, tops, params.temperature)
        return cls(tokens.token_ids, chosen_logprobs(tokens, params, mode), tops)

    def likeliest(self, count: int) -> "Scored":
        return self._replace(tops=[dict(islice(top.items(), count)) for top in self.tops])


def chosen_logprobs(
    tokens: Rollout | StreamEvent, params: SamplingParams, mode: str
) -> list[float]:
    """A greedy token was certain, which tells nobody anything, so it gets its raw one."""
    if mode == "raw_logprobs" or params.temperature == 0:
        return finite(tokens.raw_logprobs)
    return finite(tokens.tempered_logprobs if mode == "tempered_logprobs" else tokens.logprobs)


def finite(logprobs: list[float]) -> list[float]:
    return logprobs if math.isfinite(sum(logprobs)) else list(map(_finite, logprobs))


class LogprobLayouts:
    """Where a token is among the likeliest, it has the same value there as in its own entry."""

    def __init__(self, names: TokenNames, as_ids: bool) -> None:
        self._names, self._as_ids = names, as_ids

    def completion(self, scored: Scored, offset: int = 0) -> dict[str, list[Any]]:
        """`offset` counts the characters of earlier tokens."""
        names = list(map(self._names.__getitem__, scored.token_ids))
        return {
            "tokens": [name.id_text if self._as_ids else name.text for name in names],
            "token_logprobs": scored.logprobs,
            "top_logprobs": list(map(self._by_text, *scored)),
            "text_offset": [*accumulate((n.characters for n in names), initial=offset)][:-1],
        }

    def echoed(self, prompt: list[int], scored: Scored) -> dict[str, list[Any]]:
        """`scored` starts at the prompt's second token, since nothing predicts its first."""
        first = self._names[prompt[0]]
        own = {"tokens": self._text(prompt[0]), "text_offset": 0}
        rest = self.completion(scored, first.characters)
        return {field: [own.get(field), *values] for field, values in rest.items()}

    def characters(self, token_ids: list[int]) -> int:
        return sum(self._names[token].characters for token in token_ids)

    def chat(self, scored: Scored) -> dict[str, Any]:
        content = []
        for token, logprob, top in zip(*scored, strict=True):
            likeliest = [self._entry(i, logprob if i == token else v) for i, v in top.items()]
            content.append(self._entry(token, logprob) | {"top_logprobs": likeliest})
        return {"content": content, "refusal": None}

    def prompt(self, scored: Scored) -> list[Any]:
        """vLLM's `prompt_logprobs`. A token that is not among the k likeliest has rank k + 1."""
        positions: list[Any] = [None]
        for token, logprob, top in zip(*scored, strict=True):
            ranked = enumerate((top | {token: logprob}).items(), 1)
            positions.append(
                {
                    str(i): {"logprob": _finite(v), "rank": rank, "decoded_token": self._text(i)}
                    for rank, (i, v) in ranked
                }
            )
        return positions

    def _text(self, token: int) -> str:
        return self._names[token].id_text if self._as_ids else self._names[token].text

    def _by_text(self, token: int, logprob: float, top: dict[int, float]) -> dict[str, float]:
        """Of two tokens with one text, the likelier stays."""
        by_text: dict[str, float] = {}
        for other, value in (top | {token: logprob}).items():
            by_text.setdefault(self._text(other), _finite(value))
        return by_text

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        utf8 = self._names[token].utf8
        return {"token": self._text(token), "logprob": _finite(logprob), "bytes": utf8}


def _tempered_tops(
    tokens: Rollout | StreamEvent, tops: list[dict[int, float]], temperature: float
) -> list[dict[int, float]]:
    """The temperature divides each raw one's distance from the sampled token's."""
    return [
        {i: min(tempered + (value - raw) / temperature, 0.0) for i, value in top.items()}
        for top, raw, tempered in zip(
            tops, tokens.raw_logprobs, tokens.tempered_logprobs, strict=True
        )
    ]


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else IMPOSSIBLE
