"""Measures a real server on 127.0.0.1: its `speed`, its `memory`, or a `soak` of bad requests."""

import argparse
import contextlib
import http.client
import json
import logging
import random
import re
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

CHAT = "/v1/chat/completions"
QUESTIONS = [
    "Why is the sky blue?",
    "Write a story about a lighthouse keeper.",
    "Explain how a bicycle stays upright.",
    "Give me advice on learning to cook.",
    "What caused the fall of the Roman Empire?",
    "Describe a walk through a rain forest.",
    "How does a computer store a picture?",
    "Compare living in a city with living on a farm.",
]


class Client:
    """Opens a connection for each request."""

    def __init__(self, address: str, process_id: int) -> None:
        self.address = address
        self._status = Path(f"/proc/{process_id}/status")

    def peak_gigabytes(self) -> float:
        [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", self._status.read_text())
        return int(kilobytes) * 1024 / 1e9

    @contextlib.contextmanager
    def sent(self, path: str, body: Any = None) -> Iterator[http.client.HTTPConnection]:
        with contextlib.closing(
            http.client.HTTPConnection(self.address, timeout=600)
        ) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data)
            yield connection

    def events(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        with self.sent(path, body | {"stream": True}) as connection:
            for line in connection.getresponse():
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))

    def answer(self, messages: list[dict[str, str]], tokens: int) -> tuple[str, int, float]:
        """Returns a streamed answer's text, its tokens, and the seconds to the first of them."""
        body = {
            "messages": messages,
            "max_tokens": tokens,
            "stream_options": {"include_usage": True},
        }
        began = time.perf_counter()
        *chunks, last = [(x, time.perf_counter() - began) for x in self.events(CHAT, body)]
        text = "".join(chunk["choices"][0]["delta"]["content"] for chunk, _ in chunks)
        return text, last[0]["usage"]["completion_tokens"], chunks[0][1]

    def metric(self, name: str) -> float:
        with self.sent("/metrics") as connection:
            lines = connection.getresponse().read().decode().splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"{name} "))


@contextlib.contextmanager
def server(model: str, *flags: str) -> Iterator[Client]:
    command = [sys.executable, "-m", "jaxdiff.main", "--mode=serve", f"--model={model}", "--port=0"]
    began = time.perf_counter()
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            found = (re.search(r"Ready at http://(\S+)\.", line) for line in process.stderr)
            address = next(filter(None, found))[1]
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr]).start()
            client = Client(address, process.pid)
            client.answer(asking("Say hello."), 8)
            print(f"The first reply came after {time.perf_counter() - began:.1f} s.", flush=True)
            yield client
        finally:
            process.terminate()
            process.wait()


def asking(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def throughput(client: Client, name: str, tokens: int, rounds: int) -> None:
    """`generate` and one client take each question in turn, and then eight clients ask at once."""
    import jaxdiff
    from jaxdiff.cli.process import tune_process

    tune_process()
    logging.disable(logging.WARNING)  # Each answer is cut short.
    model = jaxdiff.load(name)
    for question in QUESTIONS:
        model.generate(question, max_new_tokens=tokens, stop=" ")  # It compiles.
    for _ in range(rounds):
        seconds: Counter[str] = Counter()
        texts: dict[str, list[str]] = {"generate": [], "one": []}
        count = 0
        for question in QUESTIONS:
            with _timed(seconds, "generate"):
                texts["generate"].append(model.generate(question, max_new_tokens=tokens))
            with _timed(seconds, "one"):
                text, written, _ = client.answer(asking(question), tokens)
            texts["one"].append(text)
            count += written
        with ThreadPoolExecutor(8) as pool, _timed(seconds, "eight"):
            texts["eight"] = list(
                pool.map(lambda x: client.answer(asking(x), tokens)[0], QUESTIONS)
            )
        rates = ", ".join(f"{who} {count / taken:.1f}" for who, taken in seconds.items())
        same = sum(len(set(each)) == 1 for each in zip(*texts.values(), strict=True))
        print(
            f"Tokens a second: {rates}. One has {seconds['generate'] / seconds['one']:.2f} of "
            f"generate's, and eight {seconds['one'] / seconds['eight']:.2f} of one's. "
            f"{same} of 8 texts are the same in all three.",
            flush=True,
        )


def second_turn(client: Client, tokens: int) -> float:
    """Returns the median seconds to the first token of a conversation's second answer."""
    delays = []
    for question in QUESTIONS[:3]:
        text, _, _ = client.answer(asking(question), tokens)
        turns = [*asking(question), {"role": "assistant", "content": text}, *asking("Go on.")]
        delays.append(client.answer(turns, 1)[2])
    return statistics.median(delays)


def passes_before_a_start(client: Client) -> list[int]:
    """Returns how many passes a long text takes between a short one's arrival and its first."""
    passes = [0]

    def follow() -> None:
        body = {"prompt": QUESTIONS[1], "max_tokens": 150, "min_length": 999}
        passes.extend(event["passes"] for event in client.events("/v1/generate", body))

    waits = []
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(follow)
        for question in QUESTIONS[2:7]:
            time.sleep(0.5)
            before = passes[-1]
            events = client.events("/v1/generate", {"prompt": question, "max_tokens": 2})
            next(event for event in events if event["passes"])
            waits += [] if long.done() else [passes[-1] - before]
    return waits


def long_prompts(count: int) -> list[str]:
    """Returns runs of 200 to 700 words of Python's reference manual."""
    words = [word for word in " ".join(topics.values()).split() if word.isalpha()]
    rng = random.Random(0)
    starts = (rng.randrange(len(words) - 700) for _ in range(count))
    return [" ".join(words[start : start + rng.randrange(200, 700)]) for start in starts]


def mixed_clients(client: Client) -> None:
    """Eight clients send long and short prompts, greedy and drawn, to two routes."""

    def ask(number: int, prompt: str) -> None:
        path = CHAT if number % 3 else "/v1/generate"
        body = {"messages": asking(prompt), "max_tokens": 64, "temperature": number % 2}
        assert list(client.events(path, body))

    prompts = [each for pair in zip(QUESTIONS * 2, long_prompts(16), strict=True) for each in pair]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ask, range(len(prompts)), prompts))
    print(f"With eight mixed clients the server peaked at {client.peak_gigabytes():.2f} GB.")


