"""jaxdiff's diffusion samplers for BART, in PyTorch.

An export carries this file as custom_generate/generate.py. Masks are drawn as in JAX, so a list of
sources and a seed give jaxdiff's text wherever tokens are chosen greedily.
"""

import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch
from transformers.utils import cached_file
from transformers.utils.versions import require_version

Keys = tuple[np.ndarray, np.ndarray]  # the two words of each row's key
Denoiser = Callable[[torch.Tensor], torch.Tensor]
States = Callable[[int, list[int]], torch.Tensor]  # the decoder's, for a row and its tokens
# From a canvas: tokens, and their log-probabilities.
Predict = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]

_UNSHAPED = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_CANDIDATES = 32  # as in jaxdiff.sampling.guesses


@torch.no_grad()
def generate(
    inputs: torch.Tensor | None = None,
    *,
    model: Any,
    input_ids: torch.Tensor | None = None,
    attention_mask: torch.Tensor | None = None,
    seed: int | None = None,
    **options: Any,
) -> torch.Tensor:
    """Returns the outputs' tokens, padded on the right. `options` are such as `steps`."""
    config = model.config
    settings = config.jaxdiff
    options = {name: value for name, value in options.items() if value is not None}
    if unknown := options.keys() - settings["sample"].keys():
        raise ValueError(
            f"This sampler takes {', '.join(settings['sample'])} and seed, "
            f"not {', '.join(unknown)}."
        )
    options = _resolved(settings, options)
    source = input_ids if inputs is None else inputs
    if source is None:
        raise ValueError("This sampler needs input_ids.")
    _check(options)
    if not getattr(config, "is_causal", True):
        require_version(
            "transformers>=5.2",
            "Before that, this model's bidirectional decoder would run as a causal one.",
        )
    attention_mask = source != config.pad_token_id if attention_mask is None else attention_mask
    encoded = model.get_encoder()(input_ids=source, attention_mask=attention_mask)

    def denoise(ids: torch.Tensor) -> torch.Tensor:
        inputs = {
            "encoder_outputs": encoded,
            "attention_mask": attention_mask,
            "decoder_input_ids": ids.to(source),
        }
        return model(**inputs, use_cache=False).logits.float()

    def states(row: int, ids: list[int]) -> torch.Tensor:
        inputs = {
            "encoder_hidden_states": encoded.last_hidden_state[row, None],
            "encoder_attention_mask": attention_mask[row, None],
            "input_ids": source.new_tensor([ids]),
        }
        return model.get_decoder()(**inputs, use_cache=False).last_hidden_state[0].float()

    seed = settings["seed"] if seed is None else seed
    root = _fold((np.zeros(1, np.uint32), np.full(1, seed, np.uint32)), "sample")
    sample = {"two_step": _two_step, "mdm": _mdm}[settings["method"]["name"]]
    if options["sampler"] == "verified":
        sample = _left_to_right
    keys = _fold(root, np.arange(len(source)))
    candidates = []
    for number in range(options["candidates"]):
        own_keys = _fold(_fold(keys, "candidate"), number) if number else keys
        if options["sampler"] == "jacobi":
            rows = _jacobi(model, options, states, own_keys)
        else:
            rows = sample(config, options | {"varied": number > 0}, denoise, own_keys)
        candidates.append([_text(row, config, options["merge_repeats"]) for row in rows])
    texts = [source.new_tensor(_consensus(group)) for group in zip(*candidates, strict=True)]
    return torch.nn.utils.rnn.pad_sequence(
        texts, batch_first=True, padding_value=config.pad_token_id
    )


