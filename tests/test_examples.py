"""The GRPO example: its rewards, its splits, its gradient, and a short run."""

import json
import random
import sys
from collections import Counter
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny import make_model, random_ids

from rollout_engine import RolloutEngine
from rollout_engine.training import exact_logprobs

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import grpo
import small_model
from policy_loss import completion_logprobs
from settings import DEFAULTS, parse
from tasks import Problem, digit_sum, draw, reward

BRIEF = small_model.Recipe(width=32, layers=1, steps=120, batch_size=8, learning_rate=1e-2)
each_model = pytest.mark.parametrize("settings", DEFAULTS.values(), ids=["smollm2", "small"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Tom has 9 + 12 = 21 pens.", 1),
        ("a7=7,b3=10,c9=19,d2=21,#21", 1),
        ("21.0", 1),
        ("Tom has 22 pens.", 0),
        ("Tom has pens.", 0),
        ("", 0),
        ("121", 0),
        ("-21", 0),
        ("0.21", 0),
        ("21.5", 0),
        ("1,021", 0),
        ("21, or perhaps 20", 0),
        (" ".join(map(str, range(100))), 0),
    ],
)
def test_only_the_last_number_counts(text, expected):
    assert reward(Problem("", 21, "12+9"), text, finished=True) == expected


def test_a_reply_that_was_cut_off_earns_nothing():
    assert reward(Problem("", 21, "12+9"), "9 + 12 = 21", finished=False) == 0


@each_model
def test_answers_are_right_and_cannot_be_guessed(settings):
    problems = draw(settings.task, "held-out", settings.held_out_prompts)
    assert all(problem.answer == eval(problem.calculation) for problem in problems)
    assert max(Counter(problem.answer for problem in problems).values()) < 0.08 * len(problems)
    assert not any(reward(problem, str(problem.prompt), finished=True) for problem in problems)


@each_model
def test_splits_share_no_prompt_and_no_calculation(settings):
    sizes = {
        "training": settings.training_prompts,
        "tuning": settings.held_out_prompts,
        "held-out": settings.held_out_prompts,
    }
    if settings.model == "small":
        sizes["supervised"] = small_model.RECIPE.steps * small_model.RECIPE.batch_size
    splits = [draw(settings.task, split, size) for split, size in sizes.items()]
    for one, other in combinations(splits, 2):
        assert not {str(p.prompt) for p in one} & {str(p.prompt) for p in other}
        assert not {p.calculation for p in one} & {p.calculation for p in other}


def test_scratchpad():
    def written(slip_rate, quit_rate):
        recipe = small_model.Recipe(slip_rate=slip_rate, quit_rate=quit_rate)
        return small_model.scratchpad(Problem("a7b3c9d2=", 21, ""), recipe, random.Random(0))

    assert written(0, 0) == "a7=7,b3=10,c9=19,d2=21,#21"
    assert written(0, 1) == "a7=7,#7"
    assert written(1, 1) in ("a7=6,#6", "a7=8,#8")


@pytest.mark.parametrize("logprobs_of", [exact_logprobs, completion_logprobs])
def test_a_step_follows_the_plain_formula(logprobs_of):
    model = make_model()
    prompts = [random_ids(length, seed=length) for length in (1, 9, 5)]
    with RolloutEngine.from_model(model) as engine:
        groups = engine.generate_groups(
            prompts, n=4, max_new_tokens=12, temperature=0.7, stop_token_ids=[*range(40)], seed=0
        )
    assert all(len({len(rollout.token_ids) for rollout in group}) > 1 for group in groups)
    rewards = torch.tensor([[1.0, 0, 0, 0], [0, 1, 1, 0], [1, 1, 1, 1]])

    terms = []
    for group, row in zip(groups, rewards, strict=True):
        packed = logprobs_of(model, group.to_tensors())
        for rollout, value, got in zip(group, row, packed, strict=True):
            ids = rollout.token_ids
            logits = model(torch.tensor([group.prompt_ids + ids])).logits[0, -len(ids) - 1 : -1]
            logprobs = (logits / 0.7).log_softmax(-1)[range(len(ids)), ids]
            torch.testing.assert_close(got[: len(ids)], logprobs, atol=1e-4, rtol=0)
            terms.append(-logprobs * (value - row.mean()) / (row.std() + 1e-6))
    gradient = torch.autograd.grad(torch.cat(terms).mean(), list(model.parameters()))
    gradient = torch.cat([part.flatten() for part in gradient])

    before = torch.nn.utils.parameters_to_vector(model.parameters())
    gap = grpo.learn(
        model, torch.optim.SGD(model.parameters(), lr=1.0), groups, rewards, logprobs_of
    )
    moved = before - torch.nn.utils.parameters_to_vector(model.parameters())
    torch.testing.assert_close(moved, gradient / gradient.norm().clamp(min=1), atol=1e-5, rtol=1e-3)
    assert gap.tokens == len(torch.cat(terms))


