"""With dtype="auto", an engine on a CPU samples from the policy that its trainer computes."""

import copy
import ctypes
import gc

import pytest
import torch
from peft import LoraConfig, get_peft_model
from test_fp8 import publish
from test_updates import PROMPT, ROUTES, every_route, fresh, push, sample
from tiny import TOLERANCE, drain, largest_error, make_model, resident_mib

from rollout_engine import EngineStateError, NarrowingWarning, RolloutEngine, WeightError
from rollout_engine.training import convert_to_fp8, exact_logprobs
from rollout_engine.worker import backends

pytestmark = pytest.mark.filterwarnings("error:.*rounded to")


def start(kind="qwen2", dtype=torch.bfloat16, **sizes):
    return make_model(kind, dtype=dtype, **sizes)


def stepped(model, only=""):
    """In fp32, after a step that is too small for bf16."""
    trained = copy.deepcopy(model).float()
    for name, parameter in trained.named_parameters():
        if only in name:
            parameter.data *= 1 + 2**-10
    return trained


def assert_widened(engine, trained, **options):
    assert sample(engine) == fresh(trained, dtype="float32", **options)
    group = engine.generate_group(PROMPT, max_new_tokens=4, seed=0)
    assert engine.config.dtype == group.dtype == "float32"
    assert largest_error(trained, group) < TOLERANCE


@every_route
@pytest.mark.parametrize("tied", [False, True])
def test_it_widens_at_the_first_update_that_the_cast_would_change(update, tied):
    old = start(tie_word_embeddings=tied)
    engine = RolloutEngine.from_model(old)
    for same in (old, copy.deepcopy(old).float()):
        update(engine, same)
        assert (sample(engine), engine.config.dtype) == (fresh(old), "bfloat16")
    update(engine, stepped(old))
    assert_widened(engine, stepped(old))
    update(engine, old)
    assert_widened(engine, old)


@pytest.mark.parametrize("route", ["module", "stream", "in place", "pushed in place"])
@pytest.mark.parametrize("only", ["embed_tokens", "1.self_attn.k_proj.weight", "model.norm"])
def test_one_changed_tensor_is_enough_wherever_it_comes(route, only):
    engine = RolloutEngine.from_model(start(seed=5, tie_word_embeddings=True))
    trained = stepped(start(tie_word_embeddings=True), only)
    ROUTES[route](engine, trained)
    assert_widened(engine, trained)


@pytest.mark.parametrize(("kind", "dtype"), [("qwen2", torch.bfloat16), ("qwen3_moe", torch.half)])
def test_matrices_written_in_place_survive_widening(backend, kind, dtype):
    engine = RolloutEngine.from_model(start(kind, dtype, seed=5), backend=backend)
    trained = stepped(start(kind, dtype), "lm_head")
    with torch.inference_mode():
        ROUTES["in place"](engine, trained)
    assert_widened(engine, trained, backend=backend)
    engine.update_weights(trained)


def test_the_other_narrow_type_widens_it_too():
    engine, other = RolloutEngine.from_model(start()), start(dtype=torch.half)
    engine.update_weights(other)
    assert_widened(engine, other)


@pytest.mark.parametrize("route", ["mapping", "in place"])
@pytest.mark.parametrize("level", [1, 2])
def test_it_widens_asleep(route, level):
    engine, trained = RolloutEngine.from_model(start()), stepped(start(), "lm_head")
    engine.sleep(level)
    ROUTES[route](engine, trained)
    engine.wake()
    assert_widened(engine, trained)


@pytest.mark.parametrize("keep_kv", [False, True])
def test_running_rollouts_go_on_as_in_an_engine_that_was_always_wide(keep_kv):
    def rollouts(dtype):
        engine = RolloutEngine.from_model(start(), dtype=dtype, speculation="off")
        engine.submit(PROMPT, n=2, max_new_tokens=9, seed=0)
        for _ in range(4):
            engine.step()
        engine.update_weights(stepped(start()), keep_kv=keep_kv)
        [group] = drain(engine).values()
        return group.dtype, group.rollouts

    assert rollouts("auto") == rollouts("float32")


