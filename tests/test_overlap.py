"""The host plans a step while the last one runs, and windows free their pages."""

import pytest
from tiny import TOLERANCE, core_of, drain, largest_error, make_model, random_ids

from rollout_engine import RolloutEngine

CALL = {"max_new_tokens": 40, "ignore_eos": True, "seed": 0}


def record_calls(engine):
    runner, calls = core_of(engine).model.executor.runner, []
    forward, sample = runner.forward, runner.sample

    def recorded_sample(metadata):
        calls.append("sample")
        pending = sample(metadata)
        return lambda: calls.append("wait") or pending()

    runner.forward = lambda batch: calls.append("forward") or forward(batch)
    runner.sample = recorded_sample
    return calls


@pytest.mark.parametrize(
    ("overlap", "order"),
    [
        (False, "forward sample wait " * 3),
        (True, "forward sample " + "forward wait sample " * 2 + "wait"),
    ],
)
def test_the_next_forward_pass_is_submitted_before_the_wait(model, overlap, order):
    engine = RolloutEngine.from_model(model, async_scheduling=overlap, speculation="off")
    calls = record_calls(engine)
    engine.generate_group([1], max_new_tokens=3, ignore_eos=True)
    assert calls == order.split() and engine.config.async_scheduling == overlap


@pytest.mark.parametrize("keep_kv", [False, True])
def test_updates_sleep_aborts_and_saving_see_the_same_tokens(model, trained, tmp_path, keep_kv):
    def run(overlap):
        engine, out = (
            RolloutEngine.from_model(model, async_scheduling=overlap, speculation="off"),
            [],
        )
        tickets = [engine.submit(random_ids(20, i), **CALL) for i in range(3)]
        for event in (
            lambda: engine.update_weights(trained, keep_kv=keep_kv),
            lambda: engine.abort(tickets[0]),
            lambda: engine.save_state(tmp_path / "state"),
            lambda: (engine.sleep(), engine.wake()),
        ):
            for _ in range(5):
                out += engine.step()
            event()
            core_of(engine).scheduler.audit()
        return out, drain(engine)

    assert run(overlap=True) == run(overlap=False)


@pytest.mark.parametrize("option", [{"tensor_parallel_size": 2}, {"batch_invariant": False}])
def test_what_it_does_not_work_with_is_refused(model, option):
    with pytest.raises(ValueError, match="async_scheduling"):
        RolloutEngine.from_model(model, async_scheduling=True, **option)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_window_frees_the_pages_behind_it(overlap):
    model, held = make_model("mistral", sliding_window=19), []
    options = {"kv_cache_tokens": 112, "max_step_tokens": 16, "async_scheduling": overlap}
    engine = RolloutEngine.from_model(model, speculation="off", **options)
    call = {"n": 2, "max_new_tokens": 150, "seed": 0}
    group = engine.generate_group(
        random_ids(100), progress=lambda _: held.append(engine.stats().kv_tokens_in_use), **call
    )
    assert max(held) <= 2 * 48 and largest_error(model, group) < TOLERANCE
    assert group == RolloutEngine.from_model(model).generate_group(random_ids(100), **call)


def test_scores_overlap_although_rollouts_may_be_drafted(model):
    engine = RolloutEngine.from_model(model, async_scheduling=True, max_step_tokens=16)
    calls = record_calls(engine)
    engine.score([1], random_ids(40))
    assert calls[:4] == ["forward", "sample", "forward", "wait"]
