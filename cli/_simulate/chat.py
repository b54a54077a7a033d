"""A chat request, and what vLLM's server makes of it before it applies the model's template."""

import json
from contextlib import suppress
from typing import Annotated, Any

from msgspec import Meta, Struct, structs
from xxhash import xxh3_64_hexdigest

# For each type of content part that is text: the field that has the text.
_TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
# Some clients start each prompt with this line. It changes every time, so vLLM drops it.
_BILLING_LINE = "x-anthropic-billing-header"


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Struct):
    function: _Function

    def plain(self) -> dict[str, Any]:
        """The tool as a template takes it, with its fields in one order whatever the client's."""
        function = structs.asdict(self.function)
        if self.function.strict is None:
            del function["strict"]
        return {"type": "function", "function": function}


class _Called(Struct):
    name: str
    arguments: Any = None


class _Call(Struct):
    function: _Called
    id: str = ""

    def plain(self) -> dict[str, Any]:
        """The call as a template takes it: with its arguments as an object, and not JSON text."""
        arguments = self.function.arguments
        with suppress(TypeError, ValueError, RecursionError):
            arguments = json.loads(arguments)
        if not isinstance(arguments, dict):
            arguments = {}
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


class _Message(Struct):
    role: str
    content: str | list[str | dict[str, Any]] | None = None
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    def parts(self) -> list[str | dict[str, Any]]:
        if isinstance(self.content, str):
            return [self.content]
        return self.content or []

    def plain(self, as_parts: bool, knows_developer: bool) -> dict[str, Any]:
        """The message as a template takes it.

        `as_parts` says that the template takes content as a list, and `knows_developer` that it has
        the role `developer`.
        """
        texts = [_text_or_stand_in(part) for part in self.parts()]
        if self.role == "system":
            texts = [_without_billing_line(text) for text in texts]
        content: object
        if as_parts and self.role != "tool":
            content = [{"type": "text", "text": text} for text in texts]
        else:
            content = "\n".join(text for text in texts if text)
        role = self.role
        if role == "developer" and not knows_developer:
            role = "system"
        reasoning = self.reasoning or self.reasoning_content
        optional = {
            "name": self.name,
            "tool_calls": [call.plain() for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
            "reasoning": reasoning,
            "reasoning_content": reasoning,
        }
        given = {name: value for name, value in optional.items() if value}
        return {"role": role, "content": content, **given}


class Chat(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    tools: list[_Tool] | None = None
    documents: list[dict[str, str]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def media(self) -> int:
        """How many parts of the messages are not text."""
        return sum(_text(part) is None for message in self.messages for part in message.parts())

    def variables(self) -> dict[str, Any]:
        """What the template is given, besides the messages and tools."""
        variables = dict(self.chat_template_kwargs or {})
        if effort := self.reasoning_effort:
            variables = {"enable_thinking": effort != "none", **variables}
            variables["reasoning_effort"] = effort
        return variables


def _text(part: str | dict[str, Any]) -> str | None:
    """A content part's text, or None if the part is an image or other media."""
    if isinstance(part, str):
        return part
    field = _TEXT_FIELDS.get(str(part.get("type")))
    return None if field is None else str(part.get(field) or "")


def _text_or_stand_in(part: str | dict[str, Any]) -> str:
    """A part's text. For media it is a digest, so that prompts with other media do not match.

    The real tokens of an image depend on the model's processor, which is not run here.
    """
    text = _text(part)
    if text is not None:
        return text
    return xxh3_64_hexdigest(json.dumps(part, sort_keys=True).encode())


def _without_billing_line(text: str) -> str:
    if text.startswith(_BILLING_LINE):
        return text.partition("\n")[2]
    return text