def test_pending_groups_and_a_saved_state_go_on_in_the_wide_type(tmp_path):
    def collected(dtype, resumed):
        engine = RolloutEngine.from_model(start(), dtype=dtype, speculation="off")
        engine.collect([PROMPT] * 3, groups=1, n=2, max_new_tokens=[2, 9, 12], seed=[0, 1, 2])
        if resumed:
            engine.save_state(tmp_path / "state")
            engine = RolloutEngine.from_model(start(), dtype=dtype, speculation="off")
            engine.load_state(tmp_path / "state")
        engine.update_weights(stepped(start()))
        return [(group.dtype, group.rollouts) for group in engine.drain()]

    expected = collected("float32", resumed=False)
    assert [set(rollouts[0].versions) for _, rollouts in expected] == [{0, 1}] * 2
    assert collected("auto", resumed=False) == collected("auto", resumed=True) == expected


def test_on_a_gpu_the_type_stays():
    old = start(num_hidden_layers=1)
    engine = RolloutEngine.from_model(old, backend="cuda", device="cpu")
    expected = engine.score([1], [2, 3])
    with pytest.warns(NarrowingWarning, match="bfloat16") as seen:
        engine.update_weights(stepped(old))
        engine.update_weights(stepped(old))
    assert [warning.filename for warning in seen] == [__file__]
    with pytest.raises(WeightError, match="converted to FP8 after the engine was made"):
        engine.update_weights(convert_to_fp8(old))
    assert (engine.config.dtype, engine.score([1], [2, 3])) == ("bfloat16", expected)


def test_a_staged_update_that_another_overtakes_is_not_rounded():
    engine, trained = RolloutEngine.from_model(start()), stepped(start(seed=1))
    with engine.begin_update() as update:
        for pair in trained.named_parameters():
            update.add(*pair)
        engine.update_weights(stepped(start()))
    assert_widened(engine, trained)


def test_a_failed_update_does_not_widen():
    engine, weights = RolloutEngine.from_model(start()), stepped(start()).state_dict()
    del weights["model.norm.weight"]
    with pytest.raises(ValueError, match="missing"):
        push(engine, weights)
    assert (sample(engine), engine.config.dtype) == (fresh(start()), "bfloat16")


@pytest.mark.slow
def test_ranks_widen_together():
    trained = stepped(start(), "lm_head")
    with RolloutEngine.from_model(start(seed=5), tensor_parallel_size=2) as engine:
        ROUTES["in place"](engine, trained)
        assert_widened(engine, trained, tensor_parallel_size=2)
        expected = sample(engine)
        engine.sleep(2)
        engine.update_weights(trained)
        engine.wake()
        assert sample(engine) == expected


@pytest.mark.parametrize("route", ["made", "module", "mapping", "in place"])
def test_lora_that_is_merged_into_a_narrow_base_is_not_rounded_away(route):
    config = LoraConfig(r=4, target_modules=["q_proj", "lm_head"])
    adapted = get_peft_model(start(), config).eval()
    engine = RolloutEngine.from_model(adapted)
    engine.update_weights(adapted)
    assert engine.config.dtype == "bfloat16"  # the product is still zero
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data += 1e-3
    if route == "made":
        engine = RolloutEngine.from_model(adapted)
    else:
        source = {"module": adapted, "mapping": adapted.state_dict()}.get(route)
        source = source or adapted.named_parameters()
        engine.update_weights(source, peft_config=config, staged=False)
    assert_widened(engine, adapted)
    batch = engine.generate_group([7], max_new_tokens=4, seed=0).to_tensors()
    assert exact_logprobs(adapted, batch.input_ids).equal(batch.tempered_logprobs)


@every_route
def test_a_published_fp8_checkpoint_widens_for_a_trainers_weights(update, tmp_path):
    trainer = start("qwen3", num_hidden_layers=1)
    publish(trainer, tmp_path)
    engine, trained = RolloutEngine.from_pretrained(tmp_path), stepped(trainer)
    assert engine.config.dtype == "fp8"
    update(engine, trained)
    assert_widened(engine, trained)


