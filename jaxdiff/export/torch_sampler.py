"""jaxdiff's diffusion samplers for BART, in PyTorch. An export carries this file as custom_generate/generate.py.

Masks are drawn as in JAX, so a list of sources and a seed give jaxdiff's text wherever tokens are chosen greedily.
"""

import itertools
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

Keys = tuple[np.ndarray, np.ndarray]  # the two words of each row's key
Denoiser = Callable[[torch.Tensor], torch.Tensor]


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
    """The outputs' tokens, padded on the right. `options` are the sampler's, such as `steps`."""
    config, settings = model.config, model.config.jaxdiff
    options = {name: value for name, value in options.items() if value is not None}
    if unknown := options.keys() - settings["sample"].keys():
        raise ValueError(f"This sampler takes {', '.join(settings['sample'])} and seed, not {', '.join(unknown)}.")
    options = settings["sample"] | options
    source = input_ids if inputs is None else inputs
    if source is None or options["steps"] < 1:
        raise ValueError("This sampler needs input_ids, and at least one step.")
    attention_mask = source != config.pad_token_id if attention_mask is None else attention_mask
    encoded = model.get_encoder()(input_ids=source, attention_mask=attention_mask)

    def denoise(ids: torch.Tensor) -> torch.Tensor:
        inputs = {"encoder_outputs": encoded, "attention_mask": attention_mask, "decoder_input_ids": ids.to(source)}
        return model(**inputs, use_cache=False).logits.float()

    root = _fold((np.zeros(1, np.uint32), np.full(1, settings["seed"] if seed is None else seed, np.uint32)), "sample")
    sample = {"two_step": _two_step, "mdm": _mdm}[settings["method"]["name"]]
    control = config.pad_token_id, config.bos_token_id, config.eos_token_id, settings["blank_token_id"]
    rows = sample(config, options, denoise, _fold(root, np.arange(len(source))))
    texts = [source.new_tensor([token for token in row if token not in control]) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=config.pad_token_id)


def _two_step(config: Any, options: dict[str, Any], denoise: Denoiser, keys: Keys) -> list[list[int]]:
    method, mask, blank = (config.jaxdiff[name] for name in ("method", "mask_token_id", "blank_token_id"))
    total, steps, width = method["timesteps"], options["steps"], config.jaxdiff["room"] + 2
    keep = np.cumprod(1 - np.linspace(0, method["final_mask_rate"], total + 1)).astype(np.float32)
    guess = torch.full((len(keys[0]), width), mask)
    for step in range(steps):
        if step:
            hidden = _uniform(_fold(keys, step - 1), width) >= keep[total - step * total // steps]
            guess = guess.masked_fill(hidden if blank is None else hidden | (guess == blank), mask)
        logits = denoise(guess)
        logits[..., mask] = -torch.inf
        guess = logits.argmax(-1).cpu()
    rows = guess.tolist()
    if blank is not None or options["merge_repeats"]:
        rows = [[token for token, _ in itertools.groupby(row)] for row in rows]
    return rows if blank is not None else _until_end(rows, config)


def _mdm(config: Any, options: dict[str, Any], denoise: Denoiser, keys: Keys) -> list[list[int]]:
    mask, steps, width = config.jaxdiff["mask_token_id"], options["steps"], config.jaxdiff["room"] + 1
    ids, generator = torch.full((len(keys[0]), width), mask), torch.Generator().manual_seed(int(keys[0][0]))
    for step in range(steps):
        revealed = (ids == mask) & (_uniform(_fold(_fold(keys, step), "reveal"), width) < 1 / (steps - step))
        if revealed.any():
            logits = denoise(torch.nn.functional.pad(ids, (1, 0), value=config.bos_token_id))[:, 1:][revealed].cpu()
            logits[:, [mask, config.bos_token_id]] = -torch.inf
            ids[revealed] = logits.argmax(-1) if options["greedy"] else _draw(logits, options, generator)
    return _until_end(ids.tolist(), config)


def _draw(logits: torch.Tensor, options: dict[str, Any], generator: torch.Generator) -> torch.Tensor:
    scores, tokens = (logits / options["temperature"]).sort(descending=True)
    shares = scores[:, : options["top_k"] or None].softmax(-1)
    shares *= shares.cumsum(-1) - shares < options["top_p"]
    return tokens.gather(1, torch.multinomial(shares, 1, generator=generator))[:, 0]


def _until_end(rows: list[list[int]], config: Any) -> list[list[int]]:
    return [list(itertools.takewhile(lambda token: token != config.eos_token_id, row)) for row in rows]


def _fold(keys: Keys, label: str | int | np.ndarray) -> Keys:
    """Threefry-2x32 (Salmon et al., 2011) of the counter (0, label)."""
    words = *keys, keys[0] ^ keys[1] ^ np.uint32(0x1BD11BDA)
    left, right = words[0], words[1] + np.uint32(zlib.crc32(label.encode()) if isinstance(label, str) else label)
    for group in range(1, 6):
        for bits in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            left = left + right
            right = (right << bits | right >> 32 - bits) ^ left
        left, right = left + words[group % 3], right + words[(group + 1) % 3] + group
    return left, right


def _uniform(keys: Keys, width: int) -> torch.Tensor:
    left, right = _fold((keys[0][:, None], keys[1][:, None]), np.arange(width))
    return torch.from_numpy(((left ^ right) >> 9).astype(np.float32) / 2**23)
