"""Reads a record as a conversation. It travels on as JSON text, so that it is hashed and batched like any document."""

import ast
import json
from collections.abc import Collection, Iterator
from typing import Any

from ..errors import InputError

MESSAGES, PAIR, TOOLS = "messages", ("prompt", "completion"), "tools"
ROLES = ("system", "user", "assistant", "tool")


def chat_columns(found: Collection[str], where: str) -> list[str]:
    """Choose among a table's columns."""
    if MESSAGES not in found and not set(PAIR) <= set(found):
        raise InputError(
            f"{where}: a chat needs `messages`, or `prompt` and `completion`, not {str(list(found))[:200]}"
        )
    return [name for name in (MESSAGES, *PAIR, TOOLS) if name in found]


def conversation_of(record: dict[str, Any], where: str) -> str:
    """Return the messages and any tools, or an empty string if there are no messages."""
    chat_columns(record, where)
    if record.get(MESSAGES) is not None or not set(PAIR) <= record.keys():
        messages = _parsed(record.get(MESSAGES) or [], MESSAGES, where)
    else:
        messages = []
        for name, role in zip(PAIR, ("user", "assistant"), strict=True):
            part = record[name] or ""
            messages += part if isinstance(part, list) else [{"role": role, "content": part}]
        messages = messages if record[PAIR[1]] else []
    for number, message in enumerate(messages, 1):
        content = message.get("content") if isinstance(message, dict) else None
        is_message = isinstance(message, dict) and isinstance(message.get("role"), str)
        if not (is_message and (isinstance(content, str) or (content is None and message.get("tool_calls")))):
            raise InputError(f'{where}: message {number} must be like {{"role": "user", "content": "..."}}')
    # A table gives every message every key that any has.
    messages = [{"content": ""} | {key: value for key, value in each.items() if value is not None} for each in messages]
    for message in messages:  # or a turn of "Assistant" would not be scored
        if (role := message["role"].strip().rstrip(".:").lower()) in ROLES:
            message["role"] = role
    tools = _parsed(record.get(TOOLS) or [], TOOLS, where) or None
    return json.dumps([messages, tools], ensure_ascii=False, default=str) if messages else ""


def _parsed(value: Any, name: str, where: str) -> list[Any]:
    """Return a list, which a CSV file holds as JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        raise InputError(f"{where}: `{name}` must be a list")
    return value


def documented_functions(source: bytes) -> Iterator[dict[str, str]]:
    """Make chats of a Python module: a function's summary asks, and its code without the docstring answers."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef) and (summary := ast.get_docstring(node)) and node.body[1:]:
            node.body = node.body[1:]
            yield dict(zip(PAIR, (summary.splitlines()[0], ast.unparse(node)), strict=True))
