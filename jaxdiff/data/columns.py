"""Finds the cell that a template names in a row, however deep it lies."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdiff.data.conversations import Conversation, Message
from jaxdiff.errors import UserError, require_choice

Cell = str | list[str]

_ABSENT: Any = object()
_CHAT_COLUMNS = ("messages", "conversations")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_OTHER_NAMES = {"human": "user", "observation": "tool"}  # as ShareGPT and others have them
_OTHER_NAMES |= dict.fromkeys(
    ("gpt", "model", "bot", "chatbot", "ai", "function_call"), "assistant"
)


@functools.lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Column names match whatever their case and spacing."""
    return re.sub(r"[\s_]+", "_", name.strip().casefold())


def has_columns(row: Any, columns: Sequence[str]) -> bool:
    """Whether `row` is an object in which every one of `columns` can be found."""
    return isinstance(row, Mapping) and all(_in_row(row, name) is not _ABSENT for name in columns)


def cell(row: Any, column: str) -> Cell:
    """The text or chat in `column`, or the texts of another list. A missing value is empty."""
    if type(row) is not dict and not isinstance(row, Mapping):
        raise UserError("a row must be an object with named columns.")
    value = _in_row(row, column)
    if type(value) is str and value.isascii():
        return value
    if value is _ABSENT:
        raise UserError(
            f"there is no column {column!r}. The columns are: {', '.join(_names(row))[:300]}. "
            "data.source and data.target name the ones that are read."
        )
    if messages := _messages(value):
        return Conversation.of(messages)
    if _is_list(value):
        return [_text(item, column) for item in value]
    return _text(value, column)


def joined(value: Cell) -> str:
    """A list's texts with spaces between them, leaving out the empty ones."""
    return value if isinstance(value, str) else " ".join(filter(None, value))


def _in_row(row: Mapping[str, Any], column: str) -> Any:
    value = _in_object(row, column)
    return _implied(row, column) if value is _ABSENT else value


def _reach(value: Any, path: str) -> Any:
    """Follows a dotted `path` down from `value`."""
    if not path or _is_missing(value):
        return value
    if isinstance(value, Mapping):
        return _in_object(value, path)
    if _is_list(value):
        return _in_list(value, path)
    return value if path in ("0", "-1", "*") else _ABSENT  # One text stands for a list of one.


def _in_object(fields: Mapping[str, Any], path: str) -> Any:
    found = _field_for(tuple(fields), path)
    if found is None:
        return _ABSENT
    name, rest = found
    return _reach(fields[name], rest) if rest else fields[name]


@functools.lru_cache(maxsize=1024)
def _field_for(names: tuple[Any, ...], path: str) -> tuple[Any, str] | None:
    """The field with which `path` starts, and the rest. A field's name may hold dots itself."""
    steps = path.split(".")
    for count in range(len(steps), 0, -1):
        start = ".".join(steps[:count])
        matches = [name for name in names if column_key(str(name)) == start]
        if len(matches) > 1:
            raise UserError(
                f"{' and '.join(map(str, matches))} could each be the column {start!r}."
            )
        if matches:
            return matches[0], ".".join(steps[count:])
    return None


def _in_list(items: Sequence[Any], path: str) -> Any:
    """A step into a list is an index, `*` to join it, a chat's role, or a field of each item."""
    step, _, rest = path.partition(".")
    if re.fullmatch(r"-?[0-9]+", step):
        index = int(step)
        return _reach(items[index], rest) if -len(items) <= index < len(items) else None
    if step in ("system", "user", "assistant") and (messages := _messages(items)):
        return next((each["content"] for each in reversed(messages) if each["role"] == step), None)
    found = [_reach(item, rest if step == "*" else path) for item in items]
    if any(value is _ABSENT for value in found):
        return _ABSENT
    return joined([_text(value, path) for value in found]) if step == "*" else found


def _implied(row: Mapping[str, Any], column: str) -> Any:
    """Columns that a row lacks but plainly has: SQuAD's first answer, and a chat's two sides."""
    if column == "answer":
        return _first_answer(_in_object(row, "answers"))
    messages = next(filter(None, (_messages(row.get(name)) for name in _CHAT_COLUMNS)), None)
    if column not in ("source", "target") or not messages:
        return _ABSENT
    has_reply = messages[-1]["role"] == "assistant"
    if column == "target":
        return messages[-1]["content"] if has_reply else None
    return (messages[:-1] if has_reply else messages) or None


def _first_answer(answers: Any) -> Any:
    """SQuAD's own files have a list of objects, and its copy on the Hub an object of lists."""
    if answers is _ABSENT:
        return _ABSENT
    if isinstance(answers, Mapping):
        return _reach(answers, "text.0")
    first = _reach(answers, "0")
    return _reach(first, "text") if isinstance(first, Mapping) else first


def _messages(value: Any) -> list[Message]:
    """A chat's messages as templates read them, or nothing if `value` is no chat."""
    messages = []
    for message in value if _is_list(value) else ():
        role = message.get("role", message.get("from")) if isinstance(message, Mapping) else None
        if not isinstance(role, str) or not message.keys() & {"content", "value", "tool_calls"}:
            return []
        content = message.get("content", message.get("value"))
        if _is_list(content):  # of parts, some of which may be pictures
            parts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
            content = joined([_text(part, "content") for part in parts])
        others = {k: x for k, x in message.items() if k not in ("from", "value") and x is not None}
        messages.append(others | {"role": _role(role), "content": _text(content, "content")})
    return messages


def _role(name: str) -> str:
    role = _OTHER_NAMES.get(name.strip().lower(), name.strip().lower())
    require_choice("a message's role", role, _ROLES)
    return role


def _text(value: Any, column: str) -> str:
    if _is_missing(value):
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, Mapping) or _is_list(value):
        inner = next(iter(value), "NAME") if isinstance(value, Mapping) else 0
        raise UserError(
            f"the column {column!r} holds objects or lists, not text. "
            f"Reach into it, as in {{{column}.{inner}}}."
        )
    try:
        return (value if isinstance(value, bytes) else str(value).encode()).decode()
    except UnicodeError as error:
        raise UserError(f"the column {column!r} is not valid UTF-8 text.") from error


def _names(fields: Mapping[str, Any], prefix: str = "") -> list[str]:
    names = []
    for name, value in fields.items():
        is_nested = isinstance(value, Mapping) and not prefix
        names += _names(value, f"{name}.") if is_nested else [f"{prefix}{name}"]
    return names


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray)


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float | np.floating) and math.isnan(value))
