"""What a pretrained model reads, and what its user sees, against `transformers`."""

import datetime
import io
import json
import random

import pytest
import sentencepiece
import tokenizers
import transformers
from helpers import tiny_settings, write_pairs

from jaxdiff import UserError
from jaxdiff.data import chat_templates, conventions
from jaxdiff.data.conversations import Conversation
from jaxdiff.data.encoding import Encoder, TooLong
from jaxdiff.data.examples import read_examples
from jaxdiff.export import hugging_face
from jaxdiff.storage import stock
from jaxdiff.training.loop import prepare

WORDS = [
    "I",
    "like",
    "foot",
    "ball",
    "football",
    "do",
    "n't",
    "'s",
    "the",
    "cat",
    ",",
    ".",
    "?",
    "12",
    "Zoë",
    "naïve",
    "мир",
    "緑",
    "東京",
    "مرحبا",
]
CORPUS = [" ".join(random.Random(n).choices(WORDS, k=8)) for n in range(200)]
PAIRS = [(text, text) for text in CORPUS[:40]]
ODD = [" ", "  ", "\n", "\n\n", "\t", "\u00a0", "\u3000", "🙂", "~", "<", "e\u0301", "\U000f0000"]
# Like TinyLlama's, it spells the end token by name, and leaves the roles as text.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n"
    "{{ '<|' + m.role + '|>\\n' + m.content + eos_token }}\n"
    "{% endfor %}\n{% if add_generation_prompt %}\n{{ '<|assistant|>' }}\n{% endif %}"
)
KINDS = ["bytes", "qwen", "sentencepiece", "wordpiece", "t5", "code_t5"]
DECODERS = KINDS[:4]


def save_sentencepiece(path, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        hard_vocab_limit=False,
        minloglevel=2,
        vocab_size=400,
        **options,
    )
    path.write_bytes(model.getvalue())


def save(folder, kind, template=None):
    """Only the files that such a model was first published with, and so no tokenizer.json."""
    folder.mkdir(exist_ok=True)
    if kind == "sentencepiece":
        save_sentencepiece(folder / "tokenizer.model", model_type="bpe", byte_fallback=True)
        config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
    elif kind == "t5":
        save_sentencepiece(folder / "spiece.model", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
        config = {"extra_ids": 4, "clean_up_tokenization_spaces": True}
    elif kind == "wordpiece":
        learned = tokenizers.BertWordPieceTokenizer()
        learned.train_from_iterator(CORPUS, show_progress=False)
        learned.save_model(str(folder))
        config = {"tokenizer_class": "BertTokenizer", "eos_token": "[SEP]"}
        config["clean_up_tokenization_spaces"] = True
    else:
        learned = tokenizers.ByteLevelBPETokenizer()
        roberta = ["<pad>", "<s>", "</s>", "<unk>", "<mask>"]
        special = roberta if kind == "code_t5" else ["<|endoftext|>"]
        learned.train_from_iterator(CORPUS, 400, special_tokens=special, show_progress=False)
        learned.save_model(str(folder))
        config = {"tokenizer_class": "RobertaTokenizer"} if kind == "code_t5" else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    model_type = {"bytes": "gpt2", "qwen": "qwen2"}.get(kind, "t5" if "t5" in kind else "llama")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 500}
    sizes |= {"num_key_value_heads": 2, "max_position_embeddings": 512, "eos_token_id": None}
    model = transformers.AutoConfig.for_model(model_type, **sizes, decoder_start_token_id=0)
    model.save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def opened(folder, **options):
    return encoder_of(stock.read_metadata(folder, "model"), **options)


def encoder_of(model, **options):
    return Encoder(model.settings.data, model.tokenizer, model.task.framing, **options)


def draw(rng, *spellings):
    return "".join(rng.choices([*WORDS, *ODD, *[" "] * 12, *spellings * 2], k=rng.randrange(12)))


def chat_ids(peer, messages):
    return peer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("kind", KINDS)
def test_texts_have_the_ids_of_transformers_and_ids_its_text(kind, tmp_path):
    peer, encoder, rng = save(tmp_path, kind), opened(tmp_path), random.Random(0)
    for _ in range(200):
        text = draw(rng, *peer.all_special_tokens, "<s>", "<pad>")
        [ids] = encoder.sources([text])
        assert ids == peer(text)["input_ids"]
        for row in (ids, rng.choices(range(len(peer)), k=6)):
            expected = peer.decode(row, skip_special_tokens=True)
            spoils_its_neighbours = kind == "sentencepiece" and "\ufffd" in expected
            assert encoder.tokenizer.text(row) == expected or spoils_its_neighbours


