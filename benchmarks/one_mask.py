"""The baseline for gaps: a stock masked language model in PyTorch fills each with one token.

It reads the drafts that `--mode=eval` gave a model, and prints the same scores.
"""

import argparse
import functools
import json
from pathlib import Path

import torch
import transformers

from jaxdiff.data.infilling import GAP
from jaxdiff.evaluation import infilling
from jaxdiff.evaluation.judge import Judge
from jaxdiff.evaluation.loop import nll_under
from jaxdiff.settings import EvalSettings


def exercises_of(predictions: Path) -> list[infilling.Exercise]:
    rows = map(json.loads, predictions.read_text("utf-8").splitlines())
    exercises = []
    for row in (row for row in rows if isinstance(row.get("draft"), str)):
        words = row["reference"].split()
        draft = row["draft"].split()
        start = draft.index(GAP)
        span = slice(start, start + len(words) - len(draft) + 1)
        exercises.append(infilling.Exercise(words, span, keywords=[]))
    return exercises


@torch.no_grad()
def fill(name: str, exercises: list[infilling.Exercise]) -> list[str]:
    """With the likeliest token that is not a special one."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForMaskedLM.from_pretrained(name).eval()
    texts = []
    for item in exercises:
        inputs = tokenizer(item.with_span(tokenizer.mask_token), return_tensors="pt")
        logits = model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id][0]
        logits[tokenizer.all_special_ids] = -torch.inf
        texts.append(item.with_span(*tokenizer.decode(logits.argmax()).split()))
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.one_mask", description=__doc__)
    parser.add_argument("results", type=Path, help="a folder with predictions.jsonl")
    parser.add_argument("--model", default="FacebookAI/roberta-base")
    parser.add_argument("--judge", default=EvalSettings.judge)
    args = parser.parse_args()
    exercises = exercises_of(args.results / "predictions.jsonl")
    if not exercises:
        parser.error(f"{args.results} has no drafts. Score a model with eval.infill=true first.")
    nll = functools.partial(nll_under, Judge(args.judge))
    for name, score in infilling.score_gaps(exercises, fill(args.model, exercises), nll).items():
        print(f"{name}: {score.value:.2f}")


if __name__ == "__main__":
    main()
