"""Each kind of constraint in llguidance's dialect of Lark. A bad one raises ValueError."""

import json
from collections.abc import Sequence
from typing import Any

MAX_PROPERTIES = 2000  # of one object. The time to compile it grows with their square
# The layout of `json.dumps`. With free whitespace, a model can write spaces without end.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_schema_grammar(schema: str) -> str:
    tree = json.loads(schema, object_hook=_within_the_limit)
    if isinstance(own_layout := tree.get("x-guidance", {}), dict):  # or llguidance refuses it
        tree["x-guidance"] = _JSON_LAYOUT | own_layout
    return f"start: %json {json.dumps(tree)}"


def regex_grammar(regex: str) -> str:
    from llguidance import regex_to_lark

    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it
        raise ValueError("it ends with a lone backslash")
    # Without `use_ascii`, a model may answer \d with a digit of any script.
    return f"start: /{regex_to_lark(regex, use_ascii='d')}/"


def choice_grammar(strings: Sequence[str]) -> str:
    # As one terminal, since the parser takes only some thousand alternatives.
    return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, strings))}"


def without_forcing(grammar: str) -> str:
    """Text that the grammar leaves no choice about may then be written with any tokens."""
    return f'%llguidance {{"no_forcing": true}}\n{grammar}'


def _within_the_limit(node: dict[str, Any]) -> dict[str, Any]:
    if isinstance(listed := node.get("properties"), dict) and len(listed) > MAX_PROPERTIES:
        raise ValueError(
            f"an object has {len(listed):,} properties; the limit is {MAX_PROPERTIES:,}"
        )
    return node