def memory(model: str) -> None:
    """Gives the peak under default limits, and then crowds a server that has a small KV cache."""
    prompts = long_prompts(40)
    with server(model) as client:
        mixed_clients(client)
        alone = [client.answer(asking(prompt), 16)[0] for prompt in prompts]
    with server(model, "--max_memory=150MB", "--cached_prompts=0") as client:
        with ThreadPoolExecutor(16) as pool:
            texts = list(pool.map(lambda x: client.answer(asking(x), 16)[0], 5 * prompts))
        same = sum(ours == theirs for ours, theirs in zip(texts, 5 * alone, strict=True))
        peak = client.peak_gigabytes()
    print(f"{len(texts)} long requests finished, {same} as they do alone, within {peak:.2f} GB.")


def mixed_request(client: Client, number: int) -> int | str:
    """Sends one of many kinds of request, and returns its status."""
    rng = random.Random(number)
    body: dict[str, Any] = {"messages": asking(rng.choice(QUESTIONS)[: rng.randrange(40)])}
    body |= {"max_tokens": rng.randrange(1, 5), "stream": rng.random() < 0.5}
    body |= rng.choice([{}, {}, {"temperature": rng.random(), "top_p": 0.9}, {"stop": "e"}])
    path = rng.choice([CHAT, CHAT, "/v1/generate"])
    odd: Any = rng.choice(
        [None, -1, 0, 10**30, 1e-300, "", "\0", "\ud800", "é" * 999, [], [[]], {}, True]
    )
    field = rng.choice([*body, "n", "seed", "top_k", "top_p", "stop", "steps", "sampler", "model"])
    kinds: dict[str, Any] = {
        "good": body,
        "cut off": body | {"max_tokens": 1000, "min_length": 2000},
        "odd value": body | {field: odd},
        "half a body": json.dumps(body).encode()[: rng.randrange(40)],
        "noise": rng.randbytes(rng.randrange(200)),
        "long prompt": body | {"messages": asking("word " * 5000)},
        "large body": b" " * 1_100_000,
    }
    [kind] = rng.choices(list(kinds), [30, 10, 30, 10, 10, 5, 5])
    with client.sent(path, kinds[kind]) as connection:
        if kind == "cut off":
            time.sleep(rng.random() / 2)
            return kind
        response = connection.getresponse()
        return 500 if b"server_error" in response.read() else response.status


def soak(client: Client, requests: int) -> None:
    with ThreadPoolExecutor(12) as pool:
        for start in range(0, requests, 250):
            numbers = range(start, min(start + 250, requests))
            statuses = Counter(pool.map(lambda number: mixed_request(client, number), numbers))
            time.sleep(2)
            left = client.metric("jaxdiff_running_texts") + client.metric("jaxdiff_waiting_texts")
            memory = client.metric("process_resident_memory_bytes") / 1e6
            print(
                f"{numbers.stop}: {dict(statuses)}, {left:.0f} texts left, {memory:.0f} MB",
                flush=True,
            )


@contextlib.contextmanager
def _timed(seconds: Any, name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    seconds[name] += time.perf_counter() - began


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("part", choices=["speed", "memory", "soak"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=128, help="of an answer")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--requests", type=int, default=2000, help="of the soak")
    args = parser.parse_args(argv)
    if args.part == "memory":
        memory(args.model)
        return
    if args.part == "speed":
        # With no cache, the server reads each prompt as `generate` does.
        with server(args.model, "--cached_prompts=0") as client:
            throughput(client, args.model, args.tokens, args.rounds)
            print(f"A second turn begins after {second_turn(client, args.tokens):.2f} s uncached.")
    with server(args.model) as client:
        if args.part == "soak":
            soak(client, args.requests)
            return
        print(f"A second turn begins after {second_turn(client, args.tokens):.2f} s cached.")
        print(f"Passes of a long text until a short one's first: {passes_before_a_start(client)}")


if __name__ == "__main__":
    main()
