"""The samples in the README and the docs run, and their links lead somewhere."""

import re
import shlex

import pytest
from manual import PAGES, ROOT, run_samples, samples

from rollout_engine.cli.main import main

ELSEWHERE = ("scaling.md", "trl.md")  # with the tests on Ray, and under TRL
COMMANDS = [
    shlex.split(line, comments=True)[1:]
    for page in PAGES
    for code in samples(page, "sh")
    for line in code.replace("\\\n", "").splitlines()
    if re.match("rollout-engine (generate|hogwild) --model", line)
]


@pytest.mark.parametrize("page", [p for p in PAGES if samples(p) and p not in ELSEWHERE])
def test_python_samples_run(page):
    assert "ReplicaPool" not in "".join(samples(page)), "Ray may only start under isolated.sh"
    run_samples(page)


@pytest.mark.parametrize("arguments", COMMANDS, ids=lambda arguments: arguments[0])
def test_commands_run(arguments, tmp_path, monkeypatch, capfd):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 0
    assert capfd.readouterr().out or (tmp_path / "rollouts.jsonl").stat().st_size


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
