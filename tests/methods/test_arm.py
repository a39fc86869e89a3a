"""Greedy and beam search against transformers' `generate`."""

import jax
import numpy as np
import pytest
import torch
import transformers
from helpers import empty_prompt, rows_of, sample, tokens_of

from jaxdiff import networks
from jaxdiff.methods.arm import Arm
from jaxdiff.networks import pretrained
from jaxdiff.networks.layers import Runtime
from jaxdiff.types import Task, Vocabulary
from jaxdiff.utils import token_rows


@pytest.mark.parametrize(("beams", "penalty"), [(1, 1.0), (3, 1.0), (4, 0.5)])
def test_search_gives_the_text_of_transformers(tmp_path, beams, penalty):
    torch.manual_seed(0)
    sizes = {"attention_heads": 2, "ffn_dim": 32, "layers": 1}
    sizes = {
        f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()
    }
    peer = transformers.BartForConditionalGeneration(
        transformers.BartConfig(vocab_size=14, d_model=16, init_std=0.2, **sizes)
    )
    peer.final_logits_bias[0, :3] = torch.tensor([-1e4, -1e4, 0.0])
    with (
        torch.no_grad()
    ):  # Strong positions keep a random network from repeating one token for ever.
        peer.model.decoder.embed_positions.weight *= 5
    peer.eval().save_pretrained(tmp_path)
    peer.generation_config.forced_eos_token_id = None
    rng = np.random.default_rng(0)
    source = tokens_of(
        [[0, *rng.integers(3, 14, size=rng.integers(1, 6)), 2] for _ in range(24)], 8, pad=1
    )

    inputs = {"input_ids": source.ids, "attention_mask": token_rows.in_use(source)}
    search = {"num_beams": beams, "length_penalty": penalty} if beams > 1 else {}
    inputs = {name: torch.tensor(np.array(x)).long() for name, x in inputs.items()}
    generated = peer.generate(
        **inputs, forced_bos_token_id=0, max_new_tokens=12, do_sample=False, **search
    )
    expected = [tuple(token for token in row if token > 2) for row in generated.tolist()]
    assert len(set(map(len, expected))) > 2

    spec = pretrained.read_spec(tmp_path)
    net = networks.bind(spec, Runtime(), jax.device_put(pretrained.read_params(tmp_path, spec)))
    task, prompt = (
        Task(Vocabulary(14, pad=1, bos=0, eos=2), 10, 10, 5.0),
        empty_prompt(24, 10)._replace(source=source),
    )
    output = sample(
        Arm(), task, net, 24, prompt=prompt, greedy=True, beams=beams, length_penalty=penalty
    )
    assert rows_of(output.tokens) == expected
    assert output.unfinished.tolist() == [len(row) > 10 for row in expected]
