"""The pages of the manual, and their code samples."""

import re
import shlex
from pathlib import Path

from rollout_engine.cli.main import main

ROOT = Path(__file__).resolve().parents[1]
PAGES = {page.name: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def text(page):
    return PAGES[page].read_text(encoding="utf-8")


def section(page, heading):
    """From the heading to the end of the page."""
    return text(page).split(f"# {heading}\n")[1]


def samples(page, language="py(?:thon)?"):
    return re.findall(rf"```{language}\n(.*?)```", text(page), re.DOTALL)


def commands():
    """The arguments of each command in the manual that samples from a model."""
    return [
        shlex.split(line, comments=True)[1:]
        for page in PAGES
        for code in samples(page, "sh")
        for line in code.replace("\\\n", "").splitlines()
        if re.match("rollout-engine (generate|hogwild) --model", line)
    ]


def run_command(arguments, tmp_path, monkeypatch, capfd):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 0
    assert capfd.readouterr().out or (tmp_path / "rollouts.jsonl").stat().st_size


def run_samples(page, on_ray=False, with_ranks=True, **given):
    """In order, since a sample may go on from those above it.

    Ray may only start under isolated.sh, so `on_ray` runs just the samples that start it, and
    otherwise those are left out.
    """
    namespace, seen = given, {}
    for code in samples(page):
        if ("ReplicaPool" in code) == on_ray and (with_ranks or "tensor_parallel" not in code):
            exec(code, namespace)
            seen[namespace["engine"]] = namespace["engine"].stats().generated_tokens
    for engine in seen:
        engine.close()
    assert min(seen.values()) > 0
