"""Sleep gives the memory back, and loses nothing but time."""

import pytest
from tiny import drain, make_model, random_ids, resident_mib, without_versions

from rollout_engine import EngineStateError, RolloutEngine

pytestmark = pytest.mark.usefixtures("one_token_a_step")

PROMPT = random_ids(37)
KEYWORDS = {"n": 3, "max_new_tokens": 20, "ignore_eos": True, "seed": 0}


@pytest.mark.parametrize("level", [1, 2])
def test_submitted_groups_go_on_after_sleep(backend, model, level):
    engine = RolloutEngine.from_model(model, backend=backend)
    expected = engine.generate_group(PROMPT, **KEYWORDS)
    kept, aborted = engine.submit(PROMPT, **KEYWORDS), engine.submit(PROMPT[1:], **KEYWORDS)
    for _ in range(5):
        engine.step()
    engine.sleep(level)
    engine.sleep(1)
    assert engine.asleep and engine.stats().kv_tokens_in_use == 0
    engine.abort(aborted)
    assert [len(rollout.token_ids) for rollout in engine.step()[0]] == [5] * 3
    for call in (engine.step, lambda: engine.submit([1]), lambda: engine.generate_group([1])):
        with pytest.raises(EngineStateError, match=r"asleep.*wake"):
            call()
    if level == 2:
        engine.update_weights(model, version=0)
    engine.wake()
    engine.wake()
    group = drain(engine)[kept]
    assert [r.token_ids for r in group] == [r.token_ids for r in expected]
    assert backend == "reference" or group == expected


@pytest.mark.parametrize("staged", [True, False])
def test_dropped_weights_come_back_only_by_a_whole_update(model, trained, staged):
    engine = RolloutEngine.from_model(model)
    engine.sleep(level=2)
    with pytest.raises(ValueError, match="missing"):
        engine.update_weights(list(trained.named_parameters())[1:], staged=staged)
    for call in (engine.wake, lambda: engine.score(PROMPT, [1])):
        with pytest.raises(EngineStateError, match=r"no weights.*update_weights"):
            call()
    engine.update_weights(trained.named_parameters(), staged=staged)
    engine.wake()
    expected = RolloutEngine.from_model(trained).generate_group(PROMPT, **KEYWORDS)
    assert without_versions(engine.generate_group(PROMPT, **KEYWORDS)) == without_versions(expected)


def test_dropping_the_weights_ends_an_update_in_place(engine, model):
    first, second, *_ = model.named_parameters()
    update = engine.begin_update(staged=False)
    update.add(*first)
    engine.sleep(level=2)
    with pytest.raises(ValueError, match="displaced"):
        update.add(*second)


@pytest.mark.parametrize("level", [0, 3, "deep", True])
def test_a_bad_level_is_named(engine, level):
    with pytest.raises((ValueError, TypeError), match="level"):
        engine.sleep(level)
    assert not engine.asleep


def test_the_system_gets_the_memory_back():
    shape = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 512}
    model = make_model(hidden_size=64, num_hidden_layers=4, vocab_size=200_000, **shape)
    weights = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
    cache = 4 * 250 * (4 * 8 * 512 * 8) / 2**20
    assert min(weights, cache) > 100
    engine = RolloutEngine.from_model(model)
    for _ in range(2):
        engine.generate_groups([random_ids(250, seed) for seed in range(4)], max_new_tokens=1)
        awake = resident_mib()
        engine.sleep(level=1)
        light = resident_mib()
        engine.sleep(level=2)
        deep = resident_mib()
        assert awake - light > cache
        assert light - deep > 0.95 * weights
        engine.update_weights(model.named_parameters())
        assert resident_mib() - deep < 1.1 * weights  # the staged copy is gone
        engine.wake()
