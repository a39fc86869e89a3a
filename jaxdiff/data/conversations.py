"""A chat as a source."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

Message = dict[str, Any]  # a `role`, a `content`, and whatever else a chat template reads


class Conversation(str):
    """The `messages` that a model is to answer.

    As a string it is what a model with no chat template reads: a line `role: content` for each
    message, or the text alone of a single one. So it passes wherever a source does, but `str()`
    or any edit of it loses the messages.
    """

    messages: tuple[Message, ...]

    @classmethod
    def of(cls, messages: Sequence[Message]) -> Self:
        """Returns the conversation of these messages."""
        lines = [f"{message['role']}: {message['content']}" for message in messages]
        conversation = cls(messages[0]["content"] if len(messages) == 1 else "\n".join(lines))
        conversation.messages = tuple(messages)
        return conversation


def is_conversation(value: Any) -> bool:
    """Returns whether `value` is a list of mappings that each have a role and a content."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(x, Mapping) and {"role", "content"} <= x.keys() for x in value)


def messages_of(source: str) -> Sequence[Message]:
    """Returns a conversation's messages. Any other text is one message of the user's."""
    if isinstance(source, Conversation):
        return source.messages
    return [{"role": "user", "content": source}]


def assistant_turns(source: str, target: str) -> Iterator[tuple[str, str]]:
    """Yields each of the assistant's messages with all that came before it, and last `target`."""
    messages = messages_of(source)
    for number, message in enumerate(messages):
        if number and message["role"] == "assistant":
            yield Conversation.of(messages[:number]), message["content"]
    yield source, target


def as_json(value: Any) -> Any:
    """Returns a conversation as its messages, which are read back as one, and all else as it is."""
    if not isinstance(value, Conversation):
        return value
    return json.loads(json.dumps(value.messages, default=lambda array: array.tolist()))


def from_json(value: str | list[Message]) -> str:
    """The inverse of `as_json`, for a source."""
    return value if isinstance(value, str) else Conversation.of(value)
