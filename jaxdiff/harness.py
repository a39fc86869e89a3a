"""Any jaxdiff model in EleutherAI's `lm-evaluation-harness`, as the model type `jaxdiff`.

`python -m jaxdiff.harness` takes the harness's own flags. It needs the extra `harness`.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from jaxdiff.errors import UserError
from jaxdiff.evaluation import continuations
from jaxdiff.inference.likelihood import DRAWS, scorer
from jaxdiff.model import Model, load

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
except ImportError as error:
    raise UserError("jaxdiff.harness needs lm-eval: pip install 'jaxdiff[harness]'.") from error

_NEW_TOKENS = 256  # the harness's own default


@register_model("jaxdiff")
class JaxdiffLM(LM):
    """`pretrained` is a Model, or what `jaxdiff.load` takes. `options` are its sampler's."""

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | Model,
        batch_size: int | str | None = None,
        draws: int = DRAWS,
        seed: int | None = None,
        checkpoint: str | int | None = None,
        device: str | None = None,  # The harness passes these two to every model.
        max_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.model = pretrained if isinstance(pretrained, Model) else load(pretrained, checkpoint)
        self._engine = self.model.engine
        self._engine.configure(options=options)  # A wrong one is refused before any task is run.
        is_chosen = batch_size is not None and not str(batch_size).startswith("auto")
        self._run: dict[str, Any] = {"seed": seed, "batch_size": batch_size if is_chosen else None}
        self._draws = draws
        self._options = options

    def loglikelihood(self, requests: Sequence[Instance]) -> list[tuple[float, bool]]:
        """log p(continuation | context), and whether greedy decoding would write it."""
        pairs = [request.args for request in requests]
        if continuations.reads_any_text(self._engine):
            return continuations.log_likelihoods(self._engine, pairs, self._run["batch_size"])
        # These models score whole texts alone, and no one order of writing is theirs.
        if self.model.settings.data.source:
            answers = [continuation.removeprefix(" ") for _, continuation in pairs]
            nlls = self._nlls(answers, [context for context, _ in pairs])
        else:
            nlls = self._nlls([context + continuation for context, continuation in pairs])
        return [(-nll, False) for nll in nlls]

    def loglikelihood_rolling(self, requests: Sequence[Instance]) -> list[float]:
        """log p(text). One that is too long for the model is scored in pieces."""
        texts = [request.args[0] for request in requests]
        if continuations.reads_any_text(self._engine):
            return continuations.rolling(self._engine, texts, self._run["batch_size"])
        if self.model.settings.data.source:
            raise UserError("This model answers sources, and has no likelihood for a text alone.")
        score = scorer(self._engine, **self._run, draws=self._draws)
        pieces = list(map(self._engine.encoder().pieces, texts))
        scores = score(([], piece) for of_a_text in pieces for piece in of_a_text)
        return [-sum(next(scores).nll for _ in of_a_text) for of_a_text in pieces]

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        """The answer to each context, up to the first of the task's stop strings."""
        if not self.model.settings.data.source:
            raise UserError("This model takes no source, and so cannot answer a task's prompts.")
        by_limit = defaultdict(list)
        for number, request in enumerate(requests):
            by_limit[request.args[1].get("max_gen_toks", _NEW_TOKENS)].append(number)
        texts: dict[int, str] = {}
        for limit, numbers in by_limit.items():
            contexts = [requests[number].args[0] for number in numbers]
            texts |= zip(numbers, self._answers(contexts, limit), strict=True)
        return [
            _before_any(texts[number], request.args[1].get("until") or [])
            for number, request in enumerate(requests)
        ]

    def _nlls(self, targets: list[str], sources: list[str] | None = None) -> list[float]:
        scores = self.model.score(targets, sources, draws=self._draws, **self._run)
        return [score.nll for score in scores]

    def _answers(self, contexts: list[str], limit: int) -> list[str]:
        options = self._options
        if hasattr(self.model.settings.sample, "max_new_tokens"):
            options = {"max_new_tokens": limit} | (options or {"greedy": True})
        if self._engine.metadata.task.continues_source:
            return continuations.generate(self._engine, contexts, **self._run, options=options)
        return self.model.generate(contexts, **self._run, **options)


def _before_any(text: str, stops: str | Sequence[str]) -> str:
    for stop in filter(None, [stops] if isinstance(stops, str) else stops):
        text = text.partition(stop)[0]
    return text


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
