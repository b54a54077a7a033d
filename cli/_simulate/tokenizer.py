"""A model's own tokenizer and chat template, from transformers."""

import inspect
import os
from pathlib import Path
from typing import Any

from .chat import Chat

_MOST_QUOTED = 200  # Characters of another library's error.


class TokenizerError(ValueError):
    """The tokenizer is at fault, and not the record that first needed it."""


class Tokenizer:
    """Turns text and chats into tokens. Its methods raise `ValueError`."""

    def __init__(self, name: str) -> None:
        """`name` is a folder, a file in that folder, or a name on the hub."""
        self._name = name
        self._inner = _load(name)
        self._reads_parts = self._probe_parts()
        template = str(self._inner.chat_template)
        self._knows_developer = "'developer'" in template or '"developer"' in template
        # A log's template variables must not set these, since one of them is the template itself.
        parameters = inspect.signature(self._inner.apply_chat_template).parameters
        self._reserved = {*parameters, "messages"}

    def text(self, text: str, special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("its text is not valid Unicode; save the log as UTF-8") from None
        tokens: list[int] = self._inner.encode(text, add_special_tokens=special_tokens)
        return tokens

    def chat(self, chat: Chat) -> list[int]:
        if not self._inner.chat_template:
            fix = "give a tokenizer that has one with --tokenizer"
            raise TokenizerError(f"{self._name} has no chat template; {fix}")
        try:
            text = self._apply_template(chat)
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the chat template refuses it: {_first_line(error)}") from None
        return self.text(text, chat.add_special_tokens)

    def _apply_template(self, chat: Chat) -> str:
        messages = [each.plain(self._reads_parts, self._knows_developer) for each in chat.messages]
        tools = None if chat.tools is None else [tool.plain() for tool in chat.tools]
        variables = {
            name: value for name, value in chat.variables().items() if name not in self._reserved
        }
        text: str = self._inner.apply_chat_template(
            messages,
            tools=tools,
            documents=chat.documents,
            add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
            continue_final_message=chat.continue_final_message,
            tokenize=False,
            **variables,
        )
        return text

    def _probe_parts(self) -> bool:
        """Whether the template takes content as a list. Others raise, drop it or print the list."""
        message = {"role": "user", "content": [{"type": "text", "text": "a-probe"}]}
        try:
            text = self._inner.apply_chat_template([message], tokenize=False)
        except Exception:
            return False
        return "a-probe" in text and "'a-probe'" not in text and '"a-probe"' not in text


def _load(name: str) -> Any:
    # The warnings of transformers are about running models, which is not done here.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        import jinja2  # noqa: F401 - templates need it, and transformers does not require it
        from transformers import AutoTokenizer
    except ImportError as error:
        raise TokenizerError(
            f"a log of text needs the model's tokenizer, and {error.name} is not installed;"
            " run `pip install transformers jinja2`"
        ) from None
    folder = _local_folder(name)
    fix = "give its folder or its name on the hub with --tokenizer"
    absent = TokenizerError(f"{name} comes with no tokenizer; {fix}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(str(folder or name), trust_remote_code=False)
    except Exception as error:  # The errors of the hub and of each format share no base class.
        if folder and not any(folder.glob("*token*")):
            raise absent from None
        cause = _first_line(error)
        raise TokenizerError(f"cannot load the tokenizer of {name} ({cause}); {fix}") from None
    # From a config.json alone, transformers makes a tokenizer with next to no vocabulary.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise absent
    return tokenizer


def _local_folder(name: str) -> Path | None:
    """The folder that `name` is, or that it is a file in. None for a name on the hub."""
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        return path.parent
    if os.path.isdir(path):
        return path
    return None


def _first_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return line[:_MOST_QUOTED] or type(error).__name__
