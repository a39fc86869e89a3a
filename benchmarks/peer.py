"""Asada and Miwa's procedure, and left-to-right `generate`, on stock transformers and PyTorch."""

import functools
import itertools
import resource
from typing import Any

import torch
import transformers

from benchmarks.workload import (
    BOS,
    EOS,
    PAD,
    PAPER_CANVAS,
    PAPER_SOURCE,
    PRETRAINED,
    SQUAD_CANVAS,
    Rows,
    Workload,
)

_TIMESTEPS = 1000
_KEEP = torch.cumprod(1 - torch.linspace(0, 0.005, _TIMESTEPS + 1), 0)


def sampling(
    work: Workload, sources: Rows, steps: list[int], compiled: bool = False
) -> dict[str, Any]:
    """Seconds a batch, by steps. The source is encoded once."""
    model = _bart(work, blank=True, dtype=torch.bfloat16 if work.gpu else torch.float32).eval()
    blank = model.config.vocab_size - 1
    source = _padded(sources, PAPER_SOURCE, model)
    keep = _KEEP.to(model.device)

    def denoise(guess: torch.Tensor, encoded: torch.Tensor, chance: torch.Tensor) -> torch.Tensor:
        kept = torch.rand_like(guess, dtype=torch.float32) < chance
        noisy = torch.where(kept & (guess != blank), guess, blank - 1)
        return _logits(model, encoded, source, noisy).argmax(-1)

    step = torch.compile(denoise, mode="reduce-overhead") if compiled else denoise

    @torch.no_grad()
    def run(count: int) -> list[list[int]]:
        encoded = _encode(model, source)
        guess = source.new_full((len(source), PAPER_CANVAS), blank - 1)
        for index in range(count):
            guess = step(guess, encoded, keep[_TIMESTEPS - index * _TIMESTEPS // count]).clone()
        return [
            [token for token, _ in itertools.groupby(row) if token != blank]
            for row in guess.tolist()
        ]

    run(3 if compiled else 1)
    seconds = {count: work.seconds(functools.partial(run, count), lambda: None) for count in steps}
    return {"seconds": seconds, "peak_memory": _peak_memory(work)}


def left_to_right(work: Workload, sources: Rows, lengths: list[int]) -> dict[str, Any]:
    """Seconds a batch, by the tokens written after `<s>`.

    It is greedy, with the cache, and with sources padded to the longest.
    """
    model = _bart(work, blank=False, dtype=torch.bfloat16 if work.gpu else torch.float32).eval()
    source = _padded(sources, max(map(len, sources)), model)
    # This drops bart-base's own settings, which would add beams and a search for repeats.
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=EOS, pad_token_id=PAD
    )

    def run(length: int) -> None:
        ids = model.generate(
            source, attention_mask=source != PAD, max_new_tokens=length + 1
        ).tolist()
        assert len(ids[0]) == length + 2

    run(2)
    seconds = {
        length: work.seconds(functools.partial(run, length), lambda: None) for length in lengths
    }
    return {"seconds": seconds, "peak_memory": _peak_memory(work)}


def training(work: Workload, batch_size: int, compiled: bool = False) -> dict[str, Any]:
    """The two-step CTC loss halfway through a run, with AdamW."""
    model = _bart(work, blank=True, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, weight_decay=0.001, fused=True)
    blank = model.config.vocab_size - 1
    keep = _KEEP.to(model.device)

    def predict(source: torch.Tensor, gold: torch.Tensor) -> torch.Tensor:
        def draw(*shape: int) -> torch.Tensor:
            return torch.rand(shape, device=gold.device)

        def denoise(text: torch.Tensor) -> torch.Tensor:
            replaced = torch.where(draw(*gold.shape) < 0.1, torch.randint_like(gold, blank), text)
            return _logits(
                model, encoded, source, torch.where(kept & (text != blank), replaced, blank - 1)
            )

        encoded = _encode(model, source)
        kept = draw(*gold.shape) < keep[torch.randint_like(gold[:, :1], 1, _TIMESTEPS + 1)]
        with torch.no_grad():
            guess = denoise(gold).argmax(-1)
        text = torch.where(draw(len(gold), 1) < 0.5, guess, gold)
        return denoise(text).float().log_softmax(-1)

    forward = torch.compile(predict) if compiled else predict

    def run(rows: int) -> float:
        source = _padded(work.sources[:rows], PAPER_SOURCE, model)
        gold = _padded([[BOS, *row, EOS] for row in work.questions[:rows]], PAPER_CANVAS, model)
        with torch.autocast("cuda", torch.bfloat16, enabled=work.gpu):
            scores = forward(source, gold).transpose(0, 1)
        lengths = torch.full_like(gold[:, 0], PAPER_CANVAS), (gold != PAD).sum(1)
        loss = torch.nn.functional.ctc_loss(scores, gold, *lengths, blank=blank, zero_infinity=True)
        del scores
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    # On a CPU there is nothing to compile, and one row is enough to make the optimiser's state.
    seconds = work.seconds(lambda: run(batch_size), lambda: run(batch_size if work.gpu else 1))
    return {"seconds": seconds, "peak_memory": _peak_memory(work)}


def like_for_like_training(
    work: Workload, batches: Rows, microbatch: int, bfloat16: bool = False, rank: int = 0
) -> dict[str, Any]:
    """The same loss with jaxdiff's savings.

    They are the shipped canvas, no attention dropout, microbatches of rows sorted by length and
    padded to their longest, and a first pass only for the rows and positions that are used.

    `batches` holds the numbers of each step's rows. With a `rank` it trains what `train.lora_rank`
    does: adapters, norms and biases.
    """
    model = _bart(work, blank=True, dtype=torch.float32, attention_dropout=0.0).train()
    if rank:
        import peft  # A GPU's host may lack it.

        adapters = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=r".*(_proj|fc\d)")
        peft.inject_adapter_in_model(adapters, model)
        for weight in model.parameters():
            weight.requires_grad |= weight.ndim == 1
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 5e-5, weight_decay=0.001, fused=True)
    blank = model.config.vocab_size - 1
    keep = _KEEP.to(model.device)
    decoder = model.get_decoder()

    def denoise(
        text: torch.Tensor, kept: torch.Tensor, encoded: torch.Tensor, visible: torch.Tensor
    ) -> torch.Tensor:
        replaced = torch.where(
            torch.rand(text.shape, device=text.device) < 0.1, torch.randint_like(text, blank), text
        )
        noisy = torch.where(kept & (text != blank), replaced, blank - 1)
        inputs = {
            "encoder_hidden_states": encoded,
            "encoder_attention_mask": visible,
            "use_cache": False,
        }
        return decoder(input_ids=noisy, **inputs).last_hidden_state

    def summed_loss(rows: list[int]) -> torch.Tensor:
        sources = [work.sources[row] for row in rows]
        source = _padded(sources, max(map(len, sources)), model)
        gold = _padded(
            [[BOS, *work.questions[row][: SQUAD_CANVAS - 2], EOS] for row in rows],
            SQUAD_CANVAS,
            model,
        )
        encoded = _encode(model, source)
        visible = source != PAD
        text = gold.clone()
        draws = torch.rand(gold.shape, device=gold.device)
        timesteps = torch.randint_like(gold[:, :1], 1, _TIMESTEPS + 1)
        kept = draws < keep[timesteps]
        own = torch.rand(len(rows), device=gold.device) < 0.5
        if own.any():
            with torch.no_grad():
                hidden = denoise(gold[own], kept[own], encoded[own], visible[own])
                text[own[:, None] & kept] = model.lm_head(hidden[kept[own]]).argmax(-1)
        scores = (
            model.lm_head(denoise(text, kept, encoded, visible))
            .float()
            .log_softmax(-1)
            .transpose(0, 1)
        )
        lengths = torch.full_like(gold[:, 0], SQUAD_CANVAS), (gold != PAD).sum(1)
        return len(rows) * torch.nn.functional.ctc_loss(
            scores, gold, *lengths, blank=blank, zero_infinity=True
        )

    def step(rows: list[int]) -> None:
        rows = sorted(rows, key=lambda row: len(work.sources[row]))
        for start in range(0, len(rows), microbatch):
            with torch.autocast(model.device.type, torch.bfloat16, enabled=work.gpu or bfloat16):
                loss = summed_loss(rows[start : start + microbatch]) / len(rows)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()

    upcoming = iter(batches)
    seconds = work.seconds(lambda: step(next(upcoming)))
    return {"seconds": seconds, "peak_memory": _peak_memory(work)}


