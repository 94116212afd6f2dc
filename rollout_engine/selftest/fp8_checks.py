"""FP8: the quantisers against torch's cast, and the products against `reference`."""

import torch
from torch import Tensor

from rollout_engine.kernels import fp8
from rollout_engine.kernels.formats import Matrix, MatrixSpec
from rollout_engine.kernels.protocol import CacheShape, Kernels
from rollout_engine.kernels.quantised import (
    BLOCKS,
    FP8,
    GROUPS,
    TOKEN_GROUPS,
    Operand,
    Quantised,
    plain,
)
from rollout_engine.kernels.reference import ReferenceKernels
from rollout_engine.selftest.attention_checks import OneLayer, random_qkv, sequence_layout
from rollout_engine.selftest.subject import Figures, Subject, error_within, randn, require
from rollout_engine.training.fp8_arithmetic import Arithmetic
from rollout_engine.training.linear_products import Fp8Products


def codes_and_ties() -> Tensor:
    """Every finite code, each tie between two, and the floats beside it. Each row's scale is 1."""
    codes = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (codes + torch.cat([codes[1:], codes[-1:]])) / 2
    rows = torch.stack(
        [codes, ties, ties.nextafter(codes), ties.nextafter(2 * ties).clamp(max=448)]
    )
    rows = torch.cat([rows, torch.full((4, 1), fp8.LARGEST)], dim=1)
    return torch.cat([rows, -rows])


def quantiser(subject: Subject) -> Figures:
    quantise, values = subject.fp8_arithmetic().quantise, codes_and_ties()
    got = quantise(subject.put(values), GROUPS)
    expected = Quantised(values.to(FP8), torch.ones(len(values), 1), GROUPS)
    require(_same(got, expected), "codes, ties and subnormals round as in torch")

    x = randn(150, 300) * 2.0 ** torch.arange(-125.0, 125, 250 / 150)[:150, None]
    x[:128, 128:256], x[-1, -1] = 0, torch.finfo(torch.float32).max
    for tiling in (GROUPS, BLOCKS, TOKEN_GROUPS):
        for source in (x, randn(300, 130).bfloat16().T):
            got = quantise(subject.put(source), tiling)
            require(_same(got, fp8.quantise(source, tiling)), f"{tiling} has the defined bits")
        for bad in (torch.nan, -torch.inf):
            spoilt = quantise(subject.put(torch.tensor([[1.0, bad], [2.0, 3.0]])), tiling)
            require(spoilt.scales.isnan().any(), f"{bad} makes its scale NaN")
    return {}


def linear(subject: Subject) -> Figures:
    """Modules that end inside a block, and inputs that do."""
    kernels, reference, errors = subject.kernels(FP8), ReferenceKernels(), []
    cases = [((133, 5, 9), 301, False), ((133, 133), 140, True)]
    if not subject.interpreted:
        cases += [((4096, 1024, 1024), 4096, False), ((1536, 1536), 576, True)]
    for parts, inputs, gated in cases:
        matrix = _filled(kernels, parts, inputs, gated)
        x = (randn(300, inputs, seed=2) * torch.linspace(0.1, 2, inputs)).to(kernels.operand_dtype)
        y = kernels.linear(subject.put(x), matrix)
        expected = reference.linear(x.float(), _filled(reference, parts, inputs, gated))
        errors.append(error_within(y, expected, _tolerance(subject) + torch.finfo(y.dtype).eps))
        for count in (1, 2, 3, 5, 17, 33, 65, 129):
            part = kernels.linear(subject.put(x[7 : 7 + count]), matrix)
            require(part.equal(y[7 : 7 + count]), f"{count} rows have the bits they have among 300")
    return {"error": max(errors)}


