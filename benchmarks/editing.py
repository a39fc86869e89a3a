"""Times an `edit` model beside a left-to-right one for the same task, from text to text.

They take each batch in turn, so that a shared machine slows both alike. CTranslate2 then runs the
second one's weights.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Sequence

from benchmarks import engines


def side_by_side(edit: str, other: str, sources: list[str], sizes: Sequence[int]) -> None:
    import jaxdiff
    from jaxdiff.data.encoding import chunks

    editor, writer = jaxdiff.load(edit), jaxdiff.load(other)
    for size in sizes:
        runs = {
            "edit": lambda batch, size=size: editor.generate(batch, batch_size=size),
            "verified": lambda batch, size=size: writer.generate(
                batch, batch_size=size, sampler="verified"
            ),
        }
        batches = list(chunks(sources, size))
        shapes = {len(max(editor.tokenizer.encode(x), key=len)) // 4: x for x in batches}
        for batch, run in itertools.product(shapes.values(), runs.values()):
            run(batch)  # It compiles.
        seconds = dict.fromkeys(runs, 0.0)
        passes: dict[str, list[int]] = {name: [] for name in runs}
        for batch, (name, run) in itertools.product(batches, runs.items()):
            began = time.perf_counter()
            passes[name] += [result.passes for result in run(batch)]
            seconds[name] += time.perf_counter() - began
        figures = ", ".join(
            f"{name} {1000 * seconds[name] / len(sources):.0f} ms a row in "
            f"{statistics.mean(passes[name]):.1f} passes"
            for name in runs
        )
        print(f"Batch {size}: {figures}: {seconds['verified'] / seconds['edit']:.2f}×", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.editing", description=__doc__)
    add = parser.add_argument
    add("--edit", required=True, help="the edit model")
    add("--model", required=True, help="a BART that can verify")
    add("--data", required=True, help="a file of sources")
    add("--skip", type=int, default=200, help="the first rows, which are left for tuning")
    add("--rows", type=int, default=96)
    add("--batch_sizes", type=int, nargs="+", default=[1, 8])
    add("--ctranslate2", nargs="+", choices=["float32", "int8"], default=[], help="its precisions")
    parser.set_defaults(source=None, max_source_len=None, batch_size=1, repeats=1)
    args = parser.parse_args(argv)
    args.peers = ["ctranslate2"] if args.ctranslate2 else []
    with tempfile.TemporaryDirectory() as folder:
        work = engines.in_its_own_process(engines.prepare, args, folder)
        sources = [source for [source] in work.batches]
        engines.in_its_own_process(side_by_side, args.edit, args.model, sources, args.batch_sizes)
        for kind in args.ctranslate2:
            [result] = engines.in_its_own_process(engines.ctranslate2_engine, work, kind).values()
            print(f"Batch 1: CTranslate2 in {kind} {1000 * result.seconds:.0f} ms a row")


if __name__ == "__main__":
    main()