def _bart(work: Workload, blank: bool, dtype: torch.dtype, attention_dropout: float = 0.1) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if work.weights == "pretrained":
        model = transformers.BartForConditionalGeneration.from_pretrained(
            PRETRAINED, attention_dropout=attention_dropout
        )
    else:
        sizes = {
            "layers": work.bart["layers"],
            "attention_heads": work.bart["heads"],
            "ffn_dim": 4 * work.bart["width"],
        }
        settings = {
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in sizes.items()
        }
        settings |= {"vocab_size": work.bart["vocabulary"], "d_model": work.bart["width"]}
        config = transformers.BartConfig(
            **settings, attention_dropout=attention_dropout, activation_dropout=0.1
        )
        model = transformers.BartForConditionalGeneration(config)
    if blank:
        model.resize_token_embeddings(model.config.vocab_size + 1, mean_resizing=False)
    return model.to("cuda" if work.gpu else "cpu", dtype)


def _encode(model: Any, source: torch.Tensor) -> torch.Tensor:
    return model.get_encoder()(input_ids=source, attention_mask=source != PAD).last_hidden_state


def _logits(
    model: Any, encoded: torch.Tensor, source: torch.Tensor, ids: torch.Tensor
) -> torch.Tensor:
    return model(
        encoder_outputs=(encoded,),
        attention_mask=source != PAD,
        decoder_input_ids=ids,
        use_cache=False,
    ).logits


def _padded(rows: Rows, width: int, model: Any) -> torch.Tensor:
    return torch.tensor([[*row, *[PAD] * width][:width] for row in rows], device=model.device)


def _peak_memory(work: Workload) -> int:
    if work.gpu:
        return torch.cuda.max_memory_allocated()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