def fused_quantisers(subject: Subject) -> Figures:
    """Each kernel that quantises its result, against the same kernel in bf16."""
    kernels, unquantised = subject.kernels(FP8), subject.kernels(torch.bfloat16)
    pairs: dict[str, tuple[Operand, Operand]] = {}
    for size in (60, 576):
        norm = None, subject.put(randn(3, size)), subject.put(randn(size, seed=1)), 1e-5
        pairs[f"norm of {size}"] = kernels.norm_operand(*norm), kernels.add_rms_norm(*norm)
    # Real sizes get other binaries than odd ones.
    outputs, inputs = (133, 140) if subject.interpreted else (1536, 576)
    matrix = _filled(kernels, (outputs, outputs), inputs, gated=True)
    x = subject.put(randn(70, inputs).bfloat16())
    gated = kernels.linear_operand(x, matrix)
    pairs["gate"] = gated, kernels.linear(x, matrix)
    for shape in (CacheShape(1, 9, 3, 64), CacheShape(1, 16, 2, 128)):
        qkv, layout = random_qkv(5, shape), sequence_layout([0], 0, 5)
        ours, theirs = (
            OneLayer(k, shape, pages=1).operand(qkv, layout) for k in (kernels, unquantised)
        )
        pairs[f"attention with heads of {shape.head_dim}"] = ours, theirs

    differing = {}
    for name, (fused, unfused) in pairs.items():
        assert isinstance(fused, Quantised), f"{name} was not quantised"
        expected = fp8.quantise(plain(unfused).cpu(), GROUPS).dequantise()
        differing[name] = float((fused.dequantise().cpu() != expected).float().mean())
        # A GPU may sum the two kernels in different orders, which moves a rare value by one code.
        require(differing[name] <= 0.01 * subject.on_gpu, f"the {name} is quantised as defined")
    assert isinstance(gated, Quantised)
    for count in (1, 17, 33):
        part = kernels.linear_operand(x[:count], matrix)
        expected_part = Quantised(gated.codes[:count], gated.scales[:count], GROUPS)
        require(_same(part, expected_part), f"{count} gated rows have the bits they have among 70")
    return {"share_that_differs": differing}


def training_products(subject: Subject) -> Figures:
    tokens, outputs, inputs = (135, 130, 144) if subject.interpreted else (1001, 1536, 576)
    tensors = randn(tokens, inputs), randn(outputs, inputs, seed=1), randn(tokens, outputs, seed=2)

    def all_three(products: Fp8Products, x: Tensor, weight: Tensor, dy: Tensor) -> list[Tensor]:
        saved = products.save(x)
        return [
            products.result(saved, weight) / inputs**0.5,
            products.input_gradient(dy, weight) / outputs**0.5,
            products.weight_gradient(dy, saved) / tokens**0.5,
        ]

    products = Fp8Products(subject.fp8_arithmetic())
    ours = all_three(products, *map(subject.put, tensors))
    nothing = products.result(products.save(subject.put(tensors[0][:0])), subject.put(tensors[1]))
    require(nothing.shape == (0, outputs), "no tokens give no results")
    pairs = zip(ours, all_three(Fp8Products(Arithmetic()), *tensors), strict=True)
    return {"error": max(error_within(*pair, _tolerance(subject)) for pair in pairs)}


def _tolerance(subject: Subject) -> float:
    """FP8 tensor cores keep only about 14 bits of a block's sum."""
    return 1e-2 if subject.on_gpu else 2e-5


def _filled(kernels: Kernels, parts: tuple[int, ...], inputs: int, gated: bool) -> Matrix:
    """No two blocks have the same scale, so a wrong one shows."""
    rows = sum(parts)
    sizes = torch.linspace(0.3, 1.5, rows)[:, None] * torch.linspace(1.5, 0.3, inputs)
    weight = randn(rows, inputs) * sizes / inputs**0.5
    matrix = kernels.new_matrix(MatrixSpec.of(parts, inputs, FP8, gated))
    for index, part in enumerate(weight.split(list(parts))):
        matrix.write_rows(sum(parts[:index]), part)
    matrix.write_bias(0, randn(rows, seed=1))
    return matrix


def _same(got: Operand, expected: Quantised) -> bool:
    assert isinstance(got, Quantised)
    codes = (x.codes.view(torch.uint8).cpu() for x in (got, expected))
    return torch.equal(*codes) and got.scales.cpu().equal(expected.scales.cpu())
