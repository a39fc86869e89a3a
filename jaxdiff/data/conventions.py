"""What a model's tokenizer_config.json says: its start and end tokens, and its chat template."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxdiff.errors import UserError, first_line, require
from jaxdiff.utils.files import read_json

CHAT_TEMPLATE = "chat_template.jinja"
_PLACEHOLDER = "\ue000"  # a private character, which no template holds


@dataclass(frozen=True)
class Chat:
    """The text around a user's one message, up to where the answer begins.

    It is rendered once and stored, since some templates write the day's date.
    """

    template: str
    before: str
    after: str
    trims: bool  # whether the template drops the white space at a message's ends


@dataclass(frozen=True)
class Conventions:
    """The tokens are spelt out, and empty where the model names none."""

    bos: str = ""
    eos: str = ""
    chat: Chat | None = None


def from_json(stored: dict[str, Any] | None) -> Conventions | None:
    """The inverse of `dataclasses.asdict`."""
    if stored is None:
        return None
    return Conventions(stored["bos"], stored["eos"], stored["chat"] and Chat(**stored["chat"]))


def read(folder: Path) -> Conventions:
    """Of a model that `transformers` saved. A token that both starts and ends a text is its end."""
    path = folder / "tokenizer_config.json"
    config = read_json(path) if path.is_file() else {}
    tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name in ("bos_token", "eos_token", "pad_token", "unk_token")
        if (token := config.get(name))
    }
    template = config.get("chat_template")
    if (folder / CHAT_TEMPLATE).is_file():
        template = (folder / CHAT_TEMPLATE).read_text("utf-8")
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    bos = tokens.get("bos_token", "")
    eos = tokens.get("eos_token", "")
    chat = _rendered(template, tokens, folder) if template else None
    return Conventions("" if bos == eos else bos, eos, chat)


def _rendered(template: str, tokens: dict[str, Any], folder: Path) -> Chat:
    from transformers.utils.chat_template_utils import render_jinja_template  # slow to import

    def around(message: str) -> str:
        conversation = [{"role": "user", "content": message}]
        texts, _ = render_jinja_template(
            [conversation], chat_template=template, add_generation_prompt=True, **tokens
        )
        return texts[0]

    try:
        bare = around(_PLACEHOLDER)
        trims = around(f" {_PLACEHOLDER} ") == bare
    except Exception as error:  # A template may raise anything.
        raise UserError(f"The chat template of {folder} fails: {first_line(error)}") from error
    parts = bare.split(_PLACEHOLDER)
    require(len(parts) == 2, f"The chat template of {folder} must hold a user's message once.")
    return Chat(template, parts[0], parts[1], trims)
