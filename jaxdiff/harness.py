"""Any jaxdiff model in EleutherAI's `lm-evaluation-harness`, as the model type `jaxdiff`.

`python -m jaxdiff.harness` takes the harness's own flags. It needs the extra `harness`.
"""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from jaxdiff.data import chat_templates
from jaxdiff.data.encoding import Cut
from jaxdiff.errors import UserError, require
from jaxdiff.evaluation import continuations
from jaxdiff.inference import generation
from jaxdiff.inference.likelihood import DRAWS, Pair, scorer
from jaxdiff.inference.requests import Job, Request
from jaxdiff.inference.results import Result
from jaxdiff.model import Model, load
from jaxdiff.storage.lengths import positions_of, widest_task

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    raise UserError("jaxdiff.harness needs lm-eval: pip install 'jaxdiff[harness]'.") from error

_NEW_TOKENS = 256  # the harness's own default
_TOP_K = 50  # that of `transformers`


@register_model("jaxdiff")
class JaxdiffLM(TemplateLM):
    """`pretrained` is a Model, or what `jaxdiff.load` takes. `options` are its sampler's.

    A stock model, a chat model and an `arm` of plain text are read token by token, as by the
    harness's `hf` model, and so is a published diffusion model, which gives bounds. Any other takes
    a context as its source, and scores whole texts.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | Model,
        batch_size: int | str | None = None,
        draws: int = DRAWS,
        seed: int | None = None,
        checkpoint: str | int | None = None,
        dtype: str | None = None,
        device: str | None = None,  # The harness passes these two to every model.
        max_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(pretrained, Model):
            pretrained = load(pretrained, checkpoint, dtype=dtype)
        self.model: Any = pretrained
        self._loaded = loaded = self.model.loaded
        is_chosen = batch_size is not None and not str(batch_size).startswith("auto")
        # A wrong option is refused before any task is run.
        config = loaded.configure(seed, int(batch_size or 0) if is_chosen else None, options)
        self._run: dict[str, Any] = {"seed": config.seed, "batch_size": config.batch_size}
        self._draws = draws
        self._options = options
        self._most_new_tokens = loaded.most_new_tokens(config.sampler)

        task, data = loaded.metadata.task, loaded.settings.data
        is_arm = bool(loaded.settings.method.needs.causal)
        self._is_joint = getattr(loaded.settings.method, "joint", False)
        self._goes_on = self._is_joint or (is_arm and bool(data.source) and not task.opening)
        self._is_plain_arm = is_arm and not data.source
        self._by_token = self._goes_on or self._is_plain_arm or task.stock is not None
        self.backend = "causal" if self._goes_on or self._is_plain_arm else "seq2seq"
        self.max_length = positions_of(loaded.metadata.network_spec, data)
        if self._is_joint:  # It also reads the last token.
            self.max_length -= 1
        if self._is_plain_arm:
            self.max_length = widest_task(loaded.metadata).room + len(self._opening)

    @property
    def eot_token_id(self) -> int:
        return self.model.tokenizer.vocabulary.eos

    @property
    def prefix_token_id(self) -> int:
        """The token after which a text with no context is scored."""
        conventions = self.model.tokenizer.conventions
        has_start = conventions and conventions.bos
        return self.model.tokenizer.vocabulary.bos if has_start else self.eot_token_id

    @property
    def tokenizer_name(self) -> str:
        """By this the harness keeps the prompts that it has made."""
        return self._loaded.fingerprint

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.model.tokenizer.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        require(
            self.model.tokenizer.chat_template and self._goes_on,
            "--apply_chat_template needs a model that has a chat template.",
        )
        conventions = self.model.tokenizer.conventions
        try:
            return chat_templates.render(conventions, chat_history, asks=add_generation_prompt)
        except UserError:  # As the `hf` model does, for a template that takes no system prompt.
            others = [message for message in chat_history if message["role"] != "system"]
            return chat_templates.render(conventions, others, asks=add_generation_prompt)

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        """Returns a text's tokens, within those that the model's tokenizer adds."""
        tokenizer = self.model.tokenizer
        if self._is_plain_arm:
            return [*self._opening, *tokenizer.encode([string])[0]]
        ids = [token for token, *_ in tokenizer.with_spans(string)]
        before, after = self._loaded.metadata.task.framing.around_source(tokenizer.vocabulary)
        if add_special_tokens is False or ids[:1] == [self.prefix_token_id]:
            return ids
        return [*before, *ids, *after]

    def loglikelihood(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        """Returns log p(continuation | context), and whether greedy decoding would write it."""
        pairs = [request.args for request in requests]
        if self._is_plain_arm:  # Its opening stands for an empty context.
            return self._scored([self._encode_pair(*pair) for pair in pairs])
        if self._by_token:
            return super().loglikelihood(list(requests), disable_tqdm)
        # These models score whole texts alone, and no one order of writing is theirs.
        if self.model.settings.data.source:
            answers = [continuation.removeprefix(" ") for _, continuation in pairs]
            nlls = self._nlls(answers, [context for context, _ in pairs])
        else:
            nlls = self._nlls([context + continuation for context, continuation in pairs])
        return [(-nll, False) for nll in nlls]

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        """Returns log p(text). One that is too long for the model is scored in pieces."""
        texts = [request.args[0] for request in requests]
        if self._by_token:
            windows = list(map(self._windows, texts))
            scores = iter(self._scored([pair for pairs in windows for pair in pairs]))
            return [sum(next(scores)[0] for _ in pairs) for pairs in windows]
        require(
            not self.model.settings.data.source,
            "This model answers sources, and has no likelihood for a text alone.",
        )
        score = scorer(self._loaded, **self._run, draws=self._draws)
        pieces = list(map(self._loaded.encoder().pieces, texts))
        bounds = score(([], piece) for of_a_text in pieces for piece in of_a_text)
        return [-sum(next(bounds).nll for _ in of_a_text) for of_a_text in pieces]

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        """Returns the answer to each context, under the task's own settings for generation."""
        require(
            self.model.settings.data.source,
            "This model takes no source, and so cannot answer a task's prompts.",
        )
        alike = defaultdict(list)
        for number, request in enumerate(requests):
            alike[repr(request.args[1])].append(number)
        texts: dict[int, str] = {}
        for numbers in alike.values():
            contexts = {number: requests[number].args[0] for number in numbers}
            options = self._options_for(requests[numbers[0]].args[1])
            # An edit is of a whole source, and so can be cut only once it is made.
            stops = options.pop("stop") if self._loaded.prompt_format.edits else []
            answers = (_before(stops, str(x)) for x in self._answers(contexts, options))
            texts |= zip(numbers, answers, strict=True)
        return [texts[number] for number in range(len(requests))]

    @property
    def _opening(self) -> list[int]:
        task = self._loaded.metadata.task
        return list(task.opening or [task.decoder_start])

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Where the whole continuation merges into the context's last token, that one is scored."""
        if self.backend == "seq2seq":
            return super()._encode_pair(context, continuation)
        alone, joined = self.tok_encode(context.rstrip()), self.tok_encode(context + continuation)
        if len(joined) > len(alone):
            return alone or [self.prefix_token_id], joined[len(alone) :]
        shared = len(os.path.commonprefix([alone, joined]))  # type: ignore[type-var]  # noqa: RUF071
        return joined[:shared] or [self.prefix_token_id], joined[shared:]

    def _loglikelihood_tokens(self, requests: Any, *_: Any, **__: Any) -> list[tuple[float, bool]]:
        return self._scored([(context, ids) for _, context, ids in requests])

    def _scored(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        if self._is_joint:
            return self._bounds(pairs)
        batch_size = self._run["batch_size"]
        return continuations.log_likelihoods(self._loaded, pairs, self.max_length, batch_size)

    def _bounds(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        """Returns lower bounds with no end token. A context that does not fit loses its start."""
        fitting = []
        for context, ids in pairs:
            room = min(self.max_length + 1 - len(ids), self._loaded.longest_source)
            require(room > 0, f"A continuation may have {self.max_length:,} tokens at most.")
            fitting.append((context[-room:], Cut(ids)))
        score = scorer(self._loaded, **self._run, draws=self._draws)
        return [(-bound.nll, False) for bound in score(fitting)]

    def _windows(self, text: str) -> list[Pair]:
        """Returns the contexts and continuations in which each token of the text is scored once."""
        ids = self.tok_encode(text)
        if not self._is_plain_arm:
            windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
            return list(map(make_disjoint_window, windows))
        size = self.max_length - len(self._opening) + 1
        starts = range(len(self._opening), len(ids), size)
        return [(ids[:start], ids[start : start + size]) for start in starts]

    def _nlls(self, targets: list[str], sources: list[str] | None = None) -> list[float]:
        scores = self.model.score(targets, sources, draws=self._draws, **self._run)
        return [score.nll for score in scores]

    def _options_for(self, of_the_task: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the task's settings as options, under those that the model was given."""
        asked: dict[str, Any] = dict(normalize_gen_kwargs(dict(of_the_task), _NEW_TOKENS))
        own = self.model.settings.sample
        draws, limit = asked.pop("do_sample"), asked.pop("max_gen_toks")
        asked["stop"] = list(filter(None, asked.pop("until")))
        if "num_beams" in asked:
            asked["beams"] = asked.pop("num_beams")
        takes_limit = self._is_joint or self.model.settings.method.needs.causal
        takes_limit = takes_limit and "max_new_tokens" in own
        if takes_limit and "max_length" not in asked | self._options:
            asked["max_new_tokens"] = min(limit, self._most_new_tokens)
        if draws:
            is_stock = self._loaded.metadata.task.stock and not self._is_joint
            top_k = {"top_k": own.top_k or _TOP_K} if is_stock else {}
            return {"greedy": False} | top_k | asked | self._options
        shaping = {"temperature", "top_k", "top_p"}
        asked = {key: x for key, x in asked.items() if key not in shaping}
        if takes_limit and not shaping & self._options.keys():
            asked["greedy"] = True
        return asked | self._options

    def _answers(self, contexts: Mapping[int, str], options: Mapping[str, Any]) -> list[Result]:
        """A context that does not fit loses its beginning. Each number has its own draws."""
        config = self._loaded.configure(**self._run, options=options)
        if not self._by_token:
            return list(generation.generate(self._loaded, map(Job, contexts.values()), config))
        room = self.max_length - config.new_tokens * self._goes_on
        require(
            room > 0, f"The task asks for more new tokens than the {self.max_length:,} positions."
        )
        room = min(room, self._loaded.longest_source)
        requests = (
            Request(
                self.tok_encode(text)[-room:], config.sampler, config.seed, number, stop=config.stop
            )
            for number, text in contexts.items()
        )
        answers = generation.answers(self._loaded, requests, config)
        return [Result.of(self.model.tokenizer, answer) for answer in answers]


def _before(stops: Sequence[str], text: str) -> str:
    """Returns the text up to the first of the stop strings in it."""
    return min((text.partition(stop)[0] for stop in stops), key=len, default=text)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