@pytest.mark.parametrize("kind", DECODERS)
def test_chats_have_the_ids_of_transformers_but_no_message_can_end_its_turn(kind, tmp_path):
    peer, encoder, rng = save(tmp_path, kind, TEMPLATE), opened(tmp_path), random.Random(0)
    special = set(peer.all_special_ids) - {peer.unk_token_id} | {peer.eos_token_id}
    escapes = 0
    for _ in range(100):
        roles = ["system", "user", "assistant", "user"][rng.randrange(4) :]
        clean = [{"role": role, "content": draw(rng)} for role in roles]
        assert encoder.sources([Conversation.of(clean)]) == [chat_ids(peer, clean)]
        spelt = [{"role": role, "content": draw(rng, *peer.all_special_tokens)} for role in roles]
        ours, theirs, expected = (
            [token for token in ids if token in special]
            for ids in (
                encoder.sources([Conversation.of(spelt)])[0],
                chat_ids(peer, spelt),
                chat_ids(peer, clean),
            )
        )
        assert ours == expected
        escapes += theirs != expected
    assert escapes > 10
    assert encoder.sources(["the cat"]) == [
        chat_ids(peer, [{"role": "user", "content": "the cat"}])
    ]
    assert opened(tmp_path, use_template=False).sources(["the cat"]) == [
        peer("the cat")["input_ids"]
    ]


@pytest.mark.parametrize("kind", DECODERS)
def test_a_continuation_has_the_tokens_of_the_joined_text(kind, tmp_path):
    peer, encoder = save(tmp_path, kind, TEMPLATE), opened(tmp_path)
    plain = opened(tmp_path, use_template=False)
    assert peer.eos_token_id not in plain.with_continuation("the", f"{peer.eos_token} cat")[1]
    for source, text in [("I like", " football"), ("I like foot", "ball"), ("the cat", ".")]:
        before, own = plain.with_continuation(source, text)
        joined = peer(source + text)["input_ids"]
        assert own and before + own == (joined[:-1] if kind == "wordpiece" else joined)
        message = [{"role": "user", "content": source}]
        prompt = peer.apply_chat_template(message, add_generation_prompt=True, tokenize=False)
        before, own = encoder.with_continuation(source, text)
        assert before + own == peer(prompt + text, add_special_tokens=False)["input_ids"]


def prepared(tmp_path, pairs, **changes):
    sizes = {"model__layers": 0, "model__width": 0, "model__heads": 0, "data__tokenizer": ""}
    sizes |= {"model__neighbour_embeddings": False, "model__source_positions": False}
    changes = sizes | {"model__pretrained": tmp_path / "base", "data__max_source_len": 99} | changes
    return prepare(tiny_settings("arm", str(pairs), **changes), tmp_path / "run")


@pytest.mark.parametrize(
    ("kind", "chat"), [*((kind, False) for kind in KINDS), ("qwen", True), ("sentencepiece", True)]
)
def test_an_exports_tokenizer_gives_our_tokens_and_keeps_the_special_ones(kind, chat, tmp_path):
    dated = "{{ strftime_now('%d %b %Y') }}" + TEMPLATE
    base = save(tmp_path / "base", kind, dated if chat else None)
    model, _ = prepared(tmp_path, write_pairs(tmp_path / "pairs.jsonl", PAIRS))
    hugging_face.write_tokenizer(tmp_path / "export", model)
    hugging_face.write_configs(tmp_path / "export", model)
    peer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert base.special_tokens_map.items() <= peer.special_tokens_map.items()
    opening = list(model.task.opening) if model.network_spec.is_causal_lm else []
    rng = random.Random(0)
    for text in (draw(rng, *base.all_special_tokens * (not chat)) for _ in range(50)):
        [ours] = encoder_of(model).sources([text])
        if chat:
            assert ours == chat_ids(peer, [{"role": "user", "content": text}])
            assert peer(text)["input_ids"] == base(text)["input_ids"]
        else:
            assert ours + opening == peer(text)["input_ids"]


