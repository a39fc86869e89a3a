"""Times whole requests, from text to text, in jaxdiff and in its peers, on one BART's weights.

Decoding is greedy, on the CPU, with as many threads as there are cores. Every engine's outputs are
compared with those of jaxdiff writing one token a pass.
"""

import argparse
import dataclasses
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.workload import in_its_own_process

THREADS = os.cpu_count()
REFERENCE = "jaxdiff, one token a pass"
ENCODER = "jaxdiff, the encoder alone"
PEERS = ("ctranslate2", "generate", "lookup")
_LOOKUP_TOKENS = 7
_GREEDY = {"sampler": "verified", "greedy": True}


class Work(NamedTuple):
    """What every engine is given. Lengths count the start and end tokens, as in `transformers`."""

    batches: list[list[str]]
    warm_up: list[list[str]]  # a batch of each width that jaxdiff compiles for
    repeats: int
    folder: str  # the weights, as `transformers` reads them
    max_source_len: int
    opening: tuple[int, ...]
    max_length: int
    min_length: int
    no_repeat_ngram_size: int
    forces_end: bool


class Result(NamedTuple):
    seconds: float  # for a row: the median over the repeats of the mean over the rows
    texts: list[str]
    tokens_per_pass: float | None = None


def timed(work: Work, engines: dict[str, Callable[[list[str]], list[str]]]) -> dict[str, Result]:
    for engine, batch in itertools.product(engines.values(), work.warm_up):
        engine(batch)
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    texts = {}
    for _, (name, engine) in itertools.product(range(work.repeats), engines.items()):
        began = time.perf_counter()
        texts[name] = [text for batch in work.batches for text in engine(batch)]
        seconds[name].append((time.perf_counter() - began) / len(texts[name]))
        print(f"{name}: {1000 * seconds[name][-1]:.0f} ms a row", file=sys.stderr, flush=True)
    return {name: Result(statistics.median(seconds[name]), texts[name]) for name in engines}


def jaxdiff_engines(work: Work, name: str, variants: Sequence[str]) -> dict[str, Result]:
    from jaxdiff.evaluation.loop import tokens_per_pass

    model = _load(name, work.max_source_len)
    named = {f"jaxdiff {variant}": variant for variant in variants}
    results = {}
    for label, variant in ({REFERENCE: "drafts=none window=0"} | named).items():
        options = _GREEDY | dict(word.split("=", 1) for word in variant.split())
        predictions: list[Any] = []

        def write(batch: list[str], options: Any = options, kept: Any = predictions) -> list[str]:
            kept += model.generate(batch, batch_size=len(batch), **options)
            return list(map(str, kept[-len(batch) :]))

        result = timed(work, {label: write})[label]
        last_round = predictions[-len(result.texts) :]
        results[label] = result._replace(tokens_per_pass=tokens_per_pass(last_round))
    return results | timed(work, {ENCODER: _encoder_alone(model.loaded)})


def _encoder_alone(engine: Any) -> Callable[[list[str]], list[str]]:
    """Returns an engine that writes nothing. Every sampler's time includes its own."""
    import jax

    from jaxdiff.data.encoding import pad_rows, padded_width

    encode = jax.jit(lambda params, source: engine.sampling_spec.network(params).encode(source))

    def write(batch: list[str]) -> list[str]:
        rows = engine.encoder().sources(batch)
        width = padded_width(max(map(len, rows)), engine.longest_source)
        jax.block_until_ready(encode(engine.packed(), pad_rows(rows, width, 0)))
        return [""] * len(batch)

    return write


