"""The keywords that go to a chat template, checked when they are made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rollout_engine.validation import Checked, boolean, items, wrong_type

MAX_TOOLS = 2**16


@dataclass(frozen=True, kw_only=True)
class ChatOptions(Checked):
    """They mean what they do in transformers. docs/prompts.md defines each."""

    tools: Sequence[Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool | None = None

    def __post_init__(self) -> None:
        self._check_optional("tools", _tools)
        self._check_optional("chat_template_kwargs", _variables)
        self._check_optional("continue_final_message", boolean)

    def overridden_by(self, own: "ChatOptions") -> "ChatOptions":
        """What one prompt says goes before what its call says, variable by variable."""
        variables = {**(self.chat_template_kwargs or {}), **(own.chat_template_kwargs or {})}
        given = {name: value for name, value in vars(own).items() if value is not None}
        return replace(replace(self, **given), chat_template_kwargs=variables)

    def in_effect(self) -> list[str]:
        """The names of those that ask for something."""
        return [name for name, value in vars(self).items() if value]


def _tools(name: str, value: Any) -> list[Any]:
    tools = items(name, value, MAX_TOOLS)
    for tool in tools:
        if not isinstance(tool, Mapping) and not callable(tool):
            raise wrong_type(f"each of {name}", "a JSON schema in a mapping, or a function", tool)
    return tools


def _variables(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise wrong_type(name, "a mapping from the template's variables to their values", value)
    return dict(value)
