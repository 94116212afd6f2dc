"""Counters, logs, profiler ranges and the timeline."""

import logging

import nvtx
import pytest
from matplotlib.image import imread
from tiny import drain, random_ids

from rollout_engine import RolloutEngine
from rollout_engine.profiling import phase

pytestmark = pytest.mark.usefixtures("one_token_a_step")

PROMPT = random_ids(21)
ENDLESS = {"max_new_tokens": 9, "ignore_eos": True}


def test_stats_show_the_queue(model):
    engine = RolloutEngine.from_model(model, max_running=4)
    for _ in range(3):
        engine.submit(PROMPT, n=4, **ENDLESS)
    assert (engine.stats().running_sequences, engine.stats().waiting_sequences) == (0, 12)
    engine.step()
    engine.step()
    stats = engine.stats()
    assert (stats.running_sequences, stats.waiting_sequences) == (4, 8)
    assert (stats.generated_tokens, stats.kv_tokens_in_use) == (8, 16 + 4 * 16)


def test_logging(model, caplog, capsys):
    with caplog.at_level(logging.INFO, "rollout_engine"):
        engine = RolloutEngine.from_model(model)
        engine.generate_group(PROMPT, **ENDLESS)
        engine.sleep(2)
        engine.update_weights(model, version=17)
        engine.wake()
    for message, part in zip(
        caplog.messages, ["llama", "level 2", "version 17", "awake"], strict=True
    ):
        assert part in message
    assert capsys.readouterr() == ("", "")


def test_each_phase_has_a_range(model, monkeypatch):
    ranges, names = [], ["load", "prompts", "schedule", "forward", "sample", "update", "results"]
    names += ["sleep", "write weights", "wake"]
    name_of, enter = {phase(name): name for name in names}, nvtx.annotate.__enter__
    monkeypatch.setattr(
        nvtx.annotate, "__enter__", lambda self: ranges.append(name_of[self]) or enter(self)
    )
    engine = RolloutEngine.from_model(model)
    engine.generate_group(PROMPT, max_new_tokens=1)
    engine.sleep()
    engine.update_weights(model)
    engine.wake()
    assert ranges == names


def test_the_timeline_has_a_bar_for_each_rollout(model, tmp_path):
    engine = RolloutEngine.from_model(model, max_running=6)
    engine.submit(PROMPT, **ENDLESS)  # from before the recording
    with engine.record_timeline() as timeline:
        first = engine.submit(PROMPT, n=5, max_new_tokens=20, stop_token_ids=range(20), seed=0)
        second, third = (engine.submit(PROMPT, n=2, **ENDLESS) for _ in range(2))
        engine.score(PROMPT, [1])
        engine.abort(third)
        engine.update_weights(model)
        groups = drain(engine)
    engine.generate_group(PROMPT, **ENDLESS)

    assert [(bar.group, bar.tokens, bar.finish_reason) for bar in timeline.bars] == [
        (number, len(rollout.token_ids), rollout.finish_reason)
        for number, ticket in enumerate([first, second, third])
        for rollout in groups[ticket]
    ]
    for bar in timeline.bars[:7]:
        assert 0 <= bar.queued < bar.first_token <= bar.finished <= timeline.seconds
    assert timeline.bars[-1].first_token is None
    assert [version for _, version in timeline.updates] == [1]
    timeline.save(tmp_path / "step.png")
    pixels = (imread(tmp_path / "step.png")[..., :3] * 255).round()
    assert (pixels == (0x24, 0x71, 0xA3)).all(-1).mean() > 0.01  # the colour of "stop"


def test_an_empty_timeline_is_drawn_too(engine, tmp_path):
    with engine.record_timeline() as timeline:
        timeline.save(tmp_path / "step.svg")
    assert "0 rollouts" in (tmp_path / "step.svg").read_text()