def _resolved(settings: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Returns the saved options with the `given` ones, as jaxdiff's `choose_sampler` does."""
    samplers, defaults = settings["samplers"], settings["defaults"]
    if 0 <= given.get("temperature", 1) < 1e-6:
        given = {key: x for key, x in given.items() if key not in _UNSHAPED} | {"greedy": True}
    draws = "temperature" in given or any(given.get(key, x) != x for key, x in _UNSHAPED.items())
    turned_off: dict[str, Any] = {"greedy": False} if draws else {}
    if draws or given.get("greedy") is False:
        turned_off["tolerance"] = 0.0
    if given.get("greedy"):
        turned_off |= _UNSHAPED
    options = settings["sample"] | turned_off | given

    asked = {key for key, x in given.items() if x != defaults[key] or key == "steps"} - {"sampler"}
    name = options["sampler"]
    if name not in samplers:
        raise ValueError(f"sampler must be {' or '.join(samplers)}.")
    is_ddim = name in ("ddim", "paper") and settings["method"]["name"] == "two_step"
    if "sampler" not in given:
        name = next((x for x in [name, *samplers] if asked <= set(samplers[x])), name)
    elif is_ddim and "greedy" not in given:
        options["greedy"] = _UNSHAPED.items() <= options.items() and "temperature" not in given
    if lacking := asked - set(samplers[name]):
        raise ValueError(f"sampler={name} takes none of {', '.join(sorted(lacking))}.")
    return defaults | {key: options[key] for key in samplers[name]} | {"sampler": name}


def _check(options: dict[str, Any]) -> None:
    candidates = options["candidates"]
    threshold = options["threshold"]
    tolerance = options.get("tolerance", 0)
    lengths = options["min_length"] or options["max_length"]
    rules = {
        "steps must be at least 1, and at most 100,000.": 1 <= options["steps"] <= 100_000,
        "temperature and top_p must be above 0.": min(options["temperature"], options["top_p"]) > 0,
        "top_k must not be negative.": options["top_k"] >= 0,
        "candidates must be at most 256.": candidates <= 256,
        "candidates must be 1, or 3 or more.": candidates == 1 or candidates >= 3,
        "tolerance must not be negative.": tolerance >= 0,
        "tolerance needs greedy jacobi.": not tolerance or options["greedy"],
        "min_length and max_length need jaxdiff: here, set them to 0.": not lengths,
        "threshold must be at most 1.": threshold <= 1,
        "threshold and patience must not be negative.": min(threshold, options["patience"]) >= 0,
        "lookahead must be -1 or more.": options["lookahead"] >= -1,
    }
    if broken := [message for message, holds in rules.items() if not holds]:
        raise ValueError(" ".join(broken))


def _left_to_right(
    config: Any, options: dict[str, Any], denoise: Denoiser, keys: Keys
) -> list[list[int]]:
    """Returns the text of `sampler=verified`, a token a pass."""
    opening = [config.bos_token_id]
    if config.jaxdiff["method"]["name"] == "two_step":
        opening.insert(0, config.decoder_start_token_id)
    ids = torch.tensor([opening] * len(keys[0]))
    forbidden = [config.pad_token_id, config.bos_token_id, config.jaxdiff["mask_token_id"]]
    generator = torch.Generator().manual_seed(int(keys[0][0]))
    for _ in range(config.jaxdiff["room"] + 1):
        logits = denoise(ids)[:, -1].cpu()
        logits[:, forbidden] = -torch.inf
        chosen = logits.argmax(-1) if options["greedy"] else _draw(logits, options, generator)
        ids = torch.cat([ids, chosen[:, None]], dim=1)
        if (ids[:, len(opening) :] == config.eos_token_id).any(1).all():
            break
    return ids[:, len(opening) :].tolist()


def _two_step(
    config: Any, options: dict[str, Any], denoise: Denoiser, keys: Keys
) -> list[list[int]]:
    method = config.jaxdiff["method"]
    mask = config.jaxdiff["mask_token_id"]
    blank = config.jaxdiff["blank_token_id"]
    total = method["timesteps"]
    steps = options["steps"]
    width = config.jaxdiff["room"] + 2
    keep = np.cumprod(1 - np.linspace(0, method["final_mask_rate"], total + 1)).astype(np.float32)
    guess = torch.full((len(keys[0]), width), mask)

    def choose(ids: torch.Tensor, keys: Keys = keys) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns a token for each place, and the log-probabilities of all."""
        ids = ids if blank is None else ids.masked_fill(ids == blank, mask)
        logits = denoise(_prepend(config.eos_token_id, ids[:, :-1]) if method["shifted"] else ids)
        logits[..., mask] = -torch.inf
        scores = logits.log_softmax(-1)
        ranked = scores if options["greedy"] else _reshaped(scores, options) + _gumbel(keys, scores)
        return ranked.argmax(-1).cpu(), scores

    def predict(ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        chosen, scores = choose(ids)
        return chosen, scores.gather(-1, chosen[..., None].to(scores.device))[..., 0].cpu()

    if options["sampler"] == "confidence":
        guess = _by_confidence(config, options, predict, guess, keys, revises=True)
    else:
        for step in range(steps):
            draws = _uniform(_fold(keys, max(step - 1, 0)), width)
            hidden = draws >= keep[total - step * total // steps]
            guess = choose(guess.masked_fill(hidden, mask), _fold(keys, step))[0]
    return guess.tolist()


def _mdm(config: Any, options: dict[str, Any], denoise: Denoiser, keys: Keys) -> list[list[int]]:
    mask = config.jaxdiff["mask_token_id"]
    steps = options["steps"]
    width = config.jaxdiff["room"] + 1
    ids = torch.full((len(keys[0]), width), mask)
    generator = torch.Generator().manual_seed(int(keys[0][0]))

    def predict(ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits = denoise(_prepend(config.bos_token_id, ids))
        wanted = ids == mask
        aligned = logits[:, :-1] if config.jaxdiff["method"]["shifted"] else logits[:, 1:]
        logits = aligned[wanted].cpu()
        logits[:, [mask, config.bos_token_id]] = -torch.inf
        chosen = logits.argmax(-1) if options["greedy"] else _draw(logits, options, generator)
        confidence = logits.log_softmax(-1).gather(1, chosen[:, None])[:, 0]
        tokens = ids.masked_scatter(wanted, chosen)
        return tokens, torch.zeros(ids.shape).masked_scatter(wanted, confidence)

    if options["sampler"] == "confidence":
        ids = _by_confidence(config, options, predict, ids, keys, revises=False)
    else:
        for step in range(steps):
            draws = _uniform(_fold(_fold(keys, step), "reveal"), width)
            revealed = (ids == mask) & (draws < 1 / (steps - step))
            if revealed.any():
                ids = torch.where(revealed, predict(ids)[0], ids)
    return ids.tolist()


def _jacobi(model: Any, options: dict[str, Any], states: States, keys: Keys) -> list[list[int]]:
    """Returns the text of `sampler=jacobi`, a row at a time. Guesses take a pass of their own."""
    config = model.config
    settings = config.jaxdiff
    mask, end = settings["mask_token_id"], config.eos_token_id
    width = settings["room"] + 3
    lookahead = options["lookahead"]
    if lookahead < 0:
        lookahead = settings["method"]["draft_masks"] or 2
    generator = torch.Generator().manual_seed(int(keys[0][0]))
    markov = _markov_head(model)
    table = model.get_output_embeddings().weight.float()
    bias = model.final_logits_bias[0].float().clone()
    bias[[config.pad_token_id, config.bos_token_id, mask]] = -torch.inf

    def read(row: int, ids: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = states(row, ids[: width - 1])
        return hidden, hidden @ table.T + bias

    def choose(logits: torch.Tensor) -> list[int]:
        drawn = logits.argmax(-1) if options["greedy"] else _draw(logits.cpu(), options, generator)
        return drawn.tolist()

    def guess(row: int, text: list[int]) -> list[int]:
        tokens = text[-1:]
        hidden, logits = read(row, text[:-1] + [mask] * lookahead)
        for place in range(len(text) - 1, len(hidden)):
            scores, candidates = logits[place].topk(min(_CANDIDATES, len(table)))
            scores += table[candidates] @ markov(hidden[place], table[tokens[-1]])
            scores[candidates == tokens[-1]] = -torch.inf
            tokens.append(int(candidates[scores.argmax()]))
        return tokens[1:]

    def guess_the_rest(row: int, text: list[int]) -> list[int]:
        logits = read(row, text + [mask] * width)[1][len(text) - 1 :]
        rest = choose(logits)
        if end in rest and (place := rest.index(end)):
            logits[place, end] = -torch.inf
            rest[place:] = [int(logits[place].argmax()), end][: len(rest) - place]
        return text + [token for token, _ in itertools.groupby(rest)]

    def write(row: int) -> list[int]:
        text = [config.decoder_start_token_id, config.bos_token_id]
        guesses: list[int] = []
        # With no guesses, jaxdiff spends a pass on `<s>`.
        for _ in range(options["steps"] - 1 - (not lookahead)):
            logits = read(row, text + guesses)[1][len(text) - 1 :]
            for own, best, proposed in zip(logits, choose(logits), [*guesses, end], strict=False):
                is_close = proposed != end and own[best] - own[proposed] < options["tolerance"]
                text.append(proposed if is_close else best)
                if text[-1] != proposed or proposed == end:
                    break
            if text[-1] == end or len(text) == width:
                return text
            guesses = guess(row, text)
        return guess_the_rest(row, text)

    return [write(row)[2:] for row in range(len(keys[0]))]


def _markov_head(model: Any) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """Returns what gives a mask's shift, from its state and the previous token's embedding."""
    if not model.config.jaxdiff.get("markov_head"):
        return lambda hidden, previous: torch.zeros_like(hidden)
    path = cached_file(model.name_or_path, "markov_head.safetensors")
    weights = safetensors.torch.load_file(str(path), device=str(model.device))

    def layer(name: str, x: torch.Tensor) -> torch.Tensor:
        return x @ weights[f"markov_head.{name}.kernel"] + weights[f"markov_head.{name}.bias"]

    def shift(*vectors: torch.Tensor) -> torch.Tensor:
        hidden, previous = (x * (x.square().mean() + 1e-6).rsqrt() for x in vectors)
        inner = layer("state", hidden) + layer("previous", previous)
        return layer("down", torch.nn.functional.silu(inner))

    return shift


def _by_confidence(
    config: Any,
    options: dict[str, Any],
    predict: Predict,
    blank: torch.Tensor,
    keys: Keys,
    revises: bool,
) -> torch.Tensor:
    steps = options["steps"]
    rows, width = blank.shape
    fillers = torch.tensor(
        [x for x in (config.pad_token_id, config.jaxdiff["blank_token_id"]) if x is not None]
    )
    guess = blank
    kept = blank < 0
    committed = blank < 0
    unchanged = torch.zeros(rows)
    done = torch.zeros(rows, dtype=torch.bool)
    for step in range(steps):
        tokens, scores = predict(torch.where(kept, guess, blank))
        before = guess
        guess = torch.where(committed | done[:, None], guess, tokens)
        is_end = guess == config.eos_token_id
        text = (is_end.cumsum(1) == is_end) & ~torch.isin(guess, fillers)

        scheduled = -(-(step + 1) * text.sum(1) // steps)  # rounded up
        seen_so_far = (text & committed).sum(1).clamp(min=step)
        count = torch.maximum(scheduled, seen_so_far + 1)

        was_committed = committed
        is_sure = scores > torch.tensor(float(options["threshold"])).log()
        committed = committed | is_sure
        if options["varied"]:
            draws = _uniform(_fold(_fold(keys, step), "order"), width).clamp(min=1e-7)
            scores = scores - (-draws.log()).log()  # Gumbel noise
        scores = scores.masked_fill(committed, torch.inf)
        ranked = scores.masked_fill(~text, -torch.inf).sort(descending=True).values
        cut = ranked.gather(1, count.clamp(max=width)[:, None] - 1)

        was_kept = kept
        is_whole = count >= text.sum(1)
        settled = (kept & (guess == before)).cumprod(1).sum(1, keepdim=True)
        lookahead = options["lookahead"]
        is_next = (torch.arange(width) < settled + lookahead) & (lookahead > 0)
        kept = (scores >= cut) | is_whole[:, None] | is_next
        if not revises:
            has_ended = (kept & text & is_end).any(1, keepdim=True)
            kept = kept & (text | has_ended | was_committed)
            committed = kept

        unchanged = (unchanged + 1) * (guess == before).all(1)
        is_fixed_point = (unchanged > 0) & is_whole & (was_kept == kept).all(1)
        done |= committed.all(1) | is_fixed_point
        done |= unchanged >= (options["patience"] or steps)
        if done.all():
            break
    return guess


def _consensus(texts: Sequence[list[int]]) -> list[int]:
    """Returns the candidate that has the longest subsequences in common with the others."""

    def agreement(first: list[int], second: list[int]) -> int:
        row = [0] * (len(second) + 1)
        for token in first:
            matched = (max(row[i + 1], row[i] + (token == other)) for i, other in enumerate(second))
            row = list(itertools.accumulate(matched, max, initial=0))
        return round(2**16 * 2 * row[-1] / max(len(first) + len(second), 1))

    return max(texts, key=lambda text: sum(agreement(text, other) for other in texts))


def _prepend(token: int, ids: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(ids, (1, 0), value=token)


def _draw(
    logits: torch.Tensor, options: dict[str, Any], generator: torch.Generator
) -> torch.Tensor:
    return torch.multinomial(_reshaped(logits, options).softmax(-1), 1, generator=generator)[:, 0]


def _reshaped(logits: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    """Returns the logits at the temperature, and cut to `top_k`, then `top_p`, then `min_p`."""
    logits = logits / options["temperature"]
    descending = logits.sort(descending=True).values[..., : options["top_k"] or None]
    shares = descending.softmax(-1)
    outside = shares.cumsum(-1) - shares >= max(options["top_p"], 1e-30)
    lowest_kept = descending.masked_fill(outside, torch.inf).amin(-1, keepdim=True)
    is_rare = (logits - descending[..., :1]).exp() < options["min_p"]
    return logits.masked_fill((logits < lowest_kept) | is_rare, -torch.inf)


def _gumbel(keys: Keys, scores: torch.Tensor) -> torch.Tensor:
    """Returns Gumbel noise, which is the same at every pass so that a drawn text can settle."""
    generators = (torch.Generator().manual_seed(int(key)) for key in keys[0])
    waits = [torch.empty(scores.shape[1:]).exponential_(generator=each) for each in generators]
    return -torch.stack(waits).log().to(scores)


def _text(row: list[int], config: Any, merge_repeats: bool) -> list[int]:
    """Returns the text before the first `</s>`, or under CTC that without blanks and repeats."""
    is_ctc = config.jaxdiff["method"].get("objective") == "ctc"
    if config.eos_token_id in row and not is_ctc:
        row = row[: row.index(config.eos_token_id)]
    if is_ctc or merge_repeats:
        row = [token for token, _ in itertools.groupby(row)]
    blank = config.jaxdiff["blank_token_id"]
    control = config.pad_token_id, config.bos_token_id, config.eos_token_id, blank
    return [token for token in row if token not in control]


def _fold(keys: Keys, label: str | int | np.ndarray) -> Keys:
    """Returns Threefry-2x32 (Salmon et al., 2011) of the counter (0, label)."""
    words = *keys, keys[0] ^ keys[1] ^ np.uint32(0x1BD11BDA)
    counter = np.uint32(zlib.crc32(label.encode()) if isinstance(label, str) else label)
    left = words[0]
    right = words[1] + counter
    for group in range(1, 6):
        for bits in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            left = left + right
            right = (right << bits | right >> 32 - bits) ^ left
        left = left + words[group % 3]
        right = right + words[(group + 1) % 3] + group
    return left, right


def _uniform(keys: Keys, width: int) -> torch.Tensor:
    left, right = _fold((keys[0][:, None], keys[1][:, None]), np.arange(width))
    return torch.from_numpy(((left ^ right) >> 9).astype(np.float32) / 2**23)
