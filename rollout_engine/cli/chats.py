"""Turn an entry into the prompt that the engine gets, as the flags for chats ask."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rollout_engine.cli.errors import InputError
from rollout_engine.cli.media_parts import Media, Messages, with_places
from rollout_engine.cli.records import TEMPLATE_COLUMNS, Entry, fold

_MODEL_ROLES = ("assistant", "model", "gpt")  # the last two are Gemma's and ShareGPT's


@dataclass(frozen=True)
class ChatFlags:
    chat: bool = False
    system: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    drop_final_message: bool = False

    def apply(self, entry: Entry) -> Any:
        try:
            return self._prompt(entry.prompt, entry.prompt_fields, entry.media)
        except InputError as error:
            raise InputError(f"{entry.place}: {error}") from None

    def _prompt(self, prompt: Any, fields: dict[str, Any], media: Mapping[str, Media]) -> Any:
        beside: dict[str, Any] = {f"{kind}s": own.items for kind, own in media.items()}
        if isinstance(prompt, str) and (self.chat or self.system is not None):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt[0], dict):
            return self._chat(with_places(prompt, media) if media else prompt, fields) | beside
        asked = [name for name in TEMPLATE_COLUMNS if fields.get(name)]
        asked += ["--system"] if self.system is not None else []
        asked += ["--chat-template-kwargs"] if self.chat_template_kwargs else []
        asked += ["--continue-final-message"] if self.continue_final_message else []
        asked += [f"its {kind}" for kind in media if isinstance(prompt, str)]
        if asked:
            form = "text; add --chat" if isinstance(prompt, str) else "token ids"
            raise InputError(f"{asked[0]} needs chat messages, but the prompt is {form}")
        if "attention_mask" in fields:
            beside["attention_mask"] = fields["attention_mask"]
        return {"input_ids": prompt} | beside if beside else prompt

    def _chat(self, messages: Messages, fields: dict[str, Any]) -> dict[str, Any]:
        variables = fields.get("chat_template_kwargs", {})
        if not isinstance(variables, dict):
            raise InputError(f"chat_template_kwargs must be a JSON object, not {variables!r:.60}")
        own = {name: value for name, value in variables.items() if value is not None}
        continued = fields.get("continue_final_message", self.continue_final_message)
        if not continued:
            messages = self._without_answer(messages)
        return fields | {
            "messages": self._with_system(messages),
            "chat_template_kwargs": (self.chat_template_kwargs or {}) | own,
            "continue_final_message": continued,
        }

    def _without_answer(self, messages: Messages) -> Messages:
        end = len(messages)
        while end and fold(messages[end - 1]["role"]) in _MODEL_ROLES:
            end -= 1
        if end < len(messages) and not self.drop_final_message:
            raise InputError(
                "the last message is the assistant's, so the model would see the answer. If it is "
                "a reference answer, remove it or pass --drop-final-message; if the model is to "
                "go on with it, pass --continue-final-message"
            )
        if not end:
            raise InputError("--drop-final-message leaves no message")
        return messages[:end]

    def _with_system(self, messages: Messages) -> Messages:
        if self.system is None:
            return messages
        # It is padded as the others are, or the chat would no longer look like a table's.
        system = dict.fromkeys(messages[0]) | {"role": "system", "content": self.system}
        if messages[0] == system:
            return messages
        if messages[0]["role"] == "system":
            raise InputError("the chat has a system message of its own; remove that, or --system")
        return [system, *messages]
