"""A pretrained model's tokenizer as `transformers` opens it, and what is known of it beside."""

import dataclasses
import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from jaxdiff.errors import UserError, first_line
from jaxdiff.utils.cache import remembered
from jaxdiff.utils.files import read_json

CHAT_TEMPLATE = "chat_template.jinja"
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_COPIED_CLASSES: dict[Any, str] = {"DreamTokenizer": "Qwen2Tokenizer"}  # in remote code
_VOCABULARY_FILES = ("vocab.*", "*.model")


class FixedPrompt(NamedTuple):
    """The text around every source of a run that rendered its chat template only once."""

    before: str
    after: str
    trims: bool  # whether the white space at a source's ends is dropped


@dataclass(frozen=True)
class Conventions:
    """What a tokenizer.json does not say, or no longer says once it has been exported."""

    named_tokens: dict[str, str] = field(default_factory=dict, hash=False)  # such as `bos_token`
    before: tuple[int, ...] = ()  # the tokens that the tokenizer puts around a text
    after: tuple[int, ...] = ()
    chat_template: str = ""
    date: str = ""  # for a template that writes one, so that a run's training rows stay the same
    fixed_prompt: FixedPrompt | None = None
    is_stock: bool = False  # If so, tokens become text just as in `transformers`.
    size: int = 0  # of a stock model's vocabulary, without the tokens that jaxdiff adds
    cleans_up: bool = False  # its `clean_up_tokenization_spaces`
    # The spellings of `pad`, `bos` and `mask`, for a model that is to gain no tokens.
    roles: dict[str, str] = field(default_factory=dict, hash=False)
    template_variables: dict[str, Any] = field(default_factory=dict, hash=False)  # by default

    @property
    def eos(self) -> str:
        """The end token, if the model names one."""
        return self.named_tokens.get("eos_token", "")

    @property
    def bos(self) -> str:
        """The start token, if the model names one. A token that also ends a text is its end."""
        start = self.named_tokens.get("bos_token", "")
        return "" if start == self.eos else start

    def for_a_run(self, chat: bool, template_variables: Mapping[str, Any] = {}) -> "Conventions":
        """Returns those of a new run, whose outputs are to be spelt as its targets are."""
        return Conventions(
            self.named_tokens,
            self.before,
            self.after,
            chat_template=self.chat_template if chat else "",
            date=datetime.date.today().isoformat() if "strftime" in self.chat_template else "",
            roles=self.roles,
            template_variables={**self.template_variables, **template_variables},
        )


def from_json(stored: dict[str, Any] | None) -> Conventions | None:
    """The inverse of `dataclasses.asdict`."""
    if stored is None:
        return None
    found = Conventions(**stored)
    prompt = found.fixed_prompt and FixedPrompt(*found.fixed_prompt)
    around: dict[str, Any] = {"before": tuple(found.before), "after": tuple(found.after)}
    return dataclasses.replace(found, fixed_prompt=prompt, **around)


def read(
    folder: Path, chats: bool = False, own_type: bool = False
) -> tuple[tokenizers.Tokenizer, Conventions]:
    """Returns the tokenizer of a model that `transformers` saved, with any template if it `chats`.

    `transformers` builds some tokenizers anew from their vocabularies, and theirs is what counts.
    A model of its `own_type` is unknown to `transformers`, so the tokenizer's class alone decides.
    """
    key = ["opened tokenizer", _file_versions(folder), version("transformers"), own_type]
    try:
        # Importing `transformers` takes longer than all the rest of loading a model.
        opened = remembered(key, lambda: _described(_open(folder, own_type)))
        backend = tokenizers.Tokenizer.from_str(opened["backend"])
        backend.no_padding()
        backend.no_truncation()
        framed = backend.encode("a")
    except Exception as error:  # tokenizers raises a bare Exception
        raise UserError(f"No tokenizer could be read from {folder}: {first_line(error)}") from error
    text = [place for place, sequence in enumerate(framed.sequence_ids) if sequence is not None]
    first, last = (text[0], text[-1]) if text else (len(framed.ids), len(framed.ids))
    templates = opened["chat_template"] if chats else None
    is_bpe = isinstance(backend.model, tokenizers.models.BPE)  # whose spaces are never cleaned up
    return backend, Conventions(
        named_tokens=opened["named_tokens"],
        before=tuple(framed.ids[:first]),
        after=tuple(framed.ids[last + 1 :]),
        chat_template=(templates.get("default") if type(templates) is dict else templates) or "",
        is_stock=True,
        size=max(backend.get_vocab().values()) + 1,
        cleans_up=opened["cleans_up"] and not is_bpe,
    )


def _file_versions(folder: Path) -> list[Any]:
    """Returns what changes whenever a file of the model's folder does."""
    paths = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    stats = {path: path.stat() for path in sorted(paths) if path.is_file()}
    return [
        (path.name, str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for path, stat in stats.items()
    ]


def _described(tokenizer: Any) -> dict[str, Any]:
    """Returns all that `read` takes from a tokenizer of `transformers`, as JSON."""
    named = tokenizer.special_tokens_map
    return {
        "backend": tokenizer.backend_tokenizer.to_str(),
        "chat_template": tokenizer.chat_template,
        "named_tokens": {name: token for name, token in named.items() if type(token) is str},
        "cleans_up": bool(tokenizer.clean_up_tokenization_spaces),
    }


def _open(folder: Path, own_type: bool) -> Any:
    """A tokenizer.json that names no particular class is taken as it is."""
    import transformers  # slow to import

    path = folder / "tokenizer_config.json"
    named = read_json(path).get("tokenizer_class") if path.is_file() else None
    has_vocabulary = any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES)
    if not (has_vocabulary or (folder / "tokenizer.json").is_file()):
        raise FileNotFoundError("it has no tokenizer.json. Set data.tokenizer.")
    if named in _GENERIC_CLASSES or not (named or has_vocabulary):
        return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    named = _COPIED_CLASSES.get(named, named)
    if own_type and named and named.endswith(("Tokenizer", "TokenizerFast")):
        return getattr(transformers, named.removesuffix("Fast")).from_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
