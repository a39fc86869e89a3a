import math
import shutil
import sys

import numpy as np
import pytest
import sacrebleu
import torch
import transformers
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.rouge.rouge import Rouge
from rouge_score.rouge_scorer import RougeScorer

from jaxdiff.evaluation import fluency, overlap, words
from jaxdiff.evaluation.bootstrap import as_results
from jaxdiff.evaluation.judge import Judge

REFERENCES = [
    "Who won Super Bowl 50?",
    "What is the city's main river called?",
    "When did it end?",
    "Why?",
]
PREDICTIONS = [
    "who won super bowl 50 ?",
    "What is the name of the city's main river?",
    "",
    "How so?",
]


def overlap_results(*arguments, **options):
    return as_results(overlap.score(*arguments, **options))


def test_question_scores_equal_coco_captions():
    sides = [
        {row: [words.split_punctuation(x)] for row, x in enumerate(side)}
        for side in (REFERENCES, PREDICTIONS)
    ]
    results = overlap_results(PREDICTIONS, REFERENCES, "coco", meteor=False)
    assert results["bleu4"] == pytest.approx(
        100 * Bleu(4).compute_score(*sides, verbose=0)[0][3], abs=1e-4
    )
    assert results["rougeL"] == pytest.approx(100 * Rouge().compute_score(*sides)[0])


def scores(predictions, references, rouge_l="rouge-score", **options):
    return overlap_results(predictions, references, rouge_l, False, **options)


