"""What the stand-ins for vLLM and SGLang share: a toy model, and checks against the real source.

ROLLOUT_ENGINE_VLLM_SOURCE and ROLLOUT_ENGINE_SGLANG_SOURCE name the packages' folders. Without
them, the checks do nothing.
"""

import ast
import os
import random
from functools import cache
from pathlib import Path

VOCABULARY = 50


def toy_rollout(prompt, seed, most, stop_ids):
    """Each log-probability tells the token and the prompt, so a mix-up shows."""
    rng, tokens = random.Random(seed), []
    while len(tokens) < most and not (tokens and tokens[-1] in stop_ids):
        tokens.append(rng.randrange(VOCABULARY))
    return tokens, toy_logprobs(prompt, tokens)


def toy_logprobs(prompt, tokens):
    return [-token - sum(prompt) / 1000 for token in tokens]


def _folder(package):
    return os.environ.get(f"ROLLOUT_ENGINE_{package.upper()}_SOURCE")


@cache
def _declared(package, where):
    """The parameters of "FILES:Class.method", or the fields and methods of "FILES:Class"."""
    pattern, _, path = where.partition(":")
    owner, _, method = path.partition(".")
    members = [
        member
        for file in Path(_folder(package)).glob(pattern)
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.ClassDef) and owner in (node.name, "*")
        for member in node.body
    ]
    functions = [m for m in members if isinstance(m, ast.FunctionDef | ast.AsyncFunctionDef)]
    if not method:
        fields = [m.target.id for m in members if isinstance(m, ast.AnnAssign)]
        return fields + [function.name for function in functions]
    arguments = [function for function in functions if function.name == method][-1].args
    return [argument.arg for argument in arguments.args[1:] + arguments.kwonlyargs]


def declares(package, where, names, first=()):
    """The source has these names, and its parameters start with `first`."""
    if _folder(package):
        declared = _declared(package, where)
        assert set(names) <= set(declared), f"{where} lacks {set(names) - set(declared)}"
        assert declared[: len(first)] == list(first), f"{where} does not start with {first}"


def mentions(package, file, texts):
    """For environment variables, and the keys of replies."""
    if _folder(package):
        source = Path(_folder(package), file).read_text()
        assert not [text for text in texts if f'"{text}"' not in source], (file, texts)
