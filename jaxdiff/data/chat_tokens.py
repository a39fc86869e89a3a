"""The tokens of a chat: its template's text, in which no message can spell a special token."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxdiff.data import chat_templates
from jaxdiff.data.conventions import FixedPrompt
from jaxdiff.data.conversations import Message
from jaxdiff.data.tokenizer import Tokenizer

_PRIVATE_USE = range(0xF0000, 0x110000)  # characters that no template holds


def encode(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    variables: Mapping[str, Any] = {},
    date: str = "",
    answer: str = "",
) -> list[int]:
    """Returns the tokens of the messages in the chat template, followed by the start of an answer.

    They are those of `apply_chat_template` in `transformers`, except where a message or the answer
    spells a special token. That stays text, so that it cannot end its turn or open another.
    """
    assert tokenizer.conventions
    taken = _characters([answer, dict(variables), *messages])
    free = (chr(code) for code in _PRIVATE_USE if chr(code) not in taken)
    stand_ins: dict[str, str] = {}  # by the spelling that each hides from the template

    def hidden(value: Any) -> Any:
        if isinstance(value, dict):
            return {hidden(key): hidden(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(hidden, value))
        if type(value) is not str:
            return value
        parts = []
        done = 0
        for first, last in tokenizer.special_spans(value):
            spelling = value[first:last]
            stand_ins[spelling] = stand_ins.get(spelling) or next(free)
            parts += [value[done:first], stand_ins[spelling]]
            done = last
        return "".join(parts) + value[done:]

    rendered = chat_templates.render(
        tokenizer.conventions, hidden(messages), date, variables=hidden(dict(variables))
    )
    rendered += hidden(str(answer))
    spellings = {stand_in: spelling for spelling, stand_in in stand_ins.items()}
    text = ""
    is_quoted: list[bool] = []
    for part in re.split(f"([{''.join(spellings)}])", rendered) if spellings else [rendered]:
        text += spellings.get(part, part)
        is_quoted += [part in spellings] * len(spellings.get(part, part))
    ids = []
    spell = functools.cache(lambda spelling: tokenizer.encode_continuations([spelling])[0])
    for token, first, last in tokenizer.with_spans(text):
        is_spelt = token in tokenizer.special and any(is_quoted[first:last])
        ids += spell(text[first:last]) if is_spelt else [token]
    return ids


def _characters(value: Any) -> set[str]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return set().union(*map(_characters, value))
    return set(str(value))


def encode_in_fixed_prompt(
    tokenizer: Tokenizer, prompt: FixedPrompt, source: str
) -> tuple[list[int], list[int], list[int]]:
    """Returns the tokens before the source, its own, and those after it."""
    source = source.strip() if prompt.trims else source
    text = prompt.before + source + prompt.after
    before, own, after = [], [], []
    for token, first, last in tokenizer.with_spans(text):
        if first >= len(prompt.before) + len(source):
            after.append(token)
        elif last <= len(prompt.before):
            before.append(token)
        elif token in tokenizer.special:
            own += tokenizer.encode_continuations([text[first:last]])[0]
        else:
            own.append(token)
    return before, own, after
