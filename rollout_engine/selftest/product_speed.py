"""A model's matrix products beside cuBLAS's, at each number of rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rollout_engine.kernels.formats import Matrix, MatrixSpec
from rollout_engine.kernels.sum_tree import SumTree
from rollout_engine.models.spec import ModelSpec
from rollout_engine.models.sum_trees import SumTrees
from rollout_engine.selftest.first_run import tuned
from rollout_engine.selftest.kernel_timer import CHOSEN, Call, KernelTimer
from rollout_engine.selftest.models import shape_spec
from rollout_engine.selftest.sizes import sizes_for
from rollout_engine.selftest.subject import Figures, Subject

# Their sums have the tree that tensor-parallel ranks share. The others are held to a higher target.
_ACROSS_RANKS = ("output", "down")


@dataclass(frozen=True)
class _Shape:
    parts: tuple[int, ...]
    inputs: int
    tree: SumTree | None = None
    gated: bool = False


def products(subject: Subject, shape: str) -> Iterator[Figures]:
    """The ratios are of speeds, for each product as the engine runs it.

    cuBLAS only multiplies, and stores bf16. Ours also apply the gate, or store fp32.
    """
    from rollout_engine.worker.cuda_sampling import LOGIT_ROWS

    spec, timer = shape_spec(shape), KernelTimer(subject)
    with tuned(subject, spec, target=timer.target) as fault:
        yield {"probe_error": fault}
    found = {name: _Product(timer, sizes) for name, sizes in product_shapes(spec).items()}
    counts = dict.fromkeys(found, sizes_for(subject).rows)
    counts["head"] = tuple(rows for rows in counts["head"] if rows <= LOGIT_ROWS)
    timer.compile(c for name in found for rows in counts[name] for c in found[name].examples(rows))

    figures: Figures = {
        "without_tree": {},
        "with_tree": {},
        "tree_left_out": {},
        "microseconds": {},
    }
    for name in found:
        for rows in counts[name]:
            case = f"{name}, {rows} rows"
            times = figures["microseconds"][case] = found[name].times(rows)
            cublas, unsplit = times["cublas"], times["unsplit"]
            ours = times["split"][CHOSEN] + times["adding"] if "split" in times else unsplit[CHOSEN]
            figures["with_tree" if name in _ACROSS_RANKS else "without_tree"][case] = cublas / ours
            if name in _ACROSS_RANKS:  # no engine runs these unsplit, so none has been chosen
                fastest = min(time for time in unsplit.values() if not isinstance(time, str))
                figures["tree_left_out"][case] = cublas / fastest
        yield figures


def product_shapes(spec: ModelSpec) -> dict[str, _Shape]:
    cache, hidden, inner = spec.cache_shape, spec.hidden_size, spec.intermediate_size
    queries, keys = cache.heads * cache.head_dim, cache.kv_heads * cache.head_dim
    trees = SumTrees.of(spec, torch.bfloat16)
    return {
        "qkv": _Shape((queries, keys, keys), hidden, trees.qkv),
        "output": _Shape((hidden,), queries, trees.output),
        "gate and up": _Shape((inner, inner), hidden, gated=True),
        "down": _Shape((hidden,), inner, trees.down),
        "head": _Shape((spec.vocab_size,), hidden),
    }


class _Product:
    def __init__(self, timer: KernelTimer, shape: _Shape) -> None:
        self._timer, self._kernels, self._shape = timer, timer.kernels, shape
        weight = self._randn(sum(shape.parts), shape.inputs).mul_(shape.inputs**-0.5)
        self._weights = [weight.clone() for _ in range(timer.copies(weight.nbytes))]
        self._plain = [self._matrix(weight, None) for _ in self._weights]
        self._trees = [self._matrix(weight, shape.tree) for _ in self._weights if shape.tree]

    def examples(self, rows: int) -> list[Call]:
        """A call of each kind that `times` makes."""
        x = self._randn(rows, self._shape.inputs)
        plain, trees = self._calls(x, 1)
        return plain + trees

    def times(self, rows: int) -> Figures:
        x, outputs = self._randn(rows, self._shape.inputs), sum(self._shape.parts)
        copies = self._timer.copies(self._weights[0].nbytes + 4 * rows * outputs)
        plain, trees = self._calls(x, copies)
        cublas = [
            partial(torch.mm, x, weight.T, out=x.new_empty(rows, outputs))
            for weight in self._weights[:copies]
        ]
        times = {"cublas": self._timer.library(cublas), "unsplit": self._timer.candidates(plain)}
        if trees:
            times |= {"split": self._timer.candidates(trees), "adding": self._adding(x, copies)}
        return times

    def _calls(self, x: Tensor, copies: int) -> tuple[list[Call], list[Call]]:
        kernels = self._kernels
        return (
            [partial(kernels.linear, x, matrix) for matrix in self._plain[:copies]],
            [partial(kernels.linear_parts, x, matrix) for matrix in self._trees[:copies]],
        )

    def _adding(self, x: Tensor, copies: int) -> float:
        """The next kernel adds a tree's nodes. This is how much longer that makes a norm take."""
        kernels = self._kernels
        parts, whole = kernels.linear_parts(x, self._trees[0]), kernels.linear(x, self._plain[0])
        norm = torch.zeros_like(whole), torch.ones_like(whole[0]), 1e-6
        of_parts, of_whole = (
            self._timer.ours([partial(kernels.add_rms_norm, change, *norm)] * copies)
            for change in (parts, whole)
        )
        return round(max(0, of_parts - of_whole), 2)

    def _matrix(self, weight: Tensor, tree: SumTree | None) -> Matrix:
        shape = self._shape
        matrix = self._kernels.new_matrix(
            MatrixSpec.of(shape.parts, shape.inputs, weight.dtype, shape.gated, tree=tree)
        )
        matrix.write_rows(0, weight)
        return matrix

    def _randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self._kernels.device)
