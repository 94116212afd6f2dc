"""Pictures and clips with the tower on a GPU. They need the extra `vision`."""

import pytest
import torch
from pictures import chat, picture
from test_vision_cuda import (  # noqa: F401
    CALL,
    on_cuda,
    small_model,
    test_a_picture_gives_the_log_probabilities_of_transformers,
    test_a_slow_clip_gives_the_log_probabilities_of_transformers,
    test_an_adapter_on_the_tower_and_the_decoder_beside_the_base_model,
    test_chunks_graphs_overlap_other_rows_and_sleep_change_no_bit,
    test_the_number_of_ranks_changes_no_bit,
)


@pytest.fixture(autouse=True)
def true_float32(monkeypatch):
    """By default, cuDNN rounds the inputs of the tower's convolution to TF32."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("kind", ["smolvlm", "qwen2_5_vl", "qwen3_vl"])
def test_a_picture_that_is_encoded_again_has_the_same_bits(kind):
    """That rests on torch's own kernels, which no probe of ours checks."""
    prompts = [chat(picture(seed, (64, 48)), "?") for seed in range(3)]
    with on_cuda(small_model(kind), kind, dtype="bfloat16") as engine:
        together = engine.generate_groups(prompts, **CALL)
        engine.clear_cache()
        assert engine.generate_group(prompts[1], **CALL)[0] == together[1][0]
        assert engine.stats().encoded_media == 4
