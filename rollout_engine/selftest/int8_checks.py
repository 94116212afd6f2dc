"""int8: the products against `reference`, and at the largest sums that its codes can make."""

import torch
from torch import Tensor

from rollout_engine.kernels import int8
from rollout_engine.kernels.formats import Matrix, MatrixSpec
from rollout_engine.kernels.protocol import Kernels
from rollout_engine.kernels.quantised import INT8
from rollout_engine.kernels.reference import ReferenceKernels
from rollout_engine.selftest.subject import Figures, Subject, error_within, randn, require

_TOLERANCE = 2e-5  # one wrong code among a row's inputs would make a hundred times this


def linear(subject: Subject) -> Figures:
    """Modules that end inside a tile, and inputs that end inside a block."""
    kernels, reference, errors = subject.kernels(INT8), ReferenceKernels(), []
    cases = [((133, 5, 9), 288, False), ((37, 37), 160, True)]
    if not subject.interpreted:
        cases += [((4096, 1024, 1024), 4096, False), ((1536, 1536), 576, True)]
    rows = 40 if subject.interpreted else 300
    for parts, inputs, gated in cases:
        # No two blocks have the same scale, so a wrong one shows.
        sizes = torch.linspace(0.3, 1.5, sum(parts))[:, None] * torch.linspace(1.5, 0.3, inputs)
        weight = (randn(sum(parts), inputs) * sizes / inputs**0.5).split(list(parts))
        x = (randn(rows, inputs, seed=2) * torch.linspace(0.1, 2, inputs)).to(kernels.operand_dtype)
        x[1, :128], x[2] = 0, x[2] * 1e-30
        matrix = _filled(kernels, weight, gated)
        y = kernels.linear(subject.put(x), matrix)
        expected = reference.linear(x.float(), _filled(reference, weight, gated))
        errors.append(error_within(y, expected, _TOLERANCE + torch.finfo(y.dtype).eps))
        for count in (count for count in (1, 2, 3, 5, 17, 33, 65, 129) if count < rows):
            part = kernels.linear(subject.put(x[7 : 7 + count]), matrix)
            require(part.equal(y[7 : 7 + count]), f"{count} rows have their bits among {rows}")
    return {"error": max(errors)}


def extremes(subject: Subject) -> Figures:
    """A run with one value that is not zero is rotated into codes that are all as large as can be.

    Such rows meet each other with every pattern of signs, and no sum may saturate.
    """
    kernels, spikes = subject.kernels(INT8), torch.eye(int8.RUN).repeat(1, 8)
    spikes = torch.cat([spikes, -spikes])
    require((int8.quantise_weights(spikes).codes.abs() == int8.LARGEST).all(), "codes are extreme")
    y = kernels.linear(subject.put(spikes.to(kernels.operand_dtype)), _filled(kernels, (spikes,)))
    reference = ReferenceKernels()
    error = error_within(y, reference.linear(spikes, _filled(reference, (spikes,))), _TOLERANCE)
    for bad in (torch.nan, -torch.inf):
        spoilt = spikes[:2].index_fill(1, torch.tensor([200]), bad)
        for x, weight in ((spoilt, spikes), (spikes, spoilt)):
            y = kernels.linear(
                subject.put(x.to(kernels.operand_dtype)), _filled(kernels, (weight,))
            )
            require(y.isnan().all(), f"{bad} makes every product with its row NaN")
    return {"error": error}


def _filled(kernels: Kernels, parts: tuple[Tensor, ...], gated: bool = False) -> Matrix:
    heights = [len(part) for part in parts]
    matrix = kernels.new_matrix(MatrixSpec.of(heights, parts[0].shape[1], INT8, gated))
    for index, part in enumerate(parts):
        matrix.write_rows(sum(heights[:index]), part)
    matrix.write_bias(0, randn(sum(heights), seed=1))
    return matrix
