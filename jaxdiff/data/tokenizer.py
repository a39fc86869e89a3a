"""Text to token ids and back."""

import copy
import dataclasses
import functools
import itertools
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from jaxdiff.data import conventions as published
from jaxdiff.data.conventions import Conventions
from jaxdiff.errors import UserError, first_line
from jaxdiff.types import Vocabulary

LEARNED = ("bpe", "words")
_SPELLINGS = {
    "pad": ("<pad>", "[PAD]"),
    "bos": ("<s>", "[CLS]"),
    "eos": ("</s>", "[SEP]", "<|endoftext|>"),
    "mask": ("<mask>", "[MASK]"),
    "blank": ("<ctc_blank>",),
}
# Byte-level BPE spells a printable byte as itself, and the others in order from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_LEVEL = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(code): byte for code, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}), 0x100)
}


class TextRules(NamedTuple):
    """How a run reads its texts. It keeps the rules that it was trained under."""

    strips: bool = False  # whether a text loses the white space at its ends, and is cut anywhere
    reads_special: bool = True  # whether a pretrained model reads a special token's spelling as it
    splits_turns: bool = True  # whether each answer of a conversation is a training row


class Tokenizer:
    """A `tokenizers` backend, with the control tokens that a method needs."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        extra_tokens: Sequence[str] = (),
        conventions: Conventions | None = None,
        rules: TextRules | None = None,
    ) -> None:
        """Adds the control tokens that `backend` lacks, after its own.

        `conventions` are those of a pretrained model. They name the start and end tokens, which are
        otherwise found by their usual spellings.
        """
        backend.no_padding()
        backend.no_truncation()
        special = {
            token.content for token in backend.get_added_tokens_decoder().values() if token.special
        }
        ids: dict[str, Any] = {}
        for role in ("pad", "bos", "eos", *extra_tokens):
            named = conventions and (conventions.roles.get(role) or getattr(conventions, role, ""))
            spellings = (named,) if named else _SPELLINGS[role]
            spelling = next((name for name in spellings if name in special), spellings[0])
            if spelling not in special:
                backend.add_special_tokens([spelling])
            ids[role] = backend.token_to_id(spelling)
        backend.encode_special_tokens = True
        self._backend = backend
        self.vocabulary = Vocabulary(size=max(backend.get_vocab().values()) + 1, **ids)
        self.conventions = conventions
        self.rules = rules or TextRules()
        self.chat_template = conventions.chat_template if conventions else ""
        self.fixed_prompt = conventions and conventions.fixed_prompt
        self.reads_special = conventions is not None and self.rules.reads_special  # in a source
        self.is_stock = conventions is not None and conventions.is_stock
        unknown = getattr(backend.model, "unk_token", None)
        if isinstance(backend.model, models.Unigram) and self.reads_special:
            unknown = conventions and conventions.named_tokens.get("unk_token")
        self.unknown: int | None = backend.token_to_id(unknown) if unknown else None

    @functools.cached_property
    def special(self) -> set[int]:
        """The special tokens, with or without a role."""
        added = self._backend.get_added_tokens_decoder()
        return {number for number, token in added.items() if token.special}

    def with_template_variables(self, variables: Mapping[str, Any]) -> "Tokenizer":
        """Returns this tokenizer, whose chat template also gets these unless a call sets them."""
        other = copy.copy(self)
        if named := self.conventions:
            merged = {**named.template_variables, **variables}
            other.conventions = dataclasses.replace(named, template_variables=merged)
        return other

    @property
    def adds_start(self) -> bool:
        """Whether tokenizer.json puts the start token before a text."""
        return self._backend.encode("a").ids[:1] == [self.vocabulary.bos]

    def id_of(self, token: str) -> int | None:
        """Returns the id of the token that is so spelt, if there is one."""
        return self._backend.token_to_id(token)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's tokens, with none around them and no control token among them.

        A pretrained model's sentinels, such as T5's `<extra_id_0>`, are read as such.
        """
        return self._encode(self._with_sentinels, texts)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns a text's tokens as `encode` does, and where each one's characters lie."""
        encoding = self._with_sentinels.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def unknown_parts(self, text: str) -> set[str]:
        """Returns the characters or words of a text that have no token."""
        spans = zip(*self.encode_with_offsets(text), strict=True)
        parts = {text[start:end].strip() for token, (start, end) in spans if token == self.unknown}
        return {part for part in parts if self.id_of(part) != self.unknown}

    def encode_sources(self, texts: Sequence[str]) -> list[list[int]]:
        """As `encode`, but a pretrained model reads every special token, as in `transformers`."""
        if not self.reads_special:
            return self.encode(texts)
        rows = self._with_special.encode_batch_fast(texts, add_special_tokens=False)
        return [row.ids for row in rows]

    def with_spans(self, text: str) -> list[tuple[int, int, int]]:
        """Returns each token, special or not, with where its characters start and end."""
        encoding = self._with_special.encode(text, add_special_tokens=False)
        return [(token, *span) for token, span in zip(encoding.ids, encoding.offsets, strict=True)]

    def special_spans(self, text: str) -> list[tuple[int, int]]:
        """Returns where the text spells a special token, other than the unknown one."""
        special = self.special - {self.unknown}
        return [(first, last) for token, first, last in self.with_spans(text) if token in special]

    def encode_continuations(self, texts: Sequence[str]) -> list[list[int]]:
        """For texts that follow another, and so get no space put before their first word."""
        return self._encode(self._without_prefix, texts)

    @functools.cached_property
    def hidden(self) -> set[int]:
        """The special tokens that an output's text leaves out. A run may write sentinels."""
        special = self.special if self.reads_special else set()
        return special if self.is_stock else special & {self.unknown}

    def text(self, ids: Sequence[int], goes_on: bool = False, kept: Collection[int] = ()) -> str:
        """Returns what a user sees of an output, or of the rest of one that `goes_on` from a word.

        For a stock model that is `decode(ids, skip_special_tokens=True)` in `transformers`, but for
        the special tokens that are `kept`.
        """
        shown = [token for token in ids if token not in self.hidden or token in kept]
        if goes_on:
            text = self.decode_continuation(shown)
        else:
            text = self._spell(shown) if self.is_stock else self.decode(shown)
        if self.conventions and self.conventions.cleans_up:
            from transformers import PreTrainedTokenizerBase

            return PreTrainedTokenizerBase.clean_up_tokenization(None, text)  # type: ignore[arg-type]
        return text

    def decode(self, ids: Sequence[int]) -> str:
        """The text, less any space that the tokenizer put before it. Control tokens are spelt."""
        text = self._spell(ids)
        return text.strip() if self.rules.strips else text.removeprefix(self._added_space)

    def decode_continuation(self, ids: Sequence[int]) -> str:
        """With any space that parts these tokens from a word before them."""
        return self._spell([*self._a_word, *ids]).removeprefix(self._spell(self._a_word))

    def bytes_of(self, token: int) -> bytes:
        """Returns the bytes that a token adds to a word before it."""
        if token in self._byte_tokens:
            return bytes([self._byte_tokens[token]])
        text = self.decode_continuation([token])
        name = self._backend.id_to_token(token) or ""
        if "\ufffd" in text and set(name) <= _BYTE_LEVEL.keys():
            return bytes(_BYTE_LEVEL[character] for character in name)
        return text.encode()

    def continuations(self) -> list[str]:
        """What each token of the vocabulary would add to a word before it."""
        word = self._spell(self._a_word)
        rows = [[*self._a_word, token] for token in range(self.vocabulary.size)]
        texts = self._backend.decode_batch(rows, skip_special_tokens=False)
        return [text.removeprefix(word) for text in texts]

    def cut(self, ids: Sequence[int], start: int, room: int) -> int:
        """Where a piece from `start` ends: within `room` tokens, and between two characters."""
        end = start + room
        if end >= len(ids) or self.rules.strips:
            return min(end, len(ids))
        places = range(end, start, -1)
        return next((place for place in places if not self._splits_a_character(ids, place)), end)

    def _encode(self, backend: tokenizers.Tokenizer, texts: Sequence[str]) -> list[list[int]]:
        control = set(self.vocabulary.control)
        rows = (row.ids for row in backend.encode_batch_fast(texts, add_special_tokens=False))
        return [row if control.isdisjoint(row) else self._spelt_out(row) for row in rows]

    def _spelt_out(self, row: list[int]) -> list[int]:
        """T5's vocabulary has its control tokens as pieces too. They go a character at a time."""
        spelt = []
        for token in row:
            if token in self.vocabulary.control and token != self.unknown:
                for character in str(self._backend.id_to_token(token)):
                    spelt += [piece.id for piece in self._backend.model.tokenize(character)]
            else:
                spelt.append(token)
        return spelt

    def _splits_a_character(self, ids: Sequence[int], place: int) -> bool:
        """A character has up to four bytes, and each part of a split one decodes as U+FFFD."""
        before = ids[max(0, place - 3) : place]
        after = ids[place : place + 3]
        if not self._spell(before).endswith("\ufffd"):
            return False
        return self._spell([*before, *after]) != self._spell(before) + self._spell(after)

    def _spell(self, ids: Sequence[int]) -> str:
        text = self._backend.decode(ids, skip_special_tokens=False)
        if "\ufffd" in text and self._byte_tokens:
            return self._backend.decode(self._with_valid_bytes(ids), skip_special_tokens=False)
        return text

    def _with_valid_bytes(self, ids: Sequence[int]) -> list[int]:
        """Puts U+FFFD for a broken character, which would spoil its whole run of byte tokens."""
        token_for = list(self._byte_tokens)
        valid: list[int] = []
        for are_bytes, run in itertools.groupby(ids, self._byte_tokens.__contains__):
            if are_bytes:
                text = bytes(self._byte_tokens[token] for token in run).decode(errors="replace")
                valid += [token_for[byte] for byte in text.encode()]
            else:
                valid += run
        return valid

    @functools.cached_property
    def _byte_tokens(self) -> dict[int, int]:
        """The byte of each of the 256 tokens `<0x00>` to `<0xFF>`, if the vocabulary has them."""
        tokens: list[Any] = [self.id_of(f"<0x{byte:02X}>") for byte in range(256)]
        return {} if None in tokens else {token: byte for byte, token in enumerate(tokens)}

    @functools.cached_property
    def _a_word(self) -> list[int]:
        return self.encode(["a"])[0]

    @functools.cached_property
    def _added_space(self) -> str:
        """Some tokenizers put a space before a text, and do not take it off again."""
        return " " if self._spell(self._a_word) == " a" else ""

    @functools.cached_property
    def _with_special(self) -> tokenizers.Tokenizer:
        """A copy reads the spelling of a special token as that token, if the model knows it."""
        settings = json.loads(self.to_json())
        if size := self.conventions and self.conventions.size:
            settings["added_tokens"] = [x for x in settings["added_tokens"] if x["id"] < size]
        return tokenizers.Tokenizer.from_str(json.dumps(settings))

    @functools.cached_property
    def _with_sentinels(self) -> tokenizers.Tokenizer:
        """Sentinels are special tokens that have no name or role. A chat model has none."""
        if not (self.conventions and self.reads_special) or self.chat_template:
            return self._backend
        named = map(self.id_of, (*self.conventions.named_tokens.values(), "<unk>", "<mask>"))
        sentinels = self.special - {*named, *self.vocabulary.control, self.unknown}
        if not sentinels:
            return self._backend
        settings = json.loads(self.to_json())
        for token in settings["added_tokens"]:
            token["special"] &= token["id"] not in sentinels
        return _spelling_special_tokens(json.dumps(settings))

    @functools.cached_property
    def _without_prefix(self) -> tokenizers.Tokenizer:
        settings = self.to_json().replace('"add_prefix_space":true', '"add_prefix_space":false')
        backend = _spelling_special_tokens(settings)
        if isinstance(backend.normalizer, normalizers.Prepend):
            backend.normalizer = None
        return backend

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """What each token adds to the text: nothing, if it is only the start of a character."""
        stream = decoders.DecodeStream(skip_special_tokens=False)
        return [stream.step(self._backend, token) or "" for token in ids]

    def to_json(self) -> str:
        """The content of a tokenizer.json, with the control tokens that were added."""
        return self._backend.to_str()


