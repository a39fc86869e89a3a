"""Scores a corrector beside a dictionary, on sentences with one slip and on clean ones.

`typed` writes LM1B's sentences with their punctuation joined, as people type it. `score` needs the
packages pyspellchecker and codespell. Its slips share no code with `data.damage`.
"""

import argparse
import functools
import importlib.resources
import itertools
import random
import re
import string
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import fsspec

_WORD = re.compile(r"(?<![\w'’])[A-Za-z]{3,}(?![\w'’])")
_JOINS = (
    (r'" (.*?) "', r'"\1"'),
    (r" ([.,;:?!%)\]]|'(?:s|t|re|ve|ll|d|m)\b)", r"\1"),
    (r"([(\[$£€]) ", r"\1"),
    (r" / ", "/"),
    (r"(?<= )' (.*?) '(?!\w)", r"'\1'"),
    (r"s ' ", "s' "),
    (r'^" ', '"'),
    (r' "$', '"'),
)
_TUNING_ROWS = 200
_MISSPELT_ROWS = 50


def as_typed(sentence: str) -> str:
    for pattern, replacement in _JOINS:
        sentence = re.sub(pattern, replacement, sentence)
    return sentence


def slips_of(word: str) -> list[list[str]]:
    """Returns the word with each wrong letter, each dropped, each doubled, and each swap."""
    cuts = [(word[:i], word[i], word[i + 1 :]) for i in range(len(word))]
    kinds = (
        [a + x + c for a, _, c in cuts for x in string.ascii_lowercase],
        [a + c for a, _, c in cuts],
        [a + b + b + c for a, b, c in cuts],
        [a + c[0] + b + c[1:] for a, b, c in cuts[:-1]],
    )
    return [slips for kind in kinds if (slips := [x for x in kind if x.lower() != word.lower()])]


def with_one_fault(
    sentences: Sequence[str], faults_of: Callable[[str], list[list[str]]]
) -> Iterator[tuple[str, str]]:
    """Yields a source with each sentence that has a word to spoil. All choices are uniform."""
    rng = random.Random(0)
    for sentence in sentences:
        if words := [match for match in _WORD.finditer(sentence) if faults_of(match[0])]:
            word = rng.choice(words)
            fault = rng.choice(rng.choice(faults_of(word[0])))
            yield sentence[: word.start()] + fault + sentence[word.end() :], sentence


def real_misspellings() -> dict[str, list[list[str]]]:
    """Returns those of each word in codespell's list."""
    path = importlib.resources.files("codespell_lib") / "data/dictionary.txt"
    found: dict[str, list[list[str]]] = defaultdict(lambda: [[]])
    for line in path.read_text("utf-8").splitlines():
        wrong, right = line.split("->")
        found[right][0].append(wrong)
    return dict(found)


def by_dictionary(sentences: Sequence[str], trusts_capitals: bool) -> list[str]:
    """Replaces each unknown word by the commonest known one that is one slip away."""
    from spellchecker import SpellChecker

    checker = SpellChecker(distance=1)

    def mended(match: re.Match[str]) -> str:
        word = match[0]
        is_name = trusts_capitals and match.start() and not word.islower()
        if is_name or word.lower() in checker:
            return word
        found = checker.correction(word.lower()) or word
        return found[0].upper() + found[1:] if word[0].isupper() else found

    return [_WORD.sub(mended, sentence) for sentence in sentences]


def score(args: argparse.Namespace) -> None:
    import jaxdiff

    own, *others = (
        path.read_text("utf-8").splitlines()[_TUNING_ROWS:]
        for path in (args.sentences, *args.clean)
    )
    listed = real_misspellings()
    misspelt = with_one_fault(own, lambda word: listed.get(word, []))
    tests = {
        "one slip": list(itertools.islice(with_one_fault(own, slips_of), args.rows)),
        "a real misspelling": list(itertools.islice(misspelt, _MISSPELT_ROWS)),
    }
    for path, texts in zip((args.sentences, *args.clean), (own, *others), strict=True):
        tests[f"clean {path.name}"] = [(text, text) for text in texts[: args.rows]]
    correctors: dict[str, Callable[..., Sequence[str]]] = {
        "edit": jaxdiff.load(args.model).generate,
        "dictionary": functools.partial(by_dictionary, trusts_capitals=False),
        "dictionary that trusts capitals": functools.partial(by_dictionary, trusts_capitals=True),
    }
    for (test, pairs), (name, correct) in itertools.product(tests.items(), correctors.items()):
        texts = correct([source for source, _ in pairs])
        right = sum(text == target for text, (_, target) in zip(texts, pairs, strict=True))
        print(f"{test}, {name}: {100 * right / len(pairs):.1f}% of {len(pairs)} exact", flush=True)


def typed(args: argparse.Namespace) -> None:
    with fsspec.open(args.sentences, "rt", compression="infer", encoding="utf-8") as lines:
        args.output.write_text("".join(as_typed(line.strip()) + "\n" for line in lines), "utf-8")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.corrector", description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("typed")
    command.set_defaults(run=typed)
    command.add_argument("sentences", help="LM1B's, one on each line")
    command.add_argument("output", type=Path)
    command = commands.add_parser("score")
    command.set_defaults(run=score)
    command.add_argument("model")
    command.add_argument("sentences", type=Path, help="whose first 200 are left for tuning")
    command.add_argument("--clean", type=Path, nargs="*", default=[], help="of other sources")
    command.add_argument("--rows", type=int, default=500)
    args = parser.parse_args(argv)
    args.run(args)


if __name__ == "__main__":
    main()
