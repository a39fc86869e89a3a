"""Text keeps its characters from the file, through the tokenizer, the canvas and drafts, to the
output.
"""

import functools
import random

import jax
import jax.numpy as jnp
import pytest
import tokenizers
from helpers import Stub, empty_prompt, keys_for, read_lines, rows_of, write_pairs

from jaxdiff import config as configs
from jaxdiff.cli.writers import write_records
from jaxdiff.config.files import load_file
from jaxdiff.data.encoding import Encoder
from jaxdiff.data.examples import read_examples
from jaxdiff.data.infilling import completed, encode_draft
from jaxdiff.data.tokenizer import Tokenizer, learn_backend, read_backend
from jaxdiff.sampling import driver
from jaxdiff.settings import DataSettings
from jaxdiff.storage import hub
from jaxdiff.storage.ownership import Owner
from jaxdiff.training.run_settings import settle
from jaxdiff.types import Framing, Task

PIECES = [
    *[
        "the",
        "7",
        " 7",
        "had had",
        "кошка",
        "量子",
        "猫",
        "किताबें",
        "قطة",
        "แมว",
        "고양이",
        "é",
        "e\u0301",
        "👩‍🔬",
        "🙂",
    ],
    *[
        " ",
        "  ",
        "\t",
        "\n",
        "\n\n",
        "\r",
        "\u00a0",
        "\u3000",
        "\u2028",
        '"',
        ",",
        "<s>",
        "<mask>",
        "\\",
    ],
]


def random_texts(count, seed=0):
    rng = random.Random(seed)
    texts = (
        "".join(rng.choice(PIECES) * rng.choice([1, 1, 3]) for _ in range(rng.randint(1, 5)))
        for _ in range(count)
    )
    return [text for text in texts if text.strip()]


@pytest.fixture(scope="module", params=["bpe", "facebook/bart-base", "openai-community/gpt2"])
def tokenizer(request):
    if request.param == "bpe":
        return Tokenizer(learn_backend("bpe", random_texts(200, seed=1), 330), ["mask", "blank"])
    return Tokenizer(read_backend(hub.fetch(request.param, ["tokenizer.json"])), ["mask", "blank"])


def encoder_for(tokenizer, **data):
    return Encoder(DataSettings(**data), tokenizer, Framing())


def test_any_text_survives_from_a_file_to_tokens_and_back_to_a_file(tokenizer, tmp_path):
    texts = random_texts(300)
    rows = list(
        read_examples(
            write_pairs(tmp_path / "a.jsonl", zip(texts, texts, strict=True)), "source", "target"
        )
    )
    pairs = encoder_for(tokenizer, max_target_len=512).pairs(rows)
    assert [tokenizer.decode(source[1:-1]) for source, _ in pairs] == texts
    records = ({"prediction": tokenizer.decode(target)} for _, target in pairs)
    write_records(Owner().file(tmp_path / "out.jsonl"), {"prediction": str}, records)
    assert [row["prediction"] for row in read_lines(tmp_path / "out.jsonl")] == texts
    exported = tokenizers.Tokenizer.from_str(
        tokenizer.to_json()
    )  # which is what PyTorch decodes with
    assert exported.decode_batch([target for _, target in pairs]) == texts