def ctranslate2_engine(work: Work, kind: str) -> dict[str, Result]:
    import ctranslate2

    tokenizer = _tokenizer(work)
    prefix = [tokenizer.id_to_token(token) for token in work.opening[1:]]
    folder = f"{work.folder}/ctranslate2"
    translator = ctranslate2.Translator(folder, compute_type=kind, intra_threads=THREADS)

    def write(batch: list[str]) -> list[str]:
        results = translator.translate_batch(
            [[tokenizer.id_to_token(x) for x in row] for row in _ids(tokenizer, work, batch)],
            target_prefix=[prefix] * len(batch),
            beam_size=1,
            # It counts neither the start token nor an end token that is forced.
            max_decoding_length=work.max_length - 1 - work.forces_end,
            min_decoding_length=max(work.min_length - 1, 0),
            no_repeat_ngram_size=work.no_repeat_ngram_size,
        )
        tokens = (result.hypotheses[0] for result in results)
        return [tokenizer.decode(list(map(tokenizer.token_to_id, row))) for row in tokens]

    return timed(work, {f"CTranslate2 {kind}": write})


def transformers_engines(work: Work, peers: Sequence[str]) -> dict[str, Result]:
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    tokenizer = _tokenizer(work)
    model = transformers.BartForConditionalGeneration.from_pretrained(work.folder).eval()
    pad, end = model.config.pad_token_id, model.config.eos_token_id
    start, *forced = work.opening
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=start,
        forced_bos_token_id=forced[0] if forced else None,
        forced_eos_token_id=end if work.forces_end else None,
        eos_token_id=end,
        pad_token_id=pad,
        max_length=work.max_length,
        min_length=work.min_length,
        no_repeat_ngram_size=work.no_repeat_ngram_size,
    )

    def engine(**options: Any) -> Callable[[list[str]], list[str]]:
        def write(batch: list[str]) -> list[str]:
            rows = list(map(torch.tensor, _ids(tokenizer, work, batch)))
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=pad)
            written = model.generate(ids, attention_mask=ids != pad, **options)
            return tokenizer.decode_batch(written.tolist())

        return write

    engines = {"generate": engine()} if "generate" in peers else {}
    if "lookup" in peers and len(work.batches[0]) == 1:  # It takes no batches.
        engines["generate, prompt look-up"] = engine(prompt_lookup_num_tokens=_LOOKUP_TOKENS)
    return timed(work, engines)


def prepare(args: argparse.Namespace, folder: str) -> Work:
    """Reads the sources, and writes the weights for the peers."""
    from jaxdiff.data.encoding import chunks, padded_width
    from jaxdiff.data.examples import Reading, read_rows

    model = _load(args.model, args.max_source_len)
    data, task = model.settings.data, model.loaded.metadata.task
    reading = Reading.of(data)._replace(source=args.source or data.source, target="")
    rows = itertools.islice(read_rows(args.data, reading), args.skip, args.skip + args.rows)
    sources = [row.source for row in rows]
    if window := model.loaded.encoder().window:  # The peers know of none.
        sources = [window.cut(source) or source for source in sources]
    batches = list(chunks(sources, args.batch_size))

    def shape(batch: list[str]) -> tuple[int, int]:
        longest = max(map(len, model.loaded.encoder().sources(batch)))
        return len(batch), padded_width(longest, data.max_source_len)

    opening = task.opening
    if args.peers:
        _write_for_peers(model, Path(folder), opening[0], "ctranslate2" in args.peers)
    rules = model.settings.sample
    return Work(
        batches=batches,
        warm_up=list({shape(batch): batch for batch in batches}.values()),
        repeats=args.repeats,
        folder=folder,
        max_source_len=data.max_source_len,
        opening=opening,
        max_length=rules.get("max_length") or len(opening) + task.room + 1,
        min_length=rules.get("min_length", 0),
        no_repeat_ngram_size=rules.get("no_repeat_ngram_size", 0),
        forces_end=bool(task.stock and task.stock.forces_end),
    )


