"""From flat options to a sampler. `choose_sampler` alone decides which sampler a call runs."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxdiff.errors import require, require_choice, suggestion
from jaxdiff.sampling.base import SAMPLERS, Conditioned, MethodSampler, SamplerSpec
from jaxdiff.sampling.beam_search import BeamSearch
from jaxdiff.sampling.ddim import Ddim
from jaxdiff.sampling.in_blocks import in_blocks
from jaxdiff.types import Network, Prompt, Sampler, Task
from jaxdiff.utils.limits import check_limit
from jaxdiff.utils.values import convert

Options = Mapping[str, Any]

_UNSHAPED = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_COLDEST = 1e-6  # A lower temperature is greedy. Dividing by it could overflow.
_INSTEAD = {
    "min_length": " An insertion model's infill takes about how many tokens to add.",
    "max_length": " An insertion model's infill takes about how many tokens to add.",
    "max_new_tokens": " A canvas takes max_length.",
    "max_tokens": " A canvas takes max_length.",
}


class Choice(NamedTuple):
    """A sampler, and the flat options that would choose it again."""

    sampler: SamplerSpec
    options: dict[str, Any]


class WithSamplers:
    """The base of a method that has several samplers.

    A subclass has `samplers`, their classes by name, in the order in which one stands in for
    another; and `sample_defaults`, which names the default sampler and changes any other default.
    """

    def options(self, **options: Any) -> SamplerSpec:
        """Returns the sampler that these options choose."""
        own = _defaults_of_all(self)
        choice = _among(self, own, _typed(options, own, "this model"), True, False)
        return _checked(choice, self, causal=True).sampler

    def sampler(self, task: Task, net: Network, prompt: Prompt, options: SamplerSpec) -> Sampler:
        """Encodes the prompt, and returns the steps by which the sampler `options` answers it."""
        memory = options.encode(self, task, net, prompt.source)
        return options.bind(Conditioned(self, task, net, prompt, memory))


def has_samplers(method_class: type) -> bool:
    """Returns whether its `samplers` count. A subclass's `options` or `sampler` replace them."""
    names = "options", "sampler"
    return all(getattr(method_class, name) is getattr(WithSamplers, name) for name in names)


def default_options(method: Any) -> dict[str, Any]:
    """Returns the config's `sample` section for a method: the options of all of its samplers."""
    if has_samplers(type(method)):
        return _defaults_of_all(method)
    return dataclasses.asdict(method.options())


def _defaults_of_all(method: Any) -> dict[str, Any]:
    unconfigured: Any = type(method)()
    options: dict[str, Any] = {}
    for sampler_class in unconfigured.samplers.values():
        options |= sampler_class.defaults()
    return options | unconfigured.sample_defaults


def choose_sampler(
    method: Any,
    own: Options,
    given: Options,
    causal: bool = True,
    fills_gaps: bool = False,
    draws: bool = False,
) -> Choice:
    """Returns the sampler for a call, checked against the model.

    1. A sampler object, or one that the user registered, runs with its own settings. It takes
       only its blocks from the model.
    2. Otherwise the model's `own` options hold, less those that would defeat the `given` ones.
    3. A sampler that is named runs. If none is, the model's own does, unless it lacks a given
       option or does not suit the call. Then the first of the method's samplers that fits runs.
       As in `transformers`, `plain` with several `beams` is `beam`.

    The model may be `causal`. The call may need a sampler that `fills_gaps`, or that `draws`.
    """
    given = dict(given)
    if (
        "temperature" in given
        and 0 <= convert("temperature", given["temperature"], float) < _COLDEST
    ):
        given = {key: x for key, x in given.items() if key not in _UNSHAPED} | {"greedy": True}
    named: Any = given.get("sampler")
    is_the_users = isinstance(named, SamplerSpec) or (isinstance(named, str) and named in SAMPLERS)
    if draws and "greedy" in own and "greedy" not in given and not is_the_users:
        given.setdefault("temperature", own["temperature"])
    if is_the_users:
        del given["sampler"]
        sampler = named if isinstance(named, SamplerSpec) else SAMPLERS[named]()
        name = type(sampler).__name__ if sampler is named else named
        sampler = in_blocks(sampler, method, own, given)
        options = _merged(dataclasses.asdict(sampler), _typed(given, sampler.defaults(), name))
        choice = Choice(dataclasses.replace(sampler, **options), {"sampler": name, **options})
    elif has_samplers(type(method)):
        choice = _among(method, own, _typed(given, own, "this model"), causal, fills_gaps)
    else:
        options = _merged(own, _typed(given, own, "this model"))
        quantize = options.get("quantize", "none")
        sampler = MethodSampler(options=method.options(**options), quantize=quantize)
        choice = Choice(sampler, options)
    require(
        not (draws and choice.sampler.left_to_right)
        or not (choice.sampler.greedy or choice.options.get("beams", 1) > 1),
        "Beam search and greedy decoding give one text. num_return_sequences draws its texts, "
        "and takes temperature, top_k and top_p.",
    )
    return _checked(choice, method, causal)


