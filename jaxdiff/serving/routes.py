"""The routes that write: OpenAI's two, and ours for prompts, drafts and edits."""

import asyncio
import contextlib
import functools
import json
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from jaxdiff.data.conversations import Conversation
from jaxdiff.data.infilling import OneGap
from jaxdiff.errors import require
from jaxdiff.inference.call import Call
from jaxdiff.inference.requests import Job
from jaxdiff.inference.results import Answer, Result
from jaxdiff.inference.token_scores import can_score
from jaxdiff.serving import bodies, openai
from jaxdiff.serving.guard import CLIENT_LEFT
from jaxdiff.serving.metrics import Metrics
from jaxdiff.serving.openai import Json
from jaxdiff.serving.passes import PieceEvents, pieces_of
from jaxdiff.serving.refusals import UnknownModel, refusal_for
from jaxdiff.serving.service import Service

BodyType = TypeVar("BodyType", bound=bodies.Body)

_GAP_TOKENS = 16  # OpenAI's default for max_tokens, which is a gap's length on a canvas


@dataclass(frozen=True)
class Routes:
    """Each public method is a route. The first of the model's `names` is the one that is shown."""

    service: Service
    metrics: Metrics
    names: Sequence[str]

    async def chat(self, request: Request) -> Response:
        """POST /v1/chat/completions."""
        body = self._body(request, bodies.ChatBody)
        job = self._conversation(body.messages, body.prefix)
        top = body.top_logprobs if body.logprobs else None
        return await self._as_openai(request, body, [job], body.options(), top)

    async def completions(self, request: Request) -> Response:
        """POST /v1/completions. A prompt is plain text, and a suffix leaves a gap after it."""
        body = self._body(request, bodies.CompletionBody)
        loaded = self.service.loaded
        options = {"chat": not loaded.tokenizer.is_stock} | body.options()
        if body.suffix:
            require(body.logprobs is None, "logprobs does not go with a suffix.")
            require(
                all(isinstance(x, str) for x in body.prompts), "A suffix needs a text before it."
            )
            tokens = body.most_tokens or _GAP_TOKENS
            if tokens >= loaded.metadata.task.room:  # That is a limit, and no length.
                tokens = min(_GAP_TOKENS, loaded.metadata.task.room // 2)
            length = None if self.service.chooses_gap_lengths else tokens
            jobs = [self._draft(OneGap.between(x, body.suffix), None, length) for x in body.prompts]
        else:
            jobs = [self.service.job_for(prompt) for prompt in body.prompts]
        top = body.logprobs
        if top == 1 and (body.stream or not can_score(loaded)):  # It gets the chosen token alone.
            top = 0
        return await self._as_openai(request, body, jobs, options, top, body.echo)

    async def generate(self, request: Request) -> Response:
        """POST /v1/generate."""
        body = self._body(request, bodies.GenerateBody)
        require(not (body.messages and body.prompt), "Give a prompt or messages, and not both.")
        job = (
            self._conversation(body.messages, body.prefix)
            if body.messages
            else self.service.job_for(body.prompt, body.prefix)
        )
        return await self._as_passes(request, body, job, body.options(), body.max_tokens)

    async def infill(self, request: Request) -> Response:
        """POST /v1/infill."""
        body = self._body(request, bodies.InfillBody)
        job = self._draft(body.draft, body.source, body.tokens)
        is_plain = body.source is None and self.service.format.fills_plain_text
        return await self._as_passes(request, body, job, {"chat": not is_plain} | body.options())

    async def edit(self, request: Request) -> Response:
        """POST /v1/edit."""
        body = self._body(request, bodies.EditBody)
        require(
            self.service.format.edits,
            "This model makes no edits. One that configs/edit.py trains does.",
        )
        return await self._as_passes(request, body, Job(body.text), body.options())

    def _body(self, request: Request, kind: type[BodyType]) -> BodyType:
        body = kind.model_validate_json(request.state.body)
        if body.model and body.model not in self.names:
            raise UnknownModel(f"This server has one model, which is {self.names[0]}.")
        return body

    def _conversation(self, messages: Sequence[bodies.Message], prefix: str) -> Job:
        require(
            self.service.format.takes_source,
            "This model takes no messages. Send it a prompt, or a draft.",
        )
        return Job(Conversation.of([message.for_template() for message in messages]), prefix=prefix)

    def _draft(self, draft: Any, source: str | None, tokens: Any) -> Job:
        service = self.service
        require(
            service.fills_gaps, "This model fills no gaps. An insertion model or a canvas does."
        )
        require(service.format.takes_source or source is None, "This model takes no source.")
        require(
            source is not None
            or service.format.fills_plain_text
            or not service.format.takes_source,
            "This model fills a gap only beside a source. Send both to /v1/infill.",
        )
        return Job(source or "", draft, tokens)

    async def _as_openai(
        self,
        request: Request,
        body: bodies.OpenAiBody,
        jobs: list[Job],
        options: Json,
        top: int | None,
        echo: bool = False,
    ) -> Response:
        """`top` is how many alternatives each token's logprob comes with, or None for none."""
        loaded = self.service.loaded
        require(
            not (top or echo) or not (body.stream or jobs[0].draft),
            "echo and the likeliest tokens' logprobs go with neither a stream nor a suffix.",
        )
        require(
            top is None or not (top or echo) or can_score(loaded),
            "Only a decoder that reads from left to right gives other logprobs than its output's.",
        )
        loaded.configure(options={"stop": body.stops})  # to refuse too many or too long
        if not (self.service.format.edits or jobs[0].draft):  # The reply cuts those itself.
            options = options | {"stop": body.stops}
        if body.n > 1 and "greedy" not in options and loaded.configure().options.get("greedy"):
            options = {"temperature": 1.0} | options  # Several texts are draws, as in Python.
        copies = [job for job in jobs for _ in range(body.n)]
        call, answers = await self._start(
            request, body, copies, options, max_tokens=body.most_tokens, logprobs=top is not None
        )
        is_chat = isinstance(body, bodies.ChatBody)
        asked = openai.Asked(is_chat, body.stops, body.most_tokens, top, echo)
        reply = openai.Reply(loaded, self.names[0], asked)

        async def chunks() -> AsyncIterator[Json]:
            async for answer in answers:
                if chunk := reply.chunk(answer):
                    yield chunk
            if body.stream_options.include_usage:
                yield reply.usage_chunk(_in_order(call), body.n)

        if body.stream:
            return _stream(chunks())
        async for _ in answers:
            pass
        return as_json(await run_in_threadpool(reply.whole, _in_order(call), body.n))

    async def _as_passes(
        self,
        request: Request,
        body: bodies.Body,
        job: Job,
        options: Json,
        max_tokens: int | None = None,
    ) -> Response:
        tokenizer = self.service.loaded.tokenizer
        require(
            not (max_tokens and self.service.format.edits),
            "An edited text is never cut to max_tokens.",
        )
        call, answers = await self._start(
            request, body, [job], options, max_tokens=max_tokens, every_pass=body.stream
        )
        began = time.perf_counter()  # after any compiling, so that two samplers can be compared

        def event(answer: Answer) -> Json:
            seconds = round(time.perf_counter() - began, 3)
            fields: Json = {
                "passes": answer.passes,
                "seconds": seconds,
                "finish_reason": answer.finish_reason,
            }
            if not answer.finish_reason:
                return fields
            result = Result.of(tokenizer, answer)
            if result.edits is not None:
                fields["edits"] = [span._asdict() for span in result.edits]
            return fields | {"text": result}

        async def events() -> AsyncIterator[Json]:
            before = None
            shown = PieceEvents()
            async for answer in answers:
                pieces = pieces_of(tokenizer, before, answer)
                yield event(answer) | shown.fields(pieces, bool(answer.finish_reason))
                before = answer

        if body.stream:
            return _stream(events())
        async for _ in answers:
            pass
        return as_json(event(call.finished[0]))

    async def _start(
        self, request: Request, body: bodies.Body, jobs: list[Job], options: Json, **how: Any
    ) -> tuple[Call, AsyncIterator[Answer]]:
        """Returns the call and its answers. It is given up as soon as its client has gone."""
        loop, has_news = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop closes before the engine does.
                loop.call_soon_threadsafe(has_news.set)

        seed = None if body.seed is None else body.seed % 2**32
        call = await run_in_threadpool(self.service.start, jobs, options, wake, seed=seed, **how)

        async def leave_with_the_client() -> None:
            # The body has been read, so the next message is of the connection's or the reply's end.
            await request.receive()
            self.service.engine.abort(call)
            has_news.set()

        request.state.watcher = asyncio.create_task(leave_with_the_client())

        async def answers() -> AsyncIterator[Answer]:
            try:
                while not call.is_finished:
                    await has_news.wait()
                    has_news.clear()
                    for answer in call.take():
                        self._count(answer)
                        yield answer
                    if request.state.watcher.done():
                        raise ClientDisconnect
            finally:  # A stream that nobody reads is dropped.
                self.service.engine.abort(call)

        return call, answers()

    def _count(self, answer: Answer) -> None:
        if answer.finish_reason:
            tokens = self.metrics.tokens
            tokens.labels("prompt").inc(openai.prompt_tokens(self.service.loaded.tokenizer, answer))
            tokens.labels("cached").inc(answer.cached_tokens)
            tokens.labels("output").inc(len(answer.ids))
            self.metrics.passes.inc(answer.passes)


def answering(route: Any) -> Any:
    """Returns the route, with a response in place of any error."""

    @functools.wraps(route)
    async def answer(request: Request) -> Response:
        try:
            return await route(request)
        except ClientDisconnect:
            return Response(status_code=CLIENT_LEFT)
        except Exception as error:
            return refusal_for(error)

    return answer


def as_json(body: Json) -> Response:
    """Returns the response that holds it."""
    return Response(json.dumps(body), media_type="application/json")


def _stream(events: AsyncIterator[Json]) -> Response:
    """Returns server-sent events. The status has gone by the time of an error, which is one too."""

    async def lines() -> AsyncIterator[str]:
        try:
            async for event in events:
                yield f"data: {json.dumps(event)}\n\n"
            yield "data: [DONE]\n\n"
        except ClientDisconnect:
            return
        except Exception as error:
            yield f"data: {bytes(refusal_for(error).body).decode()}\n\n"

    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines(), media_type="text/event-stream", headers=headers)


def _in_order(call: Call) -> list[Answer]:
    return [call.finished[number] for number in range(len(call.requests))]
