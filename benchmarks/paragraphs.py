"""Makes an editing task of LM1B: to restore the capitals and punctuation of a paragraph.

A paragraph is a run of its sentences, which are unrelated, of about 150 words in all.
"""

import argparse
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import fsspec

_FEWEST_WORDS, _MOST_WORDS = 140, 160


def words_of(text: str) -> list[str]:
    """LM1B has spaces around its punctuation."""
    return [word for word in text.split() if any(character.isalnum() for character in word)]


def paragraphs(sentences: Iterable[str]) -> Iterator[str]:
    """A sentence that would make its paragraph too long is left out."""
    paragraph = ""
    for sentence in sentences:
        longer = f"{paragraph} {sentence}".strip()
        if len(words_of(longer)) <= _MOST_WORDS:
            paragraph = longer
        if len(words_of(paragraph)) >= _FEWEST_WORDS:
            yield paragraph
            paragraph = ""


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paragraphs", description=__doc__)
    parser.add_argument("sentences", help="a file with one on each line")
    parser.add_argument("output", type=Path, help="JSON Lines, with source and target")
    args = parser.parse_args(argv)
    with fsspec.open(args.sentences, "rt", compression="infer", encoding="utf-8") as lines:
        pairs = [
            {"source": " ".join(words_of(text)).lower(), "target": text}
            for text in paragraphs(lines)
        ]
    args.output.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


if __name__ == "__main__":
    main()