def _checked(choice: Choice, method: Any, causal: bool) -> Choice:
    choice.sampler.check()
    reason = choice.sampler.cannot_run(method, causal)
    require(not reason, f"sampler={choice.options.get('sampler')} {reason}.")
    return choice


def _among(method: Any, own: Options, given: Options, causal: bool, fills_gaps: bool) -> Choice:
    """Chooses among the method's own samplers, by rule 3 of `choose_sampler`."""
    samplers: Mapping[str, type[SamplerSpec]] = method.samplers
    defaults = _defaults_of_all(method)
    # `paper` and `confidence` are words for an algorithm, which its own name chooses too.
    words = {each.algorithm: word for word, each in samplers.items()}
    if given.get("sampler") in words.keys() - samplers.keys():
        given = {**given, "sampler": words[given["sampler"]]}
    options = _merged(own, given)
    require_choice("sampler", options["sampler"], [*samplers, *SAMPLERS.keys() - {own["sampler"]}])
    # An option at its default is turned off, and so asks for no sampler.
    asked = {key for key, value in given.items() if value != defaults[key] or key == "steps"}
    asked.discard("sampler")

    def built(name: str) -> SamplerSpec:
        return samplers[name](**{key: options[key] for key in samplers[name].defaults()})

    def fits(name: str) -> bool:
        sampler = built(name)
        suits_call = not (fills_gaps and sampler.left_to_right)
        has_options = asked <= sampler.defaults().keys()
        return has_options and suits_call and not sampler.cannot_run(method, causal)

    name = options["sampler"]
    if name == "plain" and options["beams"] > 1:
        name = "beam"
    if name == "beam" and options["beams"] == 1 and "sampler" in given and "beams" not in given:
        options = _merged(own, {**given, "beams": BeamSearch.beams})
    if "sampler" not in given:
        name = next(filter(fits, [name, *samplers]), name)
    elif samplers[name] is Ddim and "greedy" not in given:  # The paper takes the argmax.
        options["greedy"] = _UNSHAPED.items() <= options.items() and "temperature" not in given
    taken = samplers[name].defaults()
    for key in sorted(asked - taken.keys()):
        others = " or ".join(other for other in samplers if key in samplers[other].defaults())
        require(others, f"The option {key} does not apply to this model.")
        require(False, f"The option {key} applies only with sampler={others}, and not {name}.")
    if name != own["sampler"]:
        options |= {key: defaults[key] for key in options.keys() - taken.keys() - {"steps"}}
    return Choice(built(name), options | {"sampler": name})


def _merged(own: Options, given: Options) -> dict[str, Any]:
    """Returns `own` with the `given` options, each of which turns off those that it excludes."""
    draws = "temperature" in given or given.get("top_k", 0) > 0 or given.get("top_p", 1) < 1
    draws |= given.get("min_p", 0) > 0
    turned_off: dict[str, Any] = {}
    if draws:
        turned_off |= {"greedy": False, "beams": 1}
    if draws or given.get("greedy") is False:
        turned_off["tolerance"] = 0.0
    if given.get("greedy") or given.get("beams", 1) > 1:
        turned_off |= _UNSHAPED
    if given.get("order", "confidence") != "confidence":
        turned_off["threshold"] = 1.0
    if given.keys() & {"max_length", "max_new_tokens"}:
        turned_off |= {"max_length": 0, "max_new_tokens": 0}
    return {key: given.get(key, turned_off.get(key, value)) for key, value in own.items()}


def _typed(given: Options, known: Options, owner: str) -> dict[str, Any]:
    """Returns flags or keywords in the types of the `known` options, and refuses any other."""
    typed = {}
    for key, value in given.items():
        hint = _INSTEAD.get(key) if "max_new_tokens" not in known else ""
        hint = hint or suggestion(key, known) or f" Its options are: {', '.join(sorted(known))}."
        require(key in known, f"The option {key} does not apply to {owner}.{hint}")
        typed[key] = convert(key, value, type(known[key]))
        if isinstance(typed[key], int | float):
            check_limit(f"sample.{key}", typed[key], called=key)
    return typed
