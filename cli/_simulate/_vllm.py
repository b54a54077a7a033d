"""vLLM's conversions of its other APIs to a chat request. Each gives that request's fields."""

import sys
from types import SimpleNamespace
from typing import Any

from pydantic_core import to_jsonable_python
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.utils import (
    construct_input_messages,
    construct_tool_dicts,
    should_continue_final_message,
)


def from_messages(body: dict[str, Any]) -> dict[str, Any]:
    # A log may leave out these two fields, which do not change the prompt.
    request = AnthropicMessagesRequest.model_validate({"model": "any", "max_tokens": 1} | body)
    chat = AnthropicServingMessages.to_chat_completion_request(request)
    fields = {
        "messages": chat.messages,
        "tools": chat.tools,
        "reasoning_effort": chat.reasoning_effort,
        "chat_template_kwargs": chat.chat_template_kwargs,
    }
    return dict(to_jsonable_python(fields))


def from_responses(body: dict[str, Any]) -> dict[str, Any]:
    request = ResponsesRequest.model_validate(body)
    messages = construct_input_messages(
        request_instructions=request.instructions, request_input=request.input
    )
    any_model: Any = SimpleNamespace(max_model_len=sys.maxsize)
    fields = {
        "add_special_tokens": request.build_tok_params(any_model).add_special_tokens,
        "messages": messages,
        "tools": construct_tool_dicts(request.tools, request.tool_choice),
        "continue_final_message": should_continue_final_message(request.input),
        "reasoning_effort": request.reasoning.effort if request.reasoning else None,
        "chat_template_kwargs": body.get("chat_template_kwargs"),
    }
    return dict(to_jsonable_python(fields))
