"""A batch remembers how it was sampled, and what scores it uses that."""

import copy
import io
import pickle
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import make_model, make_tokenizer, random_ids

from rollout_engine import Group, GroupTensors, Pruner, RolloutEngine
from rollout_engine.training import convert_to_fp8, episode_logprobs, exact_logprobs

PROMPT = random_ids(19)
CALL = {"n": 4, "max_new_tokens": 12, "temperature": 0.7, "stop_token_ids": range(30), "seed": 0}
EPISODE = {"preamble": "", "max_new_tokens": 12, "temperature": 0.6, "seed": 0}
KEYS = ["input_ids", "attention_mask", "completion_ids", "completion_mask", "logprobs"]
KEYS += ["raw_logprobs", "tempered_logprobs", "versions"]


@pytest.fixture(scope="module")
def fp8_engine(model):
    return RolloutEngine.from_model(model, dtype="fp8", kv_dtype="bfloat16")


@pytest.fixture(scope="module")
def batch(fp8_engine):
    return fp8_engine.generate_group(PROMPT, **CALL).to_tensors()


def assert_exact(model, batch):
    logprobs = exact_logprobs(model, batch)
    assert logprobs.equal(batch.tempered_logprobs)
    return logprobs


@pytest.mark.parametrize("kv_dtype", [None, "float16", "fp8"])
@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "fp8"])
def test_every_type_and_temperature(dtype, kv_dtype):
    model = make_model("qwen3_moe" if kv_dtype == "fp8" else "qwen2")
    engine = RolloutEngine.from_model(model, dtype=dtype, kv_dtype=kv_dtype)
    for temperature in (0, 1e-6, 0.7, 3):
        group = engine.generate_group(PROMPT, **CALL | {"temperature": temperature})
        assert_exact(model, group.to_tensors())


def test_truncation_penalties_and_banned_ids():
    model = make_model(vocab_size=300)
    engine = RolloutEngine.from_model(model, make_tokenizer())
    keywords = {"top_p": 0.8, "top_k": 9, "repetition_penalty": 1.3, "min_new_tokens": 5}
    assert_exact(model, engine.generate_group([7], **CALL, **keywords).to_tensors())


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_norms_that_are_wider_than_the_matrices(dtype):
    """Both engines say that they are in bf16, but only one of them has rounded the norms."""
    model = make_model("qwen2")
    for matrix in (parameter for parameter in model.parameters() if parameter.ndim == 2):
        matrix.data = matrix.data.bfloat16()
    group = RolloutEngine.from_model(model, dtype=dtype).generate_group(PROMPT, **CALL)
    assert_exact(model, group.to_tensors())


def test_prefixes_pruned_and_empty_rollouts(model, fp8_engine):
    pruner = Pruner(detect_at=2, warmup_steps=0)
    pruned = fp8_engine.generate_group(PROMPT, **CALL, min_new_tokens=4, pruner=pruner)
    assert 0 < len(pruned.survivors()) < len(pruned)
    resumed = fp8_engine.generate_group(PROMPT, **CALL, prefix=[70, 80])
    ended = fp8_engine.generate_group(PROMPT, **CALL, prefix=[70, 5])
    assert not ended[0].token_ids
    partly_empty = replace(resumed, rollouts=[ended[0], resumed[1]])
    nobody = replace(pruned, rollouts=[])
    for group in (pruned, pruned.survivors(), resumed, ended, partly_empty, nobody):
        assert assert_exact(model, group.to_tensors()).requires_grad


def test_the_gradient_is_that_of_the_completions_columns(model, batch):
    whole = exact_logprobs(
        model, batch.input_ids, batch.attention_mask, 0.7, "fp8", kv_dtype="bfloat16"
    )
    ours, theirs = (
        torch.autograd.grad(logprobs.sum(), list(model.parameters()))
        for logprobs in (exact_logprobs(model, batch), whole[:, len(PROMPT) - 1 :])
    )
    torch.testing.assert_close(ours, theirs)


def test_the_settings_are_attributes_and_not_keys(batch):
    assert (batch.temperature, batch.dtype, batch.kv_dtype) == (0.7, "fp8", "bfloat16")
    assert list(dict(batch)) == KEYS and len(batch) == len(KEYS)
    assert "temperature" not in batch and batch.get("dtype") is None
    file = io.BytesIO()
    torch.save(dict(batch), file)
    file.seek(0)
    assert torch.load(file, weights_only=True)["input_ids"].equal(batch.input_ids)


def test_copies_remember_and_bare_tensors_are_refused(model, batch):
    rows = {name: tensor[1:3].clone() for name, tensor in batch.items()}
    pickled = pickle.loads(pickle.dumps(batch))
    for other in (copy.copy(batch), copy.deepcopy(batch), pickled, replace(batch, **rows)):
        assert_exact(model, other)
    with pytest.raises(ValueError, match="lacks its temperature"):
        exact_logprobs(model, GroupTensors(**rows))
    with pytest.raises(TypeError, match="to_tensors"):
        exact_logprobs(model, rows)