@pytest.mark.parametrize(
    ("text", "tokenizer"),
    [
        ("кошка спит на крыше дома", "intl"),
        ("القطة تنام على سطح البيت", "intl"),
        ("고양이가 지붕 위에서 잠을 잔다", "intl"),
        ("猫在屋顶上睡觉。", "zh"),
        ("猫が屋根の上で寝ている", "char"),
        ("แมวนอนบนหลังคา", "char"),
    ],
)
def test_a_perfect_answer_scores_100_in_any_script_and_half_of_one_less(text, tokenizer):
    perfect, half = scores([text], [text]), scores([text[: len(text) // 2]], [text])
    for name in ("rouge1", "rouge2", "rougeL", "rougeLsum", "bleu4", "chrf"):
        assert (perfect[name], half[name] < 90) == (pytest.approx(100), True)
    assert half["rouge1"] > 30
    assert f"sacrebleu's {tokenizer}" in perfect["scorers"]["rouge1"]
    mixed = scores([text, "the cats"], [text, "the cat"])
    assert (mixed["rouge1"], "1 rows that are not English" in mixed["scorers"]["bleu4"]) == (
        100,
        True,
    )


def test_wrong_answers_in_other_languages_score_as_wrong():
    assert scores(["кошка спит на крыше с 2019 года"], ["завод закрыли в 2019"])[
        "rouge1"
    ] == pytest.approx(200 / 11)
    assert scores(["लड़का किताबें पढ़ता है"], ["लड़की किताबें पढ़ती थी"])["bleu4"] == 0
    assert scores(["má tôi"], ["mà tối"])["rouge1"] == 0
    assert scores(["má tôi"], ["mà tối"], language="english")["rouge1"] == 100
    prediction, reference = "他今天在北京的屋顶上睡觉。", "她昨天在北京的屋顶上看书。"
    expected = sacrebleu.corpus_bleu([prediction], [[reference]], tokenize="zh").score
    assert scores([prediction], [reference])["bleu4"] == pytest.approx(expected)


def test_english_scores_equal_rouge_scores_with_accents_lines_and_several_references():
    predictions = ["Beyonce opened the café.\nIt costs £5m.", "the α rays were running"]
    references = [["It cost 5m.\nBeyoncé opens the cafés.", "She opened a café"], ["Rays of α run"]]
    names, results = ["rouge1", "rouge2", "rougeL", "rougeLsum"], scores(predictions, references)
    rows = list(map(RougeScorer(names, use_stemmer=True).score_multi, references, predictions))
    for name in names:
        assert results[name] == pytest.approx(100 * np.mean([row[name].fmeasure for row in rows]))
    assert results["rougeLsum"] > results["rougeL"]
    streams = [[texts[0] for texts in references], [references[0][1], None]]
    assert results["chrf"] == pytest.approx(sacrebleu.corpus_chrf(predictions, streams).score)


def test_several_references_are_scored_as_coco_caption_does():
    predictions = ["who won the big game in the end ?", "what is it ?"]
    references = [
        ["who won the big game ?", "in the end who won the very big game of all ?"],
        ["what is it called ?"],
    ]
    sides = dict(enumerate(references)), {row: [text] for row, text in enumerate(predictions)}
    results = scores(predictions, references, "coco")
    assert results["bleu4"] == pytest.approx(
        100 * Bleu(4).compute_score(*sides, verbose=0)[0][3], abs=1e-4
    )
    assert results["rougeL"] == pytest.approx(100 * Rouge().compute_score(*sides)[0])
    assert scores(["x z"], [["x y", "x z"]])["exact_match"] == 100


def test_glge_spells_brackets_and_quotes_as_its_references_do():
    typed, glge = (
        """Who sang "Help" (1965) for R&B's 'best'?""",
        "who sang `` help '' -lrb- 1965 -rrb- for r &amp; b 's ` best ' ?",
    )
    assert (
        words.treebank_tokens(typed, words.ENGLISH)
        == words.treebank_tokens(glge, words.ENGLISH)
        == glge
    )
    assert (
        scores([typed], [glge], "coco", treebank=True)["bleu4"]
        == 100
        > scores([typed], [glge], "coco")["bleu4"]
    )


def test_an_empty_output_stays_in_the_average():
    results = overlap_results(
        ["the cats sat down", "", "a b"], ["The cat sat", "a dog", "a  b"], "rouge-score", False
    )
    assert results["rouge1"] == results["rougeL"] == pytest.approx(100 * (6 / 7 + 0 + 1) / 3)
    assert results["rouge2"] == pytest.approx(100 * (4 / 5 + 0 + 1) / 3)
    assert results["exact_match"] == pytest.approx(100 / 3)
    assert (
        results["scorers"].keys()
        == results["intervals"].keys()
        == results.keys() - {"scorers", "intervals"}
    )


def test_the_interval_of_a_share_is_the_binomial_one():
    results = overlap_results(
        ["a b c d"] * 400, ["a b c d"] * 100 + ["e f g h"] * 300, "rouge-score", False
    )
    error = 196 * math.sqrt(0.25 * 0.75 / 400)
    for name in ("exact_match", "rougeL", "bleu4"):
        assert results["intervals"][name] == pytest.approx((25 - error, 25 + error), abs=0.6)


def test_punctuation_is_split_off_as_in_glge():
    split = "did n't tesla 's well-known 1,000.5 v motor ( 1888 ) work ?"
    assert (
        words.split_punctuation("Didn't Tesla's well-known 1,000.5 V motor (1888) work?") == split
    )
    assert words.split_punctuation(split) == split
    assert words.split_punctuation(glge := "-lrb- the u.s. -rrb- -- `` 3:30 ''") == glge


@pytest.mark.skipif(not shutil.which("java"), reason="METEOR needs Java")
def test_meteor_survives_its_own_separators_in_the_text():
    texts = ["who won ||| the\ngame?", "what is the name of the river?"]
    # Eight of the references' 16 tokens are matched, and METEOR is mostly recall.
    assert 45 < overlap_results([texts[0], ""], texts, "coco", meteor=True)["meteor"] < 75


def test_a_missing_meteor_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocoevalcap.meteor.meteor", None)
    results = overlap_results(PREDICTIONS, REFERENCES, "coco", meteor=True)
    assert "meteor" not in results
    assert "meteor extra" in results["scorers"]["meteor"]


def test_nll_comes_with_entropy_length_and_the_figures_of_real_text():
    scores = fluency.score(
        [[7, 7, 7, 7], []],
        [[1, 2], [1, 2, 3, 4]],
        "judge",
        lambda texts: [8.0, 4.0],
        ([[1], []], [[1] * 5]),
    )
    results = as_results(scores)
    del results["scorers"], results["intervals"]
    real = {
        "real_nll": 2,
        "real_entropy": 1.5 * math.log(2),
        "real_mean_length": 3,
        "real_own_mean_length": 5,
    }
    assert results == pytest.approx(
        {"nll": 3, "entropy": 0, "mean_length": 2, "own_mean_length": 0.5} | real
    )


def test_gpt2_gives_pytorchs_likelihood():
    name, texts = (
        "openai-community/gpt2",
        ["The committee will meet again on Thursday.", "", "Of of of."],
    )
    judge, peer = Judge(name), transformers.GPT2LMHeadModel.from_pretrained(name).eval()
    rows = judge.tokenizer.encode(texts)
    assert rows == transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    with torch.no_grad():
        inputs = [torch.tensor([[50256, *row]]) for row in rows]
        expected = [
            peer(ids, labels=ids).loss.item() * len(row) if row else 0
            for row, ids in zip(rows, inputs, strict=True)
        ]
    np.testing.assert_allclose(judge.nll(rows), expected, rtol=1e-5)
