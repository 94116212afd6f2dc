"""The pages of the manual, and their code samples."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = {page.name: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def text(page):
    return PAGES[page].read_text(encoding="utf-8")


def section(page, heading):
    """From the heading to the end of the page."""
    return text(page).split(f"# {heading}\n")[1]


def samples(page, language="py(?:thon)?"):
    return re.findall(rf"```{language}\n(.*?)```", text(page), re.DOTALL)


def run_samples(page, on_ray=False, **given):
    """In order, since a sample may go on from those above it.

    Ray may only start under isolated.sh, so `on_ray` runs just the samples that start it, and
    otherwise those are left out.
    """
    namespace, seen = given, {}
    for code in samples(page):
        if ("ReplicaPool" in code) == on_ray:
            exec(code, namespace)
            seen[namespace["engine"]] = namespace["engine"].stats().generated_tokens
    for engine in seen:
        engine.close()
    assert min(seen.values()) > 0
