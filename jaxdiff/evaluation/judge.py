"""A pretrained GPT-2 that scores generated text."""

import functools
from collections.abc import Sequence

import jax
from jaxtyping import Array, Float

from jaxdiff import networks
from jaxdiff.data.encoding import chunks, pad_rows, padded_width
from jaxdiff.data.tokenizer import Tokenizer, read_backend
from jaxdiff.errors import UserError
from jaxdiff.networks import pretrained
from jaxdiff.networks.gpt2 import Gpt2Spec
from jaxdiff.networks.layers import Runtime
from jaxdiff.ops.vocabulary_head import cross_entropy
from jaxdiff.storage import hub
from jaxdiff.types import Params, Tokens
from jaxdiff.utils import token_rows

_BATCH = 8


@functools.partial(jax.jit, static_argnames=("spec", "start"))
def _summed_nll(
    spec: Gpt2Spec, start: int, params: Params, tokens: Tokens
) -> Float[Array, "batch"]:
    net = networks.bind(spec, Runtime(), params)
    memory = net.encode(token_rows.empty_like(tokens))
    shifted = token_rows.whole(token_rows.prepend(start, tokens).ids[:, :-1])
    hidden = net.decode(memory, shifted)
    return cross_entropy(hidden, net.head(), tokens.ids, token_rows.in_use(tokens)).sum(axis=1)


class Judge:
    """A GPT-2 with its own tokenizer.

    It fetches the files at once, so that a wrong name shows early, and reads the weights only when
    it scores.
    """

    def __init__(self, name: str) -> None:
        with hub.opened(name, hub.CONFIG_FILES) as folder:
            spec = pretrained.read_spec(folder)
        if not isinstance(spec, Gpt2Spec):
            raise UserError(f"eval.judge must be a GPT-2, and {name} is a {spec.kind} model.")
        self._spec = spec
        self.name = name
        self._folder = hub.fetch(name, hub.MODEL_FILES + hub.TOKENIZER_FILES)
        self.tokenizer = Tokenizer(read_backend(self._folder))

    @functools.cached_property
    def _params(self) -> Params:
        return jax.device_put(pretrained.read_params(self._folder, self._spec))

    def nll(self, texts: Sequence[Sequence[int]]) -> list[float]:
        """Returns each text's summed negative log-likelihood.

        A text follows <|endoftext|>, and one past the judge's positions is split.
        """
        spec = self._spec
        start = self.tokenizer.vocabulary.eos
        totals = [0.0] * len(texts)
        pieces = [
            (number, piece)
            for number, text in enumerate(texts)
            for piece in chunks(text, spec.positions)
        ]
        for batch in chunks(sorted(pieces, key=lambda item: -len(item[1])), _BATCH):
            numbers, rows = zip(*batch, strict=True)
            fillers: list[list[int]] = [[]] * (_BATCH - len(rows))
            width = padded_width(len(rows[0]), spec.positions)
            tokens = pad_rows([*rows, *fillers], width, start)
            with jax.default_matmul_precision("highest"):
                sums = _summed_nll(spec, start, self._params, tokens).tolist()
            for number, total in zip(numbers, sums, strict=False):
                totals[number] += total
        return totals