def _write_for_peers(model: Any, folder: Path, start: int, converts: bool) -> None:
    """A stock model's own files, or an export without its diffusion sampler."""
    from jaxdiff.storage import stock

    exported = folder / "export"
    if stock.is_stock(model.loaded.folder):
        exported = model.loaded.folder
    else:
        model.export(exported)
    for path in exported.iterdir():
        if path.is_file() and path.name not in ("config.json", "generation_config.json"):
            (folder / path.name).symlink_to(path.resolve())
    config = json.loads((exported / "config.json").read_text())
    config.pop("auto_map", None)
    config |= {"decoder_start_token_id": start, "normalize_before": False}  # for the converter
    (folder / "config.json").write_text(json.dumps(config))
    if converts:
        import ctranslate2

        converted = folder / "ctranslate2"
        ctranslate2.converters.TransformersConverter(str(folder)).convert(str(converted))
        # It wants an unknown token named, though a tokenizer of bytes never gives one.
        names = json.loads((converted / "config.json").read_text()) | {"unk_token": "<unk>"}
        (converted / "config.json").write_text(json.dumps(names))


def _load(name: str, max_source_len: int | None) -> Any:
    import jaxdiff

    model = jaxdiff.load(name)
    if max_source_len:
        data = dataclasses.replace(model.settings.data, max_source_len=max_source_len)
        return jaxdiff.Model(
            model.loaded.with_settings(dataclasses.replace(model.settings, data=data))
        )
    return model


def _tokenizer(work: Work) -> Any:
    import tokenizers

    return tokenizers.Tokenizer.from_file(f"{work.folder}/tokenizer.json")


def _ids(tokenizer: Any, work: Work, batch: list[str]) -> list[list[int]]:
    start, end = map(tokenizer.token_to_id, ("<s>", "</s>"))
    rows = tokenizer.encode_batch_fast(batch, add_special_tokens=False)
    return [[start, *row.ids[: work.max_source_len - 2], end] for row in rows]


def table(results: dict[str, Result]) -> str:
    peers = [name for name in results if name.startswith("CTranslate2")]
    titles = ["Engine", "ms a row", *(f"Speed against {name}" for name in peers)]
    titles += ["Tokens a pass", "Same text"]
    lines = [titles, ["---"] * len(titles)]
    expected = results[REFERENCE].texts
    for name, (seconds, texts, tokens) in results.items():
        same = sum(text == other for text, other in zip(texts, expected, strict=True))
        speeds = [f"{results[peer].seconds / seconds:.2f}×" for peer in peers]
        figures = [f"{1000 * seconds:.0f}", *speeds, f"{tokens:.2f}" if tokens else ""]
        lines.append([name, *figures, f"{same} of {len(texts)}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(argv: Sequence[str] | None = None) -> dict[str, Result]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engines", description=__doc__)
    add: Callable = parser.add_argument
    add(
        "--model", required=True, help="a BART that can verify: a workdir, an export or a stock one"
    )
    add("--data", required=True, help="a file of sources")
    add("--source", help="their template (default: the model's)")
    add("--max_source_len", type=int, help="default: the model's")
    add("--skip", type=int, default=200, help="the first rows, which are left for tuning")
    add("--rows", type=int, default=96)
    add("--batch_size", type=int, default=1)
    add("--repeats", type=int, default=3, help="of all the rows; the median counts")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="lookup is generate's")
    add(
        "--variants",
        nargs="+",
        default=["drafts=auto", "quantize=int8"],
        help="of jaxdiff's options, such as 'drafts=lookup window=7'",
    )
    add("--output", type=Path, help="a file for the figures and every text")
    args = parser.parse_args(argv)
    os.environ["JAX_PLATFORMS"] = "cpu"
    with tempfile.TemporaryDirectory() as folder:
        work = in_its_own_process(prepare, args, folder)
        results = in_its_own_process(jaxdiff_engines, work, args.model, args.variants)
        if "ctranslate2" in args.peers:
            for kind in ("float32", "int8"):
                results |= in_its_own_process(ctranslate2_engine, work, kind)
        if {"generate", "lookup"} & set(args.peers):
            results |= in_its_own_process(transformers_engines, work, args.peers)
    if args.output:
        args.output.write_text(json.dumps({name: x._asdict() for name, x in results.items()}))
    print(table(results))
    return results


if __name__ == "__main__":
    main()
