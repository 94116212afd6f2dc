"""The manual's samples and the GRPO example, as they run for a user who has a GPU."""

import json

import grpo
import pytest
import torch
from manual import PAGES, commands, run_command, run_samples, samples
from settings import parse


@pytest.mark.parametrize("page", [p for p in PAGES if samples(p) and p != "trainers.md"])
def test_python_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_samples(page, with_ranks=torch.cuda.device_count() >= 3)


@pytest.mark.parametrize("arguments", commands(), ids=lambda arguments: arguments[0])
def test_commands_run(arguments, tmp_path, monkeypatch, capfd):
    run_command(arguments, tmp_path, monkeypatch, capfd)


@pytest.mark.parametrize(
    ("flags", "largest_gap"), [([], 1e-3), (["--exact"], 0), (["--exact", "--fp8"], 0)], ids=str
)
def test_the_examples_trainer_agrees_with_its_rollouts(flags, largest_gap, tmp_path):
    log = tmp_path / "log.jsonl"
    grpo.train(parse(["--model", "small", "--steps", "3", "--log", str(log), *flags]))
    records = map(json.loads, log.read_text().splitlines())
    gaps = [record["max_gap"] for record in records if "max_gap" in record]
    assert len(gaps) == 3 and max(gaps) <= largest_gap
