"""Edits as spans of a source's characters, and documents that are longer than the network."""

import random

import pytest
from helpers import read_lines, tiny_config, tiny_settings, write_pairs
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

import jaxdiff
from jaxdiff.data.tokenizer import Tokenizer, learn_backend
from jaxdiff.distributed import sharding
from jaxdiff.inference import edited
from jaxdiff.main import main
from jaxdiff.training.loop import prepare
from jaxdiff.training.step import TrainStep
from jaxdiff.utils.files import read_json, write_json

PARTS = ["the", "Cat", "naïve", "Привет", "日本語", "مرحبا", "🙂", "e\u0301", ",", "<s>", "12"]
SPACES = [" ", " ", " ", "", "  ", "\t", "\n", "\r\n", "\u00a0", "\u3000"]


def text_from(rng):
    return "".join(rng.choice(SPACES) + rng.choice([*PARTS, ""]) for _ in range(rng.randrange(9)))


def tokenizer_of(kind):
    texts = [" ".join(PARTS[:4])] * 9
    if kind == "learned":
        return Tokenizer(learn_backend("bpe", texts, 280))
    if kind == "roberta":
        backend = Backend(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.post_processor = processors.ByteLevel(trim_offsets=True, add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=280, initial_alphabet=alphabet)
    else:
        backend = Backend(models.WordPiece(unk_token="[UNK]"))
        backend.normalizer = normalizers.BertNormalizer()
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.decoder = decoders.WordPiece()
        trainer = trainers.WordPieceTrainer(special_tokens=["[UNK]"])
    trainer.show_progress = False
    backend.train_from_iterator(texts, trainer)
    return Tokenizer(backend)


def rewritten(tokenizer, source, ids):
    own, _ = tokenizer.encode_with_offsets(source)
    spans = edited.spans_of(tokenizer, source, edited.changes_in(range(len(own)), own, ids))
    places = [place for span in spans for place in span[:2]]
    assert places == sorted(places)
    text = source
    for start, end, new in reversed(spans):
        text = text[:start] + new + text[end:]
    assert text == edited.applied(source, spans)
    return text


@pytest.mark.parametrize("kind", ["learned", "roberta", "bert"])
def test_spans_turn_the_source_into_the_text_and_leave_the_rest_byte_for_byte(kind):
    tokenizer, rng = tokenizer_of(kind), random.Random(0)
    for _ in range(400):
        source, other = text_from(rng), text_from(rng)
        first, last = sorted(rng.choices(range(len(source) + 1), k=2))
        target = source[:first] + other[:4] + source[last:]
        assert rewritten(tokenizer, source, tokenizer.encode([source])[0]) == source
        text = rewritten(tokenizer, source, tokenizer.encode([target])[0])
        target = target if source[:1].isspace() else target.removeprefix(" ")
        may_split_a_grapheme = "\r\n" in source or "\u0301" in source
        assert text == target or kind == "bert" or may_split_a_grapheme


def test_a_tokenizer_that_loses_case_and_spaces_loses_none_outside_an_edit():
    tokenizer = tokenizer_of("bert")
    source = "The  CAT\t🙂 naïve\n"
    for target, text in [
        ("cat 🙂 naive", "CAT\t🙂 naïve\n"),
        ("cat the cat 🙂", "cat The  CAT\t🙂\n"),
    ]:
        assert rewritten(tokenizer, source, tokenizer.encode([target])[0]) == text


def test_an_edit_that_would_break_a_character_is_not_made():
    tokenizer = tokenizer_of("roberta")
    [ids] = tokenizer.encode(["a日本"])
    assert rewritten(tokenizer, "a日本", ids[:2] + ids[3:]) == "a日本"


def test_a_pair_that_is_too_long_is_left_out_and_longer_targets_train(tmp_path):
    pairs = [("a " * (n % 3 + 1), "b " * (n % 12 + 1)) for n in range(48)]
    data = write_pairs(tmp_path / "pairs.jsonl", [*pairs, ("a " * 40, "b"), ("a", "b " * 40)])
    changes = {"data__max_target_len": 20, "train__length_buckets": 2, "train__microbatch_size": 2}
    settings = tiny_settings("edit", data, **changes)
    metadata, corpus = prepare(settings, tmp_path)
    assert len(corpus) == 48
    step = TrainStep.of(settings, metadata.task, metadata.network_spec, sharding.make_mesh())
    assert step.fitted(step.batcher(corpus)).bucketer.widths == (8,)


def test_windows_make_each_edit_once():
    rng = random.Random(0)
    for _ in range(300):
        source = [rng.choice([-1, -2, *[n] * 9]) for n in range(rng.randrange(80))]

        def mended(ids):
            return [x for token in ids for x in {-1: [], -2: [-3, -4]}.get(token, [token])]

        parts = edited.windows(len(source), 24)
        changes = [edited.changes_in(x, source, mended(source[x.start : x.stop])) for x in parts]
        assert max(map(len, parts)) <= 24
        assert edited.changed(source, edited.joined(parts, changes)) == mended(source)


def test_a_run_edits_a_long_document_and_shows_its_edits(tmp_path, capsys):
    rng = random.Random(0)
    rows = [rng.choices(["um", "red", "red", "blue", "blue", "gray"], k=7) for _ in range(200)]
    pairs = [(" ".join(x), " ".join(x).replace("um ", "").replace("gray", "grey")) for x in rows]
    pairs = [pair for pair in pairs if not pair[0].endswith("um")]
    changes = {"method__reads_source": False, "method__own_probability": 0.3}
    changes |= {"method__start_probability": 0.8, "method__weight_offset": 0.1}
    changes |= {"data__max_source_len": 12, "data__max_target_len": 10, "train__steps": 150}
    config = tiny_config("edit", write_pairs(tmp_path / "pairs.jsonl", pairs), **changes)
    config.sample.update(sampler="confidence", greedy=True, steps=4)
    model = jaxdiff.fit(config, tmp_path / "run")
    assert model.results["edit_f05"] > 95 and model.results["passes"] < 1.2
    assert '<span class="added">grey</span>' in (tmp_path / "run/report.html").read_text()

    document = "red\tblue  um gray\n" * 12
    result, clean, empty = model.generate([document, " red  blue\n", ""] * 6)[:3]
    assert result == "red\tblue grey\n" * 12 and result.finish_reason == "end"
    assert edited.applied(document, result.edits) == result
    assert (clean, clean.edits, empty) == (" red  blue\n", [], "")
    assert list(model.stream(document))[-1] == result

    (tmp_path / "in.txt").write_text("red gray blue\n")
    flags = [f"--model={tmp_path}/run", f"--input={tmp_path}/in.txt"]
    assert main(["--mode=generate", f"--output={tmp_path}/out.jsonl", *flags]) == 0
    assert read_lines(tmp_path / "out.jsonl")[0]["edits"] == [[4, 8, "grey"]]
    assert main(["--mode=replay", *flags]) == 0
    assert "red [-gray-]{+grey+} blue" in capsys.readouterr().out

    # Earlier releases stored a switch for the head, and knew of no table.
    for name, forget in [
        ("config.json", lambda stored: stored["method"].pop("table_size")),
        ("model.json", lambda stored: stored.pop("edit_table")),
        ("model.json", lambda stored: stored["network"].update(edit_head=True)),
    ]:
        stored = read_json(tmp_path / "run" / name)
        forget(stored)
        write_json(tmp_path / "run" / name, stored)
    assert jaxdiff.load(tmp_path / "run").generate(document) == result
