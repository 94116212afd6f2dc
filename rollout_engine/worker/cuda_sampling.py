"""The second half of a step on a GPU: the model's head, and the sampler."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout_engine.arrays import Ints
from rollout_engine.config import MAX_TOP_LOGPROBS
from rollout_engine.kernels.cuda.bitmask_upload import BitmaskUpload
from rollout_engine.kernels.cuda.draws import RESULT_WORDS, PackedDraws, pack_banned, unpack_results
from rollout_engine.kernels.cuda.sampler import Sampler, warm_up
from rollout_engine.kernels.cuda.target import Step, Target
from rollout_engine.kernels.cuda.upload import Upload
from rollout_engine.models.decoder import Decoder
from rollout_engine.sampling.bitmask import bitmask_words
from rollout_engine.sampling.metadata import DRAW, Samples, SamplingMetadata, SeenTokens
from rollout_engine.worker.cuda_graphs import GraphCache, bucket, buckets

LOGIT_ROWS = 256  # at a time. From here on the head is bound by arithmetic, so more gain nothing
_GRAPH_DRAWS = 1024
_DRAW_WORDS = 1 << 20  # ample, since the graphs are captured again if the buffer grows
_WHOLE_BIASES = 4  # it has room for so many biases of the whole vocabulary too


class _Launches(Enum):
    """The sampler's kernels that a graph holds. Each also serves the draws of those before it.

    All of them read bitmasks and compute entropies.
    """

    PLAIN = auto()
    TRUNCATING = auto()
    EDITING = auto()


class SamplingRunner:
    """`graph_hidden` is where the graphs of forward passes leave their results.

    It is None if nothing may be captured. Tensor-parallel ranks would have to capture together,
    but only the first of them sees the draws.
    """

    def __init__(
        self,
        model: Decoder,
        target: Target,
        always_banned: Ints,
        most_rows: int,
        graph_hidden: Tensor | None,
    ) -> None:
        self._model, self._target = model, target
        self._always_banned = pack_banned(always_banned)
        self._most_rows, self._graph_hidden = most_rows, graph_hidden
        self._graph_draws = 0 if graph_hidden is None else min(most_rows, _GRAPH_DRAWS)
        vocabulary = model.spec.vocab_size
        self._upload, self._graphs = Upload(target, _upload_words(vocabulary)), GraphCache(target)
        self._bitmasks = BitmaskUpload(target, vocabulary, min(most_rows, _GRAPH_DRAWS))
        self.last_tokens = target.empty((most_rows,), torch.int32).zero_()
        """The last step's draws, from which a step that was planned ahead takes its tokens."""

    def submit(
        self, hidden: Tensor, in_graph: bool, rows: Ints, metadata: SamplingMetadata
    ) -> Callable[[Samples], None]:
        """Draws from these rows of `hidden`. The result reads the draws once the device is done."""
        packed = PackedDraws.of(metadata, self._always_banned)
        details = metadata.most_top_logprobs or metadata.asks_for_masks
        bitmasks = self._bitmasks.send(packed.bitmasks)
        fits = 0 < len(rows) <= self._graph_draws and bitmasks is self._bitmasks.buffer
        if in_graph and fits and not details:
            results = to_host(self._replay(rows, packed))[: len(rows)]
            return partial(unpack_results, results, packed.rows)
        draws, lists, _ = packed.arrays
        sent = self._upload.send([rows, draws, lists])
        sampler = self._launch(hidden, packed, sent, bitmasks)
        return partial(sampler.unpack, to_host(sampler.results))

    def warm_up(self, hidden: Tensor) -> None:
        """Compiles every kernel and captures every graph."""
        for size in buckets(max(self._graph_draws, min(self._most_rows, LOGIT_ROWS))):
            rows = np.zeros(size, np.int32)
            for launches in reversed(_Launches) if self._graph_draws else ():
                self._replay(rows, self._example(size, launches))
                self._target.wait()
            if not self._graph_draws:
                self._model.logits(
                    hidden.index_select(0, hidden.new_zeros(size, dtype=torch.int32))
                )
        warm_up(self._target, self._model.spec.vocab_size, self._always_banned)

    def _launch(
        self, hidden: Tensor, packed: PackedDraws, sent: Sequence[Tensor], bitmasks: Tensor
    ) -> Sampler:
        target, (rows, draws, lists) = self._target, sent
        sampler = Sampler(target, packed, draws, lists, bitmasks)
        for start in range(0, len(rows), LOGIT_ROWS):
            part = slice(start, start + LOGIT_ROWS)
            selected = target.empty((len(rows[part]), hidden.shape[1]), hidden.dtype)
            target.submit(partial(torch.index_select, hidden, 0, rows[part], out=selected))
            logits = self._model.logits(selected)
            if len(packed.rows):  # of tensor-parallel ranks, only the first draws
                sampler.draw(logits, part)
            del logits  # or two parts would be held at once
        tokens = sampler.results[: self._most_rows, 0]  # running sequences' draws come first
        target.submit(partial(torch.clamp, tokens, min=0, out=self.last_tokens[: len(tokens)]))
        return sampler

    def _replay(self, rows: Ints, packed: PackedDraws) -> Tensor:
        size, launches = bucket(len(rows)), _launches_for(packed)
        draws, lists, _ = packed.arrays
        if size > len(rows):  # the padding repeats the last draw, so it needs no other kernel
            places = np.arange(size)
            rows, draws = (
                rows.take(places, mode="clip"),
                packed.rows.take(places, mode="clip").view(np.int32),
            )
        starts, buffer = self._upload.copy([rows, draws, lists]), self._upload.buffer

        def make_step() -> Step:
            hidden, example = self._graph_hidden, self._example(size, launches)
            assert hidden is not None
            sent = buffer[:size], buffer[starts[1] : starts[1] + draws.size], buffer[starts[2] :]
            return lambda: self._launch(hidden, example, sent, self._bitmasks.buffer).results

        return self._graphs.run((size, launches), [buffer], make_step)

    def _example(self, size: int, launches: _Launches) -> PackedDraws:
        """Draws for which the sampler launches these kernels."""
        rows = np.zeros(size, DRAW)
        rows["top_p"] = 1 if launches is _Launches.PLAIN else 0.5
        rows["repetition_penalty"] = 2 if launches is _Launches.EDITING else 1
        rows["inverse_temperature"] = rows["prompt_length"] = 1
        seen = {0: SeenTokens.of(np.zeros(1, np.int32))}
        return PackedDraws.of(SamplingMetadata(rows, seen), self._always_banned)


def draw_bytes(vocabulary: int, most_rows: int) -> int:
    """A bound on a step's draws and their results on the device."""
    kept = min(most_rows, _GRAPH_DRAWS)
    bitmasks = kept + (most_rows if most_rows > kept else 0)
    results = most_rows * (RESULT_WORDS + 2 * MAX_TOP_LOGPROBS)
    return 4 * (_upload_words(vocabulary) + bitmasks * bitmask_words(vocabulary) + results)


def _upload_words(vocabulary: int) -> int:
    return _DRAW_WORDS + _WHOLE_BIASES * 2 * vocabulary


def _launches_for(packed: PackedDraws) -> _Launches:
    if packed.has_edits:
        return _Launches.EDITING
    rows, count = packed.rows, np.count_nonzero
    truncates = count(rows["top_k"]) or count(rows["min_p"]) or count(rows["top_p"] < 1)
    return _Launches.TRUNCATING if truncates else _Launches.PLAIN


def to_host(tensor: Tensor) -> NDArray[Any]:
    """A copy, whose values are there once the work that is queued so far has finished."""
    return tensor.to("cpu", non_blocking=True, copy=True).numpy()
