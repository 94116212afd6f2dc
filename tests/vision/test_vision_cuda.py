"""Pictures in the whole engine on the Triton kernels. tests/on_gpu runs some of these too."""

import pytest
import torch
from lora_models import with_adapter
from pictures import (
    NO_PLACEHOLDERS,
    chat,
    clip,
    error_against,
    make_picture_model,
    picture,
    processed,
    shared_processor,
)
from test_cuda_engine import binaries, calls  # noqa: F401
from test_cuda_lora import DEVICE, numbers_of, warm
from tiny import TOLERANCE, drain

from rollout_engine import ArgumentError, EngineConfig, RolloutEngine
from rollout_engine.kernels.cuda.target import Interpreter
from rollout_engine.models.vision import VisionConfig

pytestmark = pytest.mark.usefixtures("one_token_a_step")
exhaustive = pytest.mark.exhaustive

CALL = {"max_new_tokens": 3, "seed": 0, "logit_bias": NO_PLACEHOLDERS}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
# Each of Qwen3-VL's two layers is followed by a level of DeepStack.
SIZES = {
    "smolvlm": HEADS | {"num_hidden_layers": 1},
    "qwen2_5_vl": {"num_hidden_layers": 1},
    "qwen3_vl": HEADS | {"num_hidden_layers": 2},
    "qwen3_vl_moe": HEADS | {"num_hidden_layers": 2, "num_experts": 3},
    "qwen3_5": HEADS
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
}


def small_model(kind="qwen3_vl", **overrides):
    return make_picture_model(kind, **SIZES[kind] | overrides)


def on_cuda(model, kind="qwen3_vl", **options):
    processor = shared_processor(kind)
    return RolloutEngine.from_model(model, processor, backend="cuda", device=DEVICE, **options)


def question(seed=0):
    return chat(picture(seed, (24, 16)), "?")


def error_of(model, group, messages, kind="qwen3_vl", **settings):
    return error_against(model, processed(shared_processor(kind), messages, **settings), group)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[exhaustive] * (kind != "qwen3_vl")) for kind in SIZES]
)
def test_a_picture_gives_the_log_probabilities_of_transformers(kind):
    model = small_model(kind)
    with on_cuda(model, kind, async_scheduling=True) as engine:
        group = engine.generate_group(question(), n=2, **CALL)
    assert error_of(model, group, question(), kind) < TOLERANCE


@exhaustive
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_a_slow_clip_gives_the_log_probabilities_of_transformers(kind):
    model, frames = small_model(kind), clip(frames=4)
    with on_cuda(model, kind) as engine:
        group = engine.generate_group(chat({"type": "video", "video": frames, "fps": 0.1}), **CALL)
    metadata = {"fps": 0.1, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3]}
    settings = {"video_metadata": [metadata], "do_sample_frames": False}
    assert error_of(model, group, chat(frames), kind, **settings) < TOLERANCE


@exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_chunks_graphs_overlap_other_rows_and_sleep_change_no_bit(dtype):
    model, prompts = small_model(), [[1, 2, 3], question(0), question(1)]
    plain = {"cuda_graphs": False, "async_scheduling": False, "max_running": 1}
    with on_cuda(model, dtype=dtype, **plain) as engine:
        expected = [numbers_of(engine.generate_group(prompt, **CALL)) for prompt in prompts]
    assert expected[1] != expected[2]
    busy = {"async_scheduling": True, "max_step_tokens": 11, "chunk_tokens": 1}
    with on_cuda(model, dtype=dtype, **busy) as engine:
        tickets = [engine.submit(prompt, **CALL) for prompt in prompts]
        engine.step()
        engine.sleep(2)
        engine.update_weights(model)
        engine.wake()
        groups = drain(engine)
        assert [numbers_of(groups[ticket]) for ticket in tickets] == expected
        assert engine.stats().encoded_media == 2


@exhaustive
def test_an_adapter_on_the_tower_and_the_decoder_beside_the_base_model():
    policy, base = with_adapter(small_model()), small_model()
    with on_cuda(policy) as engine:
        groups = engine.generate_groups([question()] * 2, adapter=["default", None], **CALL)
    for model, group in zip((policy, base), groups, strict=True):
        assert error_of(model, group, question()) < TOLERANCE
    with on_cuda(base) as engine:
        assert engine.generate_group(question(), **CALL)[0] == groups[1][0]


@exhaustive
def test_the_number_of_ranks_changes_no_bit():
    if DEVICE != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    model, groups = small_model(), []
    for ranks in (1, 2):
        with on_cuda(model, dtype="bfloat16", tensor_parallel_size=ranks) as engine:
            groups.append(numbers_of(engine.generate_group(question(), **CALL)))
    assert groups[0] == groups[1]


def test_only_a_step_with_features_does_without_a_graph(binaries, calls, monkeypatch):  # noqa: F811
    engine = warm(small_model(), shared_processor("qwen3_vl"), max_step_tokens=64)
    compiled, launch, launches = set(binaries), Interpreter.launch, []
    monkeypatch.setattr(Interpreter, "launch", lambda *a, **k: launches.append(launch(*a, **k)))
    calls.clear()
    engine.submit(question(), **CALL)
    ran_eagerly = []
    while engine.busy:
        launches.clear()
        engine.step()
        ran_eagerly.append(bool(launches))  # a replay asks for no launch
    assert ran_eagerly == [True, False, False]
    assert not calls["capture"] and binaries == compiled


def test_the_cache_leaves_room_for_the_tower(monkeypatch):
    model = small_model(max_position_embeddings=2**16)
    tower = VisionConfig(model.config).device_bytes(torch.float32, EngineConfig())

    def pool_bytes(free, **options):
        monkeypatch.setattr(Interpreter, "free_and_total_bytes", lambda _: (free, 8 << 30))
        return on_cuda(model, **options).config.kv_cache_tokens * 2 * 2 * 16 * 4

    without = pool_bytes(2 << 30, language_model_only=True)
    assert without - pool_bytes(2 << 30) == pytest.approx(tower, rel=1e-3) and tower > 64 << 20
    with pytest.raises(ArgumentError, match=r"the vision tower 0\.1 GiB, and steps"):
        pool_bytes((2 << 30) - without + tower // 2)
