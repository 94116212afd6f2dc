"""Choosing a product's tiles, which happens at every eager launch."""

from unittest.mock import patch

import pytest
import torch

pytest.importorskip("triton")


def test_candidates_are_built_once_for_each_gpu_and_tuning_still_chooses():
    from rollout_engine.kernels.cuda.matmul_configs import Product
    from rollout_engine.kernels.cuda.target import Interpreter

    def config(target):
        product = Product(64, 4321, 1024, torch.bfloat16, torch.float32, False, 128)
        return product.config("linear", target)

    hopper, ampere = Interpreter(), Interpreter()
    ampere.capability = (8, 0)
    with patch.object(Product, "_tiles", autospec=True, side_effect=Product._tiles) as tiles:
        assert [config(target).tma for target in 5 * [hopper, ampere]] == 5 * [True, False]
        assert tiles.call_count == 2

    with patch.object(hopper, "choose") as choose:
        config(hopper)
    case, candidates = choose.call_args.args
    hopper.choices = {case: repr(candidates[-1])}
    assert config(hopper) == candidates[-1] != candidates[0]
