"""The samples in the manual run, and the files and names that it mentions exist."""

import re
from dataclasses import fields

import pytest
from manual import PAGES, ROOT, commands, run_command, run_samples, samples, text

import rollout_engine
from rollout_engine import EngineConfig, SamplingParams, training

RUN_ELSEWHERE = ("trainers.md", "vision.md")  # in trainers/ and vision/


@pytest.mark.parametrize("page", [p for p in PAGES if samples(p) and p not in RUN_ELSEWHERE])
def test_python_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_samples(page)


@pytest.mark.parametrize("arguments", commands(), ids=lambda arguments: arguments[0])
def test_commands_run(arguments, tmp_path, monkeypatch, capfd):
    run_command(arguments, tmp_path, monkeypatch, capfd)


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES)
def test_source_files_exist(page):
    for path in re.findall(r"`(\w+/[\w/]+\.(?:py|h|cpp|sh))`", text(page)):
        assert (ROOT / path).exists() or (ROOT / "rollout_engine" / path).exists(), path


def test_every_public_name_is_documented():
    options = [field.name for field in fields(EngineConfig)]
    keywords = [field.name for field in fields(SamplingParams)]
    for page, names in (
        ("api.md", [*rollout_engine.__all__, *training.__all__, *options]),
        ("sampling.md", keywords),
    ):
        assert [name for name in names if not re.search(rf"\b{name}\b", text(page))] == []
