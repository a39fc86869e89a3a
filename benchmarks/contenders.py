"""The engines that `benchmarks.wide` times, behind one interface. All compute in float32.

Each imports its library when it is made, so that loading can be timed. As a program, this answers
a file of prompts, as the command line of jaxdiff does.
"""

import json
import logging
import os
import sys
from pathlib import Path
from typing import Any

THREADS = len(os.sched_getaffinity(0))


class Jaxdiff:
    def __init__(self, folder: str) -> None:
        import jaxdiff

        logging.getLogger("jaxdiff").setLevel(logging.ERROR)
        self.model = jaxdiff.load(folder)

    def generate(self, prompts: list[str], tokens: int, beams: int = 1) -> list[str]:
        # CTranslate2 always stops a search early.
        options: Any = {"beams": beams, "early_stopping": True} if beams > 1 else {"greedy": True}
        texts = self.model.generate(prompts, max_new_tokens=tokens, batch_size=32, **options)
        return list(map(str, texts))

    def score(self, texts: list[str]) -> list[float]:
        return [each.nll for each in self.model.score(texts, [""] * len(texts), chat=False)]


class _Peer:
    """Turns texts into the tokens that jaxdiff reads."""

    def __init__(self, folder: str) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        self.has_encoder = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder

    def prompt_ids(self, prompts: list[str]) -> list[list[int]]:
        if not self.tokenizer.chat_template:
            return self.tokenizer(prompts).input_ids
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        return self.tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids

    def framed_ids(self, texts: list[str]) -> list[list[int]]:
        start, end = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        rows = self.tokenizer(texts, add_special_tokens=False).input_ids
        return [[start, *row, end] for row in rows]


class Transformers(_Peer):
    def __init__(self, folder: str) -> None:
        import torch
        import transformers

        super().__init__(folder)
        torch.set_num_threads(THREADS)
        torch.set_grad_enabled(False)
        kind = "AutoModelForSeq2SeqLM" if self.has_encoder else "AutoModelForCausalLM"
        self.model = getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32)

    def generate(self, prompts: list[str], tokens: int, beams: int = 1) -> list[str]:
        batch = self._padded(self.prompt_ids(prompts), "right" if self.has_encoder else "left")
        options = {"num_beams": beams, "early_stopping": beams > 1, "do_sample": False}
        ids = self.model.generate(**batch, max_new_tokens=tokens, **options)
        new = ids if self.has_encoder else ids[:, batch.input_ids.shape[1] :]
        return self.tokenizer.batch_decode(new, skip_special_tokens=True)

    def score(self, texts: list[str]) -> list[float]:
        """One text at a time, which on a CPU is faster than a padded batch."""
        import torch

        rows = [torch.tensor([row]) for row in self.framed_ids(texts)]
        return [self.model(row, labels=row).loss.item() * (row.shape[1] - 1) for row in rows]

    def _padded(self, rows: list[list[int]], side: str) -> Any:
        return self.tokenizer.pad({"input_ids": rows}, padding_side=side, return_tensors="pt")


class CTranslate2(_Peer):
    def __init__(self, folder: str) -> None:
        import ctranslate2

        super().__init__(folder)
        kind = ctranslate2.Translator if self.has_encoder else ctranslate2.Generator
        self.model = kind(f"{folder}/ctranslate2", compute_type="float32", intra_threads=THREADS)

    def generate(self, prompts: list[str], tokens: int, beams: int = 1) -> list[str]:
        rows = list(map(self.tokenizer.convert_ids_to_tokens, self.prompt_ids(prompts)))
        if self.has_encoder:
            results = self.model.translate_batch(rows, beam_size=beams, max_decoding_length=tokens)
            ids = [self.tokenizer.convert_tokens_to_ids(each.hypotheses[0]) for each in results]
        else:
            options = {"max_length": tokens, "include_prompt_in_result": False}
            results = self.model.generate_batch(rows, beam_size=beams, **options)
            ids = [each.sequences_ids[0][:tokens] for each in results]
        return self.tokenizer.batch_decode(ids, skip_special_tokens=True)

    def score(self, texts: list[str]) -> list[float]:
        rows = list(map(self.tokenizer.convert_ids_to_tokens, self.framed_ids(texts)))
        return [-sum(each.log_probs) for each in self.model.score_batch(rows)]


ENGINES = {"jaxdiff": Jaxdiff, "transformers": Transformers, "CTranslate2": CTranslate2}

if __name__ == "__main__":
    name, model, path, new_tokens = sys.argv[1:]
    engine: Any = ENGINES[name](model)
    lines = Path(path).read_text().splitlines()
    for first in range(0, len(lines), 32):
        for text in engine.generate(lines[first : first + 32], int(new_tokens)):
            print(json.dumps({"prediction": text}))