def test_an_export_of_qwens_network_keeps_a_tokenizer_that_is_not_qwens(tmp_path):
    pairs = write_pairs(tmp_path / "pairs.jsonl")
    sizes = {"model__layers": 1, "model__width": 8, "model__heads": 2, "data__tokenizer": "bpe"}
    model, _ = prepared(tmp_path, pairs, model__pretrained="", model__network="qwen2", **sizes)
    hugging_face.write_tokenizer(tmp_path, model)
    hugging_face.write_configs(tmp_path, model)
    [ours] = encoder_of(model).sources(["red 123"])
    peer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert peer("red 123")["input_ids"] == [*ours, *model.task.opening]


def test_a_run_keeps_t5s_sentinels_in_a_target_and_spells_the_end_token(tmp_path):
    peer = save(tmp_path / "base", "t5")
    model, _ = prepared(tmp_path, write_pairs(tmp_path / "pairs.jsonl", PAIRS))
    [ids] = model.tokenizer.encode(["<extra_id_0> the cat </s>"])
    assert ids[0] == peer.convert_tokens_to_ids("<extra_id_0>") and peer.eos_token_id not in ids
    assert model.tokenizer.text(ids).startswith("<extra_id_0> the cat")


def test_training_reads_each_of_the_assistants_turns_after_all_before_it(tmp_path):
    peer = save(tmp_path / "base", "sentencepiece", TEMPLATE)
    turns = [("system", "do"), ("user", "I like"), ("assistant", "football"), ("user", "the")]
    messages = [{"role": role, "content": text} for role, text in [*turns, ("assistant", "cat")]]
    too_long = [{"role": "user", "content": "cat " * 200}, messages[-1]]
    path = tmp_path / "chats.jsonl"
    path.write_text("".join(json.dumps({"messages": x}) + "\n" for x in (messages, too_long)))
    model, corpus = prepared(tmp_path, path, data__max_source_len=150)
    assert (len(corpus), corpus.counts["skipped_chats"]) == (2, 1)
    for row, count in enumerate((2, 4)):
        assert corpus.source[row].tolist() == chat_ids(peer, messages[:count])
        whole = peer.apply_chat_template(messages[: count + 1])["input_ids"]
        read = [*corpus.source[row], *corpus.target[row], peer.eos_token_id]
        assert whole[: len(read)] == read
    [_, (source, _)] = read_examples(str(path), "{source}", "{target}")
    with pytest.raises(TooLong, match=r"has 2\d\d tokens, and the model reads at most 150"):
        encoder_of(model).sources([source])
    plain, _ = prepared(tmp_path, path, data__chat=False)
    assert not plain.tokenizer.chat_template


def test_a_templates_date_is_todays_in_generation_and_the_runs_own_in_training(tmp_path):
    save(tmp_path / "base", "bytes", "{{ strftime_now('%Y') }}" + TEMPLATE)
    model, _ = prepared(tmp_path, write_pairs(tmp_path / "pairs.jsonl", PAIRS))
    assert model.tokenizer.conventions.date == datetime.date.today().isoformat()
    message = [{"role": "user", "content": "a"}]
    assert chat_templates.render(model.tokenizer.conventions, message, "1999-01-01")[:4] == "1999"


@pytest.mark.parametrize(
    "template",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 'x' * 4000000000 }}",
        "{{ raise_exception('no') }}",
    ],
)
def test_a_template_that_runs_away_or_fails_is_refused(template, tmp_path):
    save(tmp_path, "bytes", template)
    with pytest.raises(UserError, match="chat template"):
        opened(tmp_path)


def test_a_tokenizer_is_opened_once_until_its_files_change(tmp_path, monkeypatch):
    save(tmp_path / "base", "qwen", TEMPLATE)
    calls, open_tokenizer = [], conventions._open
    monkeypatch.setattr(conventions, "_open", lambda *x: calls.append(x) or open_tokenizer(*x))

    def read():
        backend, named = conventions.read(tmp_path / "base", chats=True)
        return backend.to_str(), named

    first = read()
    assert (read(), len(calls)) == (first, 1)
    other = TEMPLATE.replace("<|", "[|")
    (tmp_path / "base/chat_template.jinja").write_text(other)
    assert read()[1].chat_template == other
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXDIFF_CACHE", str(tmp_path / "file/cache"))  # which cannot be made
    assert read()[1].chat_template == other