def _spelling_special_tokens(settings: str) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(settings)
    backend.encode_special_tokens = True
    return backend


def read_backend(folder: Path) -> tokenizers.Tokenizer:
    """Returns the folder's tokenizer.json, or what `transformers` makes of its other files."""
    path = folder / "tokenizer.json"
    if not path.is_file():
        return published.read(folder)[0]
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises a bare Exception
        raise UserError(f"No tokenizer could be read from {path}: {first_line(error)}") from error


def learn_backend(kind: str, texts: Iterable[str], size: int) -> tokenizers.Tokenizer:
    """`bpe` is byte-level, with a token for each digit; `words` splits at spaces."""
    trainer: trainers.Trainer
    if kind == "words":
        # Metaspace starts each word with ▁, so that none can spell a control token.
        backend = tokenizers.Tokenizer(models.WordLevel(unk_token="▁<unknown word>"))
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        )
        backend.decoder = decoders.Metaspace()
        trainer = trainers.WordLevelTrainer(
            vocab_size=size, special_tokens=["▁<unknown word>"], show_progress=False
        )
    else:
        backend = tokenizers.Tokenizer(models.BPE())
        digits = pre_tokenizers.Split(tokenizers.Regex("Ġ?[0-9]"), "isolated")
        # The first word gets a space like the others. Always adding one keeps an indent apart
        # from none.
        backend.normalizer = normalizers.Prepend(" ")
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.ByteLevel(add_prefix_space=False), digits]
        )
        backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", left=1)])
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=size, initial_alphabet=alphabet, show_progress=False
        )
    backend.train_from_iterator(texts, trainer)
    return backend