def test_a_short_run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(small_model, "RECIPE", BRIEF)
    # So briefly trained a model is seldom right; this reward makes sure that every step moves it.
    monkeypatch.setattr(grpo, "reward", lambda problem, text, finished: float(len(text) % 2))
    log, saved, timeline = tmp_path / "log.jsonl", tmp_path / "saved", tmp_path / "timeline.png"
    flags = ["--model=small", "--steps=3", f"--log={log}", f"--save={saved}"]
    settings = parse([*flags, f"--timeline={timeline}"])
    grpo.train(replace(settings, prompts_per_step=4, held_out_prompts=8, learning_rate=1e-3))

    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert [r["kind"] for r in records] == ["settings", "evaluation", *["step"] * 3, "evaluation"]
    assert all(record["format_version"] == 1 for record in records)
    assert all(record["max_gap"] == 0 for record in records[2:5])
    assert timeline.read_bytes().startswith(b"\x89PNG")

    (cached,) = (tmp_path / "rollout_engine").iterdir()
    before, after = (load_file(folder / "model.safetensors") for folder in (cached, saved))
    assert (before["lm_head.weight"] - after["lm_head.weight"]).abs().max() > 1e-3
    with RolloutEngine.from_pretrained(saved) as engine:
        assert engine.generate_group(draw(digit_sum, "tuning", 1)[0].prompt, seed=0)[0].text

    plot_curves = pytest.importorskip("plot_curves")
    plot_curves.draw([plot_curves.read(log)], tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_with_every_method(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(small_model, "RECIPE", BRIEF)
    monkeypatch.setattr(grpo, "reward", lambda problem, text, finished: float(len(text) % 2))
    flags = ["--prune=head", "--oversample=2", "--lenience=2", f"--log={tmp_path / 'log'}"]
    settings = parse(["--model=small", "--steps=12", *flags])
    sizes = {"training_prompts": 6, "prompts_per_step": 2, "held_out_prompts": 8}
    grpo.train(replace(settings, **sizes, detect_at=2, max_new_tokens=40))
    *steps, last = map(json.loads, (tmp_path / "log").read_text().splitlines()[1:])
    assert all(any(step[name] for step in steps) for name in ("stale", "reused"))
    assert 0 < last["auc"] < 1


@pytest.mark.parametrize(("flags", "bound"), [(["--fp8", "--no-exact"], 0.01), (["--fp8"], 0)])
def test_a_run_in_fp8(tmp_path, monkeypatch, flags, bound):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(small_model, "RECIPE", replace(BRIEF, steps=1))
    monkeypatch.setattr(grpo, "reward", lambda problem, text, finished: float(len(text) % 2))
    settings = parse(["--model=small", "--steps=3", f"--log={tmp_path / 'log'}", *flags])
    grpo.train(replace(settings, prompts_per_step=2, held_out_prompts=4, max_new_tokens=20))
    steps = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()[2:5]]
    assert all(step["mean_gap"] <= bound for step in steps)


def test_the_cache_keeps_whole_models_by_recipe(tmp_path, monkeypatch):
    def interrupted(recipe, texts, folder):
        folder.mkdir()
        raise KeyboardInterrupt

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    recipe = replace(BRIEF, steps=1)
    folder = small_model.checkpoint(recipe)
    monkeypatch.setattr(small_model, "_train", interrupted)
    assert small_model.checkpoint(recipe) == folder
    with pytest.raises(KeyboardInterrupt):
        small_model.checkpoint(replace(recipe, seed=1))
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model=gpt2", "invalid choice"),
        ("--steps=0", "no integer from 1"),
        ("--seed=-1", "no integer from 0"),
        ("--log=.", "is a folder"),
        ("--log=missing/log.jsonl", "there is no folder missing"),
        ("--timeline=steps.txt", "does not end in .png"),
        (f"--save={__file__}/model", "is not a folder"),
    ],
)
def test_bad_flags(flag, message, capsys):
    with pytest.raises(SystemExit):
        parse([flag])
    assert message in capsys.readouterr().err


def test_the_baseline_has_the_trainers_logprobs_and_stops_at_the_reward(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(small_model, "RECIPE", BRIEF)
    log = tmp_path / "log.jsonl"
    settings = parse(["--model=small", "--transformers", "--until=0", f"--log={log}"])
    grpo.train(replace(settings, prompts_per_step=3, held_out_prompts=4, evaluate_every=2))
    steps = [r for r in map(json.loads, log.read_text().splitlines()) if r["kind"] == "step"]
    assert len(steps) == 2 and all(step["max_gap"] < 1e-4 and not step["stale"] for step in steps)
