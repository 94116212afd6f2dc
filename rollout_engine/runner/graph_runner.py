"""From a plan to samples on a GPU: a graph for each size of step, and one wait."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from rollout_engine.config import EngineConfig
from rollout_engine.kernels.cuda.attention import DevicePlan
from rollout_engine.kernels.cuda.cache import CudaCache
from rollout_engine.kernels.cuda.draws import PackedDraws
from rollout_engine.kernels.cuda.flashinfer_attention import Levels
from rollout_engine.kernels.cuda.pages import copy_pages
from rollout_engine.kernels.cuda.sampler import Sampler, warm_up
from rollout_engine.kernels.cuda.swap import Swapper
from rollout_engine.kernels.cuda.target import Step, Target
from rollout_engine.kernels.cuda.upload import Upload
from rollout_engine.kernels.layout import SEGMENT, Ints, Layout
from rollout_engine.kernels.protocol import Kernels
from rollout_engine.kernels.sampling import Samples
from rollout_engine.models.decoder import Decoder
from rollout_engine.profiling import phase
from rollout_engine.scheduling.limits import Limits
from rollout_engine.scheduling.plan import StepPlan

LOGIT_ROWS = 256  # at a time. From here on the head is bound by arithmetic, so more gain nothing
GRAPH_ROWS = 4096  # a larger step takes longer to run than to launch

_LIBRARY_ROWS = 128  # smaller steps gain more from a graph than they could from FlashInfer
_UPLOAD_WORDS = 1 << 24  # ample, since graphs are captured again if it grows
_DRAW_WORDS = 1 << 20


def bucket(rows: int) -> int:
    """Powers of two up to 16, then steps of a quarter that are from 16 to 256 rows wide."""
    power = 1 << (rows - 1).bit_length()
    return power if rows <= 16 else rows + -rows % min(max(16, power // 8), 256)


def buckets(most_rows: int) -> list[int]:
    """Those of steps with up to `most_rows`, largest first."""
    return sorted({bucket(rows) for rows in range(1, most_rows + 1)}, reverse=True)


class GraphRunner:
    def __init__(
        self,
        model: Decoder,
        target: Target,
        cache: CudaCache,
        swapper: Swapper | None,
        always_banned: Ints,
        config: EngineConfig,
        limits: Limits,
    ) -> None:
        self._model = model
        self._target = target
        self._cache = cache
        self._swapper = swapper
        self._always_banned = always_banned
        self._graph_rows = GRAPH_ROWS if config.cuda_graphs else 0
        self._records_routes = config.routed_experts
        self._most_rows = limits.max_step_tokens
        self._routes = model.new_routes(bucket(limits.max_step_tokens))
        self._upload = Upload(target, _UPLOAD_WORDS)
        # Apart, since only the first tensor-parallel rank draws, and all must capture together.
        self._draw_upload = Upload(target, _DRAW_WORDS)
        # Every graph leaves its result here, or each would hold memory for its own.
        shape = (bucket(min(self._most_rows, GRAPH_ROWS)), model.spec.hidden_size)
        self._hidden = target.empty(shape, cast(Kernels, model.kernels).operand_dtype)
        self._graphs: dict[int, tuple[list[int], Step]] = {}  # with the addresses that they read

    @torch.inference_mode(False)  # buffers that it makes are written again outside that mode
    def run(self, plan: StepPlan) -> Samples:
        try:
            sampler, outputs = self._queue(plan)
            results, routes, *watched = (part.to("cpu", non_blocking=True) for part in outputs)
        finally:
            # After an exception too, or the next step would overwrite a copy in flight.
            with phase("wait"):
                self._target.wait()
        samples = Samples.empty(plan.draws, watched[0].numpy() if watched else None, routes.numpy())
        sampler.unpack(results, samples)
        return samples

    @torch.inference_mode(False)
    def warm_up(self) -> None:
        """Compiles every kernel and captures every graph, before the cache holds anything.

        Later, either would distort the timings that speculation goes by. A capture also waits for
        the whole GPU, and disturbs other threads. Tensor-parallel ranks call this together.
        """
        sizes = buckets(min(self._most_rows, GRAPH_ROWS))
        # Tiles change only at powers of two, so the ends of each range stand for all of it.
        rows = GRAPH_ROWS
        while rows < self._most_rows:
            sizes[:0] = min(2 * rows, self._most_rows), rows + 1
            rows *= 2
        nothing = np.zeros(0, np.int32)
        padding = Layout(nothing, nothing, nothing, np.zeros(0, SEGMENT))
        for size in sizes:  # largest first, so that the smaller fit in the same memory
            # A plan for a graph launches attention's kernels even if no row has keys.
            inputs, _ = self._send(nothing, padding, size, in_graph=True, levels=None)
            if size <= self._graph_rows:
                self._replay(inputs)
            else:
                self._forward(inputs[0])
            self._target.wait()
        self._warm_up_sampling()
        self._warm_up_moves()

    def _warm_up_sampling(self) -> None:
        hidden = self._hidden.zero_()
        for rows in buckets(min(self._most_rows, LOGIT_ROWS)):
            first_row = torch.zeros(rows, dtype=torch.int32, device=hidden.device)
            self._model.logits(hidden.index_select(0, first_row))
        warm_up(self._target, self._model.spec.vocab_size, self._always_banned)

    def _warm_up_moves(self) -> None:
        first_page = np.zeros((1, 2), np.int32)
        self._cache.copy_pages(first_page)
        self._cache.move_keys(np.array([[0, 1, 0]], np.int32))
        if self._swapper:
            self._swapper.swap(first_page, first_page)
        self._target.wait()

    def _queue(self, plan: StepPlan) -> tuple[Sampler, list[Tensor]]:
        """The sampler, and its results, the routes and any hidden states that the plan watches."""
        cache, real = self._cache, len(plan.tokens)
        with phase("forward"):
            if len(plan.swap_outs) or len(plan.swap_ins):
                assert self._swapper
                self._swapper.swap(plan.swap_outs, plan.swap_ins)
            levels = cache.library_levels(plan.layout) if real > _LIBRARY_ROWS else None
            in_graph = real <= self._graph_rows and levels is None
            size = bucket(real) if in_graph else real
            moves = (plan.copies, plan.key_moves)
            inputs, sent = self._send(plan.tokens, plan.layout, size, in_graph, levels, moves)
            copies, key_moves = sent
            copy_pages(self._target, cache.pool, cache.pool, copies)
            cache.move_sent_keys(key_moves)
            hidden = self._replay(inputs) if in_graph else self._forward(inputs[0])

        # This work varies with the draws, and costs nothing: the GPU is still busy.
        with phase("sample"):
            packed = PackedDraws.of(plan.draws, self._always_banned)
            arrays = (plan.sample_rows, plan.watched_rows, *packed.arrays)
            sample_rows, watched_rows, *draws = self._draw_upload.send(arrays)
            sampler = Sampler(self._target, packed, *draws)
            for start in range(0, len(sample_rows), LOGIT_ROWS):
                part = slice(start, start + LOGIT_ROWS)
                logits = self._model.logits(hidden.index_select(0, sample_rows[part]))
                if len(packed.rows):  # of tensor-parallel ranks, only the first draws
                    sampler.draw(logits, part)
                del logits  # or two parts would be held at once
        watched = [hidden.index_select(0, watched_rows).float()] if len(watched_rows) else []
        routes = self._routes[:, : real if self._records_routes else 0]
        return sampler, [sampler.results, routes, *watched]

    def _forward(self, tokens: Tensor) -> Tensor:
        return self._model.forward(tokens, self._cache, self._routes)

    def _forward_in_graph(self, tokens: Tensor) -> Tensor:
        hidden = self._hidden[: len(tokens)]
        self._target.submit(partial(hidden.copy_, self._forward(tokens)))
        return hidden

    def _send(
        self,
        tokens: Ints,
        layout: Layout,
        size: int,
        in_graph: bool,
        levels: Levels | None,
        more: Sequence[Ints] = (),
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Pads a step to `size` rows. Returns the forward pass's inputs, and then `more`."""
        attention = self._cache.prepare(layout, size)
        padded = np.zeros(size, np.int32)
        padded[: len(tokens)] = tokens
        # What a graph reads comes first, so that its addresses follow from the bucket alone.
        ids, rows, work, *rest = self._upload.send([padded, attention.rows, attention.work, *more])
        self._cache.bind(DevicePlan(rows, work, None if in_graph else attention.tiles), levels)
        return [ids, rows, work], rest

    def _replay(self, inputs: list[Tensor]) -> Tensor:
        size, addresses = len(inputs[0]), [tensor.data_ptr() for tensor in inputs]
        if size in self._graphs and self._graphs[size][0] == addresses:
            return self._graphs[size][1]()
        forward = partial(self._forward_in_graph, inputs[0])
        hidden = forward()  # which also compiles the kernels, as a capture may not
        with phase("capture"):
            self._graphs[size] = addresses, self._target.capture(forward)
        return hidden