def test_each_keyword_replaces_that_setting_of_the_batch(model, batch):
    assert exact_logprobs(model, batch, temperature=1).equal(batch.raw_logprobs)
    own = {"temperature": 0.7, "dtype": "fp8", "kv_dtype": "bfloat16"}
    for other in ({"temperature": 0}, {"dtype": torch.float32}, {"kv_dtype": "float32"}):
        expected = exact_logprobs(model, batch.input_ids, batch.attention_mask, **own | other)
        got = exact_logprobs(model, batch, **other)
        assert got.equal(expected[:, len(PROMPT) - 1 :]) and not got.equal(batch.tempered_logprobs)
    for mask in (batch.attention_mask, 0.7):
        with pytest.raises(ValueError, match="its own attention_mask"):
            exact_logprobs(model, batch, mask)


def test_a_group_that_no_engine_made_has_no_temperature(model, engine):
    group = engine.generate_group(PROMPT, **CALL)
    by_hand = Group(prompt_ids=group.prompt_ids, seed=0, rollouts=group.rollouts).to_tensors()
    with pytest.raises(ValueError, match="lacks its temperature"):
        exact_logprobs(model, by_hand)
    assert exact_logprobs(model, by_hand, temperature=0.7).equal(by_hand.tempered_logprobs)


def test_moving_a_batch_keeps_its_settings(model, batch):
    moved = batch.to("meta", non_blocking=True)
    assert list(moved) == KEYS and all(tensor.is_meta for tensor in moved.values())
    assert (moved.temperature, moved.dtype, moved.kv_dtype) == (0.7, "fp8", "bfloat16")
    assert_exact(model, batch.to(torch.device("cpu")))
    with pytest.raises(TypeError):
        batch.to(torch.float16)  # it would round the ids


def test_auto_means_fp8_for_a_converted_model(model):
    converted, ids = convert_to_fp8(copy.deepcopy(model)), torch.tensor([PROMPT])
    assert exact_logprobs(converted, ids).equal(exact_logprobs(model, ids, dtype="fp8"))
    assert exact_logprobs(converted, ids, dtype="float32").equal(exact_logprobs(model, ids))


def test_adapters_that_come_after_the_conversion():
    config = LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    model = get_peft_model(convert_to_fp8(make_model()), config)
    assert_exact(model, RolloutEngine.from_model(model).generate_group(PROMPT, **CALL).to_tensors())
    model.add_adapter("dora", LoraConfig(target_modules=["up_proj"], use_dora=True))
    with pytest.raises(ValueError, match="up_proj has a PEFT adapter other than plain LoRA"):
        model(torch.tensor([PROMPT]))


@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_may_be_resized_after_the_conversion(tied):
    first, last = (make_model(tie_word_embeddings=tied) for _ in range(2))
    convert_to_fp8(first).resize_token_embeddings(200)
    last.resize_token_embeddings(200)
    ids = torch.tensor([[3, 50, 199]])
    assert first(ids).logits.equal(convert_to_fp8(last)(ids).logits)


def test_an_episode_is_replayed_with_its_temperature_and_types(model):
    engine = RolloutEngine.from_model(model, dtype="bfloat16", kv_dtype="float16")
    episode = engine.generate_hogwild(PROMPT, **EPISODE)
    tensors, replayed = episode.to_tensors(), episode_logprobs(model, episode)
    assert replayed.equal(episode_logprobs(model, episode, 0.6, "bfloat16", kv_dtype="float16"))
    assert (replayed - tensors.tempered_logprobs).abs().median() < 1e-4
    assert (episode_logprobs(model, episode, 1.0) - tensors.raw_logprobs).abs().median() < 1e-4


def test_an_episode_s_tensors_are_no_input(model, engine):
    episode = engine.generate_hogwild(PROMPT, **EPISODE)
    whole = episode.to_tensors()
    copies = (whole.to("cpu"), pickle.loads(pickle.dumps(whole)), episode.survivors().to_tensors())
    for tensors in (whole, *copies):
        assert list(dict(tensors)) == KEYS[1:] and "input_ids" not in tensors
        assert tensors.completion_ids.tolist() == [worker.token_ids for worker in episode]
        assert tensors.completion_mask.all() and "logprobs" in repr(tensors)
        with pytest.raises(AttributeError, match="episode_logprobs"):
            _ = tensors.input_ids
        with pytest.raises(KeyError, match="episode_logprobs"):
            _ = tensors["input_ids"]
        with pytest.raises(ValueError, match="episode_logprobs"):
            exact_logprobs(model, tensors)
        with pytest.raises(ValueError, match="input_ids"):
            model(**tensors)
