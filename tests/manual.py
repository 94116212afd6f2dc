"""The pages of the manual, and their code samples."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def samples(page, language="py(?:thon)?"):
    text = PAGES[page].read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run_samples(page, **given):
    """In order, since a sample may go on from those above it."""
    namespace, seen = given, {}
    for code in samples(page):
        exec(code, namespace)
        seen[namespace["engine"]] = namespace["engine"].stats().generated_tokens
    for engine in seen:
        engine.close()
    assert min(seen.values()) > 0