@every_route
def test_without_the_memory_it_keeps_the_old_weights(update, monkeypatch):
    old, trained = start(seed=5), stepped(start(), "layers.1")
    engine = RolloutEngine.from_model(old)
    needed = sum(p.nbytes for p in old.parameters() if p.ndim == 2)  # the rest is in fp32 already
    monkeypatch.setattr("rollout_engine.worker.memory.available_memory", lambda: needed - 1)
    with pytest.raises(EngineStateError, match=r"float32.*more memory.*dtype='bfloat16'"):
        update(engine, trained)
    assert (sample(engine), engine.config.dtype, engine.version) == (fresh(old), "bfloat16", 0)
    monkeypatch.setattr("rollout_engine.worker.memory.available_memory", lambda: needed)
    update(engine, trained)
    assert_widened(engine, trained)


def test_dropped_weights_make_no_room_and_do_not_come_back(monkeypatch):
    old = start()
    engine, room = RolloutEngine.from_model(old), 3 * old.num_parameters()
    monkeypatch.setattr("rollout_engine.worker.memory.available_memory", lambda: room)
    engine.sleep(2)
    with pytest.raises(EngineStateError, match="more memory"):
        ROUTES["in place"](engine, stepped(old))
    with pytest.raises(EngineStateError, match="dropped the weights"):
        engine.wake()


def test_device_fraction_bounds_the_widened_engine(monkeypatch):
    monkeypatch.setattr(backends, "usable_memory", lambda: 10**6)
    old, trained = start(), stepped(start())
    engine = RolloutEngine.from_model(old, device_fraction=0.9)
    engine.update_weights(trained)
    assert engine.config == RolloutEngine.from_model(trained, device_fraction=0.9).config
    engine = RolloutEngine.from_model(old, device_fraction=3 * old.num_parameters() / 10**6)
    with pytest.raises(EngineStateError, match="device_fraction"):
        engine.update_weights(trained)
    assert sample(engine) == fresh(old)


def held_mib():
    """Without the freed pages that malloc keeps, whose number depends on earlier tests."""
    ctypes.CDLL(None).malloc_trim(0)
    return resident_mib()


@pytest.mark.parametrize("staged", [True, False])
def test_the_narrow_weights_are_freed(staged):
    old = start("llama", hidden_size=1536, vocab_size=12288, num_hidden_layers=1)
    narrow_mib, weights = 2 * old.num_parameters() / 2**20, old.state_dict()
    weights["lm_head.weight"] = weights["lm_head.weight"].float() * 1.001
    engine = RolloutEngine.from_model(old)
    gc.collect()
    before = held_mib()
    engine.update_weights(weights if staged else iter(weights.items()), staged=staged)
    assert 0.5 * narrow_mib < held_mib() - before < 1.6 * narrow_mib


def test_available_memory_follows_the_containers_limit(tmp_path):
    from rollout_engine.host import available_memory

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    write("proc/meminfo", "MemTotal: 900 kB\nMemFree: 10 kB\nMemAvailable: 500 kB\n")
    assert available_memory(tmp_path) == 500 * 1024
    write("proc/self/cgroup", "0::/job\n")
    write("sys/fs/cgroup/job/memory.max", "9000\n")
    write("sys/fs/cgroup/job/memory.current", "8000\n")
    write("sys/fs/cgroup/job/memory.stat", "anon 7700\ninactive_file 200\nactive_file 100\n")
    assert available_memory(tmp_path) == 1300


@pytest.mark.parametrize("converted_first", [True, False])
def test_a_model_converted_to_fp8_means_fp8(converted_first):
    model = make_model()
    engine = RolloutEngine.from_model(convert_to_fp8(model) if converted_first else model)
    if not converted_first:
        engine.update_weights(convert_to_fp8(model))
    assert (sample(engine), engine.config.dtype) == (fresh(model, dtype="fp8"), "fp8")
    batch = engine.generate_group([7], max_new_tokens=4, seed=0).to_tensors()
    assert exact_logprobs(model, batch.input_ids).equal(batch.tempered_logprobs)
    trained = convert_to_fp8(make_model(seed=1))
    engine.update_weights(trained.state_dict())
    assert (sample(engine), engine.config.dtype) == (fresh(trained, dtype="fp8"), "fp8")
    assert RolloutEngine.from_model(model, dtype="float32").config.dtype == "float32"