@pytest.mark.parametrize("name", ["custom", "custom_bart", "xsum", "squad", "msnews", "msqg"])
def test_a_presets_sampler_returns_what_the_network_predicts(name):
    texts = ["Ann has code 7 7 7 2", "had had\n\n    go()", *random_texts(14)]
    tokenizer = Tokenizer(learn_backend("bpe", texts, 600), ["mask"])
    config, vocabulary = load_file(f"configs/{name}.py:small")[0], tokenizer.vocabulary
    canvases = jnp.array(
        [([vocabulary.bos, *row] + [vocabulary.eos] * 24)[:24] for row in tokenizer.encode(texts)]
    )

    def predict(
        tokens, time
    ):  # Rows may be skipped or reordered, so it knows a row by its source alone.
        return 9.0 * jnp.eye(vocabulary.size + 1)[canvases]

    class Network(Stub):
        def encode(self, source, dropout=None):
            return jnp.arange(len(texts))

        def decode(self, memory, tokens, time=None, dropout=None):
            return predict(tokens, time)[memory]

        def __call__(self, memory, ids, positions, mask, cache=None, dropout=None):
            return predict(ids, None)[memory[:, None], positions], cache

        def markov(self, hidden, previous):
            return jnp.zeros_like(hidden)

    task, net = Task(vocabulary, 22, 22, 9.0), Network(None, vocabulary.size)
    for sampler in ("verified", "confidence", "jacobi"):
        chosen = configs.sampler_for(configs.freeze(config), {"sampler": sampler}).sampler
        steps = configs.make_method(config).sampler(task, net, empty_prompt(len(texts), 22), chosen)
        output = jax.jit(functools.partial(driver.run, steps))(keys_for(len(texts)))
        assert [tokenizer.decode(row) for row in rows_of(output.tokens)] == texts
        assert not output.unfinished.any()


@pytest.mark.parametrize("room", [5, 6, 7])
def test_cuts_fall_between_characters(tokenizer, room):
    texts = ["量子力学の猫と🙂の話" * 3, *random_texts(100)]
    cut = encoder_for(tokenizer, max_source_len=room + 2, max_target_len=room + 2).pairs(
        [(x, x) for x in texts]
    )
    for text, (source, target) in zip(texts, cut, strict=True):
        assert source[1:-1] == target
        assert 0 < len(target) <= room
        assert text.startswith(tokenizer.decode(target))
    split = encoder_for(tokenizer, source="", max_target_len=room + 2).targets(texts)
    for text, (first, *others) in zip(texts, split, strict=True):
        assert tokenizer.decode(first) + "".join(map(tokenizer.decode_continuation, others)) == text


def test_a_drafts_characters_stay_as_typed(tokenizer):
    rng, texts = random.Random(0), random_texts(300)
    drafts = [
        "call f(___) now",
        "a\n___",
        "___ b",
        "  a ___ b  ",
        *("___".join(rng.sample(texts, 3)) for _ in range(60)),
    ]
    for draft in drafts:
        given, gaps = encode_draft(tokenizer, draft, "A draft")
        assert tokenizer.decode(given).replace(" ", "") == draft.replace("___", "").replace(" ", "")
        assert completed(tokenizer, draft, given) == draft.replace("___", "")
        for gap in reversed(gaps):
            given[gap:gap] = tokenizer.encode_continuations(["Z"])[0]
        assert completed(tokenizer, draft, given) == draft.replace("___", "Z")
    assert (
        tokenizer.decode(encode_draft(tokenizer, "call f(___) now", "A draft")[0]) == "call f() now"
    )
    assert completed(tokenizer, "a ___ c", tokenizer.encode(["a b c"])[0]) == "a b c"
    assert (
        completed(tokenizer, ["a", "b"], encode_draft(tokenizer, ["a", "b"], "A draft")[0]) == "a b"
    )


def test_unknown_words_are_counted_and_a_draft_keeps_them():
    tokenizer = Tokenizer(learn_backend("words", ["red blue"], 100))
    encoder = encoder_for(tokenizer)
    encoder.pairs([("red mauve", "teal blue pink")])
    assert encoder.counts["unknown_words"] == 3
    assert completed(tokenizer, "Mauve ___", tokenizer.encode(["Mauve red"])[0]) == "Mauve red"


def test_plain_text_is_sampled_unless_the_user_asks_for_greedy(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\n")

    def is_greedy(name, **changes):
        changes = {"data.train": str(tmp_path / name)} | {
            key.replace("__", "."): x for key, x in changes.items()
        }
        return settle("configs/custom.py:small", tmp_path / "run", changes)[0].sample.greedy

    write_pairs(tmp_path / "a.jsonl")
    assert [is_greedy("a.txt"), is_greedy("a.jsonl", data__source="")] == [False, False]
    assert [is_greedy("a.txt", sample__greedy=True), is_greedy("a.jsonl")] == [True, True]
