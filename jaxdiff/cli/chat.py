"""A chat in the terminal, which shows each pass as it is taken."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.live import Live

from jaxdiff.data import in_memory
from jaxdiff.data.conversations import Conversation, Message
from jaxdiff.data.encoding import TooLong
from jaxdiff.data.infilling import GAP
from jaxdiff.errors import UserError, printable
from jaxdiff.inference.replays import Piece
from jaxdiff.inference.requests import Job
from jaxdiff.inference.results import Answer, Result
from jaxdiff.report.terminal import styled
from jaxdiff.serving.passes import pieces_of
from jaxdiff.serving.service import Service

_HELP = "/clear forgets the conversation, Ctrl-C stops an answer, and /exit or Ctrl-D leaves."
_GAP_TOKENS = 8  # for a canvas, unless --tokens says


class Chat:
    """A model with a chat template sees the conversation. Any other takes each line on its own."""

    def __init__(
        self,
        service: Service,
        system: str | None,
        seed: int | None,
        tokens: int | Sequence[int] | None,
    ) -> None:
        self._service = service
        self._opening: list[Message] = [{"role": "system", "content": system}] if system else []
        self._messages = self._opening
        self._seed = seed
        self._tokens = tokens if service.chooses_gap_lengths else tokens or _GAP_TOKENS
        self._console = Console(highlight=False)
        self._remarks = Console(stderr=True, style="dim", markup=False, highlight=False)

    def run(self) -> None:
        """Answers each line of the input."""
        self._remarks.print(f"{_HELP} The first answer waits for the model to compile.")
        for line in _lines():
            if line.strip() == "/exit":
                return
            if line.strip() == "/clear":
                self._messages = self._opening
            elif line.strip():
                self._answer_or_refuse(line)

    def _answer_or_refuse(self, line: str) -> None:
        try:
            self._answer(in_memory.text_of(line))
        except KeyboardInterrupt:
            self._remarks.print("Stopped. That turn is forgotten.")
        except UserError as error:
            has_history = isinstance(error, TooLong) and self._messages != self._opening
            self._remarks.print(
                f"Error: {printable(str(error))}" + " /clear starts afresh." * has_history
            )

    def _answer(self, line: str) -> None:
        service = self._service
        tokenizer = service.loaded.tokenizer
        asked = [*self._messages, {"role": "user", "content": line}]
        takes_drafts = service.fills_gaps and (
            service.format.fills_plain_text or not service.format.takes_source
        )
        if service.chats:
            job = Job(Conversation.of(asked))
        elif GAP in line and takes_drafts:
            job = Job(draft=line, tokens=self._tokens)
        else:
            job = service.job_for(line)

        has_news = threading.Event()
        call = service.start([job], {}, has_news.set, seed=self._seed, every_pass=True)
        began = time.perf_counter()
        before: Answer | None = None
        pieces: list[Piece] = []
        try:
            with Live(console=self._console, transient=True) as live:
                while not call.is_finished and has_news.wait():
                    has_news.clear()
                    for answer in call.take():
                        pieces = pieces_of(tokenizer, before, answer)
                        live.update(styled(pieces))
                        before = answer
        finally:
            service.engine.abort(call)

        result = Result.of(tokenizer, call.finished[0])
        shown = pieces if result.edits else [Piece(result, "old")]
        self._console.print(styled(shown), soft_wrap=True)
        cut = " · cut short" * result.unfinished
        passes = f"{result.passes} {'pass' if result.passes == 1 else 'passes'}"
        self._remarks.print(f"{passes} · {time.perf_counter() - began:.2f} s{cut}")
        if service.chats:
            self._messages = [*asked, {"role": "assistant", "content": str(result)}]


def _lines() -> Iterator[str]:
    """Yields what is typed. At the prompt, Ctrl-C drops the line."""
    with contextlib.suppress(ImportError):  # Windows has none.
        import readline  # noqa: F401 (It gives `input` its editing keys and history.)
    while True:
        try:
            yield input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            print()
