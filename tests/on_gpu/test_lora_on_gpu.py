"""LoRA adapters with real graphs, memory and tensor cores."""

import pytest
import torch
from lora_models import adapted
from test_cuda_lora import (  # noqa: F401
    dense,
    on_cuda,
    sample,
    test_adapters_in_one_batch_give_what_peft_gives_and_the_bits_that_each_has_alone,
    test_graphs_serve_adapters_that_are_loaded_replaced_widened_and_put_to_sleep,
    test_more_adapters_than_a_tile_has_rows_keep_their_bits,
    test_the_error_of_an_adapters_term_does_not_depend_on_its_size,
    test_the_number_of_ranks_changes_no_bit,
)
from tiny import random_ids

from rollout_engine import EngineStateError
from rollout_engine.worker.cuda_runner import CudaModelRunner


@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_a_forward_pass_with_adapters_never_waits_for_the_gpu(monkeypatch, cuda_graphs):
    forward = CudaModelRunner.forward

    def watched(runner, batch):
        torch.cuda.set_sync_debug_mode("error")
        try:
            forward(runner, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with on_cuda(dense(), dtype="bfloat16", cuda_graphs=cuda_graphs) as engine:
        engine.load_adapter("other", dense(seed=1, r=40))
        monkeypatch.setattr(CudaModelRunner, "forward", watched)
        call = {"n": 4, "max_new_tokens": 20, "adapter": ["default", "other", None]}
        groups = engine.generate_groups([random_ids(30)] * 3, seed=0, **call)
    assert len({tuple(group[0].logprobs) for group in groups}) == 3


def test_a_replacement_on_a_full_gpu_leaves_the_old_adapter():
    sizes = {"num_hidden_layers": 1, "hidden_size": 768, "intermediate_size": 8192}
    small, large = adapted(sizes=sizes, size=0.01), adapted(sizes=sizes, r=1024, size=0.001)
    with on_cuda(small, dtype="bfloat16") as engine:
        expected = sample(engine, "default")
        torch.cuda.empty_cache()
        # Only torch's own pool is capped, so other processes on the GPU are left alone.
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
        try:
            with pytest.raises(EngineStateError, match="too little for"):
                engine.load_adapter("default", large)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        engine.clear_cache()
        assert sample(engine, "default") == expected
        engine.load_adapter("default", large)
        assert sample(engine, "default")[0][0].logprobs != expected[0][0].logprobs
