"""From a plan to samples on a GPU: one copy in, a graph for each size of step, and one wait."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from rollout_engine.config import EngineConfig
from rollout_engine.kernels.cuda.attention import DevicePlan
from rollout_engine.kernels.cuda.cache import CudaCache
from rollout_engine.kernels.cuda.draws import PackedDraws, unpack_results
from rollout_engine.kernels.cuda.flashinfer_attention import Levels
from rollout_engine.kernels.cuda.pages import copy_pages
from rollout_engine.kernels.cuda.sampler import Sampler
from rollout_engine.kernels.cuda.swap import Swapper
from rollout_engine.kernels.cuda.target import Step, Target
from rollout_engine.kernels.cuda.upload import Upload
from rollout_engine.kernels.layout import SEGMENT, Ints, Layout
from rollout_engine.kernels.sampling import Samples
from rollout_engine.models.decoder import Decoder
from rollout_engine.profiling import phase
from rollout_engine.scheduling.limits import Limits
from rollout_engine.scheduling.plan import StepPlan

LOGIT_ROWS = 256  # at a time. From here on the head is bound by arithmetic, so more gain nothing
GRAPH_ROWS = 1024  # a larger step takes longer to run than to launch

_LIBRARY_ROWS = 128  # smaller steps gain more from a graph than they could from FlashInfer
_UPLOAD_WORDS = 1 << 24  # ample, since graphs are captured again if it grows


def bucket(rows: int) -> int:
    """Powers of two up to 16, then steps of 16 or of a quarter, whichever is larger."""
    power = 1 << (rows - 1).bit_length()
    return power if rows <= 16 else rows + -rows % max(16, power // 8)


class GraphRunner:
    def __init__(
        self,
        model: Decoder,
        target: Target,
        cache: CudaCache,
        always_banned: Ints,
        config: EngineConfig,
        limits: Limits,
    ) -> None:
        self._model = model
        self._target = target
        self._cache = cache
        self._always_banned = always_banned
        self._graph_rows = GRAPH_ROWS if config.cuda_graphs else 0
        self._records_routes = config.routed_experts
        self._swap_pages = limits.swap_pages
        self._routes = model.new_routes(bucket(limits.max_step_tokens))
        self._upload = Upload(target, _UPLOAD_WORDS)
        self._graphs: dict[int, tuple[list[int], Step]] = {}  # with the addresses that they read

    @torch.inference_mode(False)  # buffers that it makes are written again outside that mode
    def run(self, plan: StepPlan) -> Samples:
        try:
            results, routes, *watched = (
                part.to("cpu", non_blocking=True) for part in self._queue(plan)
            )
        finally:
            # After an exception too, or the next step would overwrite a copy in flight.
            with phase("wait"):
                self._target.wait()
        samples = Samples.empty(plan.draws, watched[0].numpy() if watched else None, routes.numpy())
        unpack_results(results.numpy(), plan.draws.rows, samples)
        return samples

    @torch.inference_mode(False)
    def capture_all(self, most_rows: int) -> None:
        """Now, on padding alone: a capture waits for the whole GPU, and disturbs other threads."""
        nothing = np.zeros(0, np.int32)
        empty = Layout(nothing, nothing, nothing, np.zeros(0, SEGMENT))
        sizes = {bucket(rows) for rows in range(1, min(most_rows, self._graph_rows) + 1)}
        for size in sorted(sizes, reverse=True):  # the smaller fit in the memory of the larger
            inputs, _ = self._send(nothing, empty, size, in_graph=True, levels=None)
            self._replay(inputs)
            self._target.wait()

    @cached_property
    def _swapper(self) -> Swapper:
        """Pinned at the first swap, which most runs never make."""
        return Swapper(self._target, self._cache.pool, self._swap_pages)

    def _queue(self, plan: StepPlan) -> list[Tensor]:
        """The sampler's results, the routes, then any hidden states that the plan watches."""
        cache, real = self._cache, len(plan.tokens)
        with phase("forward"):
            if len(plan.swap_outs):
                self._swapper.swap_out(plan.swap_outs)
            if len(plan.swap_ins):
                self._swapper.swap_in(plan.swap_ins)
            levels = cache.library_levels(plan.layout) if real > _LIBRARY_ROWS else None
            in_graph = real <= self._graph_rows and levels is None
            size = bucket(real) if in_graph else real
            packed = PackedDraws.of(plan.draws, self._always_banned)
            more = (
                plan.copies,
                plan.key_moves,
                plan.sample_rows,
                plan.watched_rows,
                *packed.arrays,
            )
            inputs, sent = self._send(plan.tokens, plan.layout, size, in_graph, levels, more)
            copies, key_moves, sample_rows, watched_rows, draws, lists = sent
            copy_pages(self._target, cache.pool, cache.pool, copies)
            cache.move_sent_keys(key_moves)
            hidden = self._replay(inputs) if in_graph else self._forward(inputs[0])

        # These launches vary with the draws, and cost nothing: the GPU is still busy.
        with phase("sample"):
            sampler = Sampler(self._target, packed, draws, lists)
            for start in range(0, len(sample_rows), LOGIT_ROWS):
                part = slice(start, start + LOGIT_ROWS)
                logits = self._model.logits(hidden.index_select(0, sample_rows[part]))
                if len(packed.rows):  # of tensor-parallel ranks, only the first draws
                    sampler.draw(logits, part)
        watched = [hidden.index_select(0, watched_rows).float()] if len(watched_rows) else []
        return [sampler.results, self._routes[:, : real if self._records_routes else 0], *watched]

    def _forward(self, tokens: Tensor) -> Tensor:
        return self._model.forward(tokens, self._cache, self._routes)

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
        forward = partial(self._forward, inputs[0])
        hidden = forward()  # which also compiles the kernels, as a capture may not
        with phase("capture"):
            self._graphs[size] = addresses, self._target.capture(forward)
        return hidden
