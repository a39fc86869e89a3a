"""The text of tokens: after its prompt, within a character, and at a stop string."""

import random
from pathlib import Path

import pytest
import tokenizers
from published_models import opened
from tokenizers import decoders, models, pre_tokenizers

from jaxdiff.data import infilling
from jaxdiff.data.conventions import Conventions
from jaxdiff.data.tokenizer import Tokenizer, learn_backend
from jaxdiff.inference.detokenizer import spellings
from jaxdiff.inference.edited import Change, applied, spans_of
from jaxdiff.inference.requests import Request
from jaxdiff.inference.results import Answer, Result, at_stop
from jaxdiff.sampling.left_to_right import LeftToRight

WORDS = ["the", "river", "runs", "past", "ありがとう", "🦊🦊", "né", "\n   ", "rivers"]


def backend_of(kind):
    if kind == "byte fallback":
        folder = Path(__file__).parents[1] / "checkpoints/llama-bytes"
        return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if kind == "byte level":
        return learn_backend("bpe", ["the river runs past"], 270)
    letters = sorted(set("".join(WORDS)))
    pieces = ["[UNK]", "the", "river", *letters, *("##" + letter for letter in letters)]
    backend = tokenizers.Tokenizer(models.WordPiece({x: n for n, x in enumerate(pieces)}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.decoder = decoders.WordPiece()
    return backend


@pytest.mark.parametrize("kind", ["byte fallback", "byte level", "WordPiece"])
def test_the_prompt_and_the_streamed_pieces_join_to_the_decoding_of_all_the_ids(kind):
    backend = backend_of(kind)
    tokenizer = Tokenizer(backend, conventions=Conventions(is_stock=True))
    rng = random.Random(0)
    for _ in range(200):
        ids = backend.encode(" ".join(["the", *rng.choices(WORDS, k=5)])).ids
        ids = [token for token in ids if token not in tokenizer.special]
        whole = backend.decode(ids)
        between = [n for n in range(1, len(ids)) if "\ufffd" not in backend.decode(ids[:n])]
        start = rng.choice(between)
        end = rng.randrange(start, len(ids) + 1)
        prompt = backend.decode(ids[:start])
        # A cut within a character leaves one mark of it, after all the whole ones.
        kept = max(n for n in [*between, len(ids)] if n <= end)
        expected = whole[: len(backend.decode(ids[:kept]))] + "\ufffd" * (kept < end)
        first = rng.randrange(len(whole))
        stop = whole[first : first + rng.randrange(1, 4)]
        request = Request(ids[:start], LeftToRight(), stop=[stop], continues_source=True)

        sent = ""
        for count in range(end - start + 1):
            reason = "length" if start + count == end else None
            answer = Answer(request, 0, ids[start : start + count], reason, settled=count)
            answer = at_stop(tokenizer, answer)
            result = Result.of(tokenizer, answer)
            sent += result.settled[len(sent) :]
            if result.finish_reason:
                break
        rest = expected.removeprefix(prompt)
        assert (sent, result.finish_reason == "stop") == (rest.partition(stop)[0], stop in rest)
        parts = spellings(tokenizer, ids[start:], whole.removeprefix(prompt))
        assert prompt + b"".join(part.utf8 for part in parts).decode() == whole
        assert prompt + "".join(part.text for part in parts) == whole


@pytest.mark.parametrize(
    ("prompt", "options", "text", "reason"),
    [
        ("the river runs", {"max_new_tokens": 40, "stop": " past"}, "", "stop"),
        ("the river runs", {"max_new_tokens": 40, "stop": " mill"}, " past the old", "stop"),
        ("thanks", {"max_new_tokens": 11}, " ありが\ufffd", "length"),
        ("thanks", {"max_new_tokens": 11, "stop": "が"}, " あり", "stop"),
        ("step one", {"max_new_tokens": 40, "stop": "<|sep|>"}, "", "stop"),
    ],
)
def test_a_completion_goes_on_from_its_prompt(prompt, options, text, reason, warnings):
    result = opened("llama-bytes").generate(prompt, chat=False, **options)
    assert (result, result.finish_reason, warnings) == (text, reason, [])


def test_a_completion_keeps_its_indent():
    text = opened("llama-bytes").generate("def one():\n", chat=False, max_new_tokens=11)
    assert text.startswith("    r")


@pytest.mark.parametrize(
    ("draft", "inserted", "text"),
    [
        (infilling.OneGap.between("We saw the ", "near it."), " red", "We saw the red near it."),
        (infilling.OneGap.between("We saw the ", "near it."), "", "We saw the near it."),
        ("We saw the ___ ___ near it.", " red fox", "We saw the red fox near it."),
    ],
)
def test_a_filled_gap_has_single_spaces_around_it(draft, inserted, text):
    tokenizer = Tokenizer(backend_of("byte level"))
    given, [gap] = infilling.encode_draft(tokenizer, draft, "")
    output = [*given[:gap], *tokenizer.encode_continuations([inserted])[0], *given[gap:]]
    assert infilling.completed(tokenizer, draft, output) == text


@pytest.mark.parametrize(("source", "last"), [("the house.\r\n", 1), ("the cafe\u0301", 2)])
def test_no_edit_splits_a_grapheme(source, last):
    tokenizer = Tokenizer(backend_of("byte level"))
    end = len(tokenizer.encode([source])[0])
    change = Change(end - last, end, tokenizer.encode_continuations(["."])[0])
    assert applied(source, spans_of(tokenizer, source, [change])) == source
