"""Text to token ids and back. Text that spells a special token stays text."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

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


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, extra_tokens: Sequence[str] = ()) -> None:
        """Adds the control tokens that `backend` lacks, after its own."""
        backend.no_padding()
        backend.no_truncation()
        special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
        ids: dict[str, Any] = {}
        for role in ("pad", "bos", "eos", *extra_tokens):
            spelling = next((name for name in _SPELLINGS[role] if name in special), _SPELLINGS[role][0])
            if spelling not in special:
                backend.add_special_tokens([spelling])
            ids[role] = backend.token_to_id(spelling)
        backend.encode_special_tokens = True
        self._backend = backend
        self.vocabulary = Vocabulary(size=max(backend.get_vocab().values()) + 1, **ids)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False).strip()

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """What each token adds to the text: nothing, if it is only the start of a character."""
        stream = decoders.DecodeStream(skip_special_tokens=False)
        return [stream.step(self._backend, token) or "" for token in ids]

    def to_json(self) -> str:
        return self._backend.to_str()


def read_backend(folder: Path) -> tokenizers.Tokenizer:
    try:
        if (folder / "tokenizer.json").is_file():
            return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        if not any(folder.glob("vocab.*")):
            raise FileNotFoundError("it has no tokenizer.json. Set data.tokenizer.")
        import transformers  # Slow to import, and needed only for the older files.

        return transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer
    except Exception as error:  # tokenizers raises a bare Exception
        raise UserError(f"No tokenizer could be read from {folder}: {first_line(error)}") from error


def learn_backend(kind: str, texts: Iterable[str], size: int) -> tokenizers.Tokenizer:
    """`bpe` is byte-level, with a token for each digit; `words` splits at spaces."""
    trainer: trainers.Trainer
    if kind == "words":
        # Metaspace starts each word with ▁, so that none can spell a control token.
        backend = tokenizers.Tokenizer(models.WordLevel(unk_token="▁<unknown word>"))
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
        backend.decoder = decoders.Metaspace()
        trainer = trainers.WordLevelTrainer(vocab_size=size, special_tokens=["▁<unknown word>"], show_progress=False)
    else:
        backend = tokenizers.Tokenizer(models.BPE())
        digits = pre_tokenizers.Split(tokenizers.Regex("Ġ?[0-9]"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.ByteLevel(add_prefix_space=True), digits])
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    return backend
