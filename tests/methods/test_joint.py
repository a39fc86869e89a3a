"""All else that a published diffusion model does: it trains, scores, fills gaps and is exported."""

import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import scipy.special
from helpers import PAIRS, read_lines, tokens_of, write_pairs
from published_models import FAMILIES, FOLDER, opened

import jaxdiff
from jaxdiff.diffusion import joint
from jaxdiff.inference import likelihood
from jaxdiff.main import main
from jaxdiff.training.run_settings import settle
from jaxdiff.types import Batch


def shapes(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    return {name: tensor.shape for name, tensor in tensors.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_fine_tuned_and_exported_in_its_own_format(family, tmp_path):
    rank = 4 * (FAMILIES.index(family) % 2)
    changes = {"model.pretrained": str(FOLDER / family), "train.lora_rank": rank}
    changes |= {"train.steps": 30, "train.learning_rate": 1e-2, "train.length_buckets": 1}
    changes |= {"train.microbatch_size": 8, "train.validation_examples": 2 * (family == "sdar")}
    changes |= {"data.max_source_len": 12 if family.endswith("lm") else 48}
    changes |= {"data.max_target_len": 8, "eval.replays": 0, "eval.batch_size": 4}
    data = write_pairs(tmp_path / "pairs.jsonl", PAIRS[:4])
    changes |= {"data.train": data, "data.eval": data}
    model = jaxdiff.fit("configs/custom.py:mdm,small", tmp_path / "run", changes)
    losses = [line["loss"] for line in read_lines(tmp_path / "run/metrics.jsonl")]
    assert losses[-1] < 0.8 * losses[0]

    model.export(tmp_path / "export")
    assert shapes(tmp_path / "export") == shapes(FOLDER / family)
    configs = [
        json.loads((x / "config.json").read_text()) for x in (tmp_path / "export", FOLDER / family)
    ]
    assert configs[0] == configs[1]
    again = jaxdiff.load(tmp_path / "export")
    jax.tree.map(np.testing.assert_array_equal, again.params, model.params)
    sources = [source for source, _ in PAIRS[:4]]
    assert again.generate(sources, seed=0) == model.generate(sources, seed=0)
    changes["model.pretrained"] = str(tmp_path / "export")
    settings, _ = settle("configs/custom.py:mdm,small", tmp_path / "next", changes)
    assert settings.method == model.settings.method


def test_another_method_is_refused(tmp_path):
    changes = {"model.pretrained": str(FOLDER / "llada")}
    with pytest.raises(jaxdiff.UserError, match="word mdm"):
        jaxdiff.fit("configs/custom.py:small", tmp_path, changes, train=PAIRS)


def test_llada_is_known_to_be_in_bfloat16_and_ends_a_chat_with_its_end_of_turn():
    model = opened("llada")
    assert model.settings.model.dtype == "auto"
    batch = Batch(tokens_of([[5, 295, 6], [5]], 3), tokens_of([[7], [7]], 2))
    gold = joint.gold_canvas(model.loaded.metadata.task, batch, 0)
    assert gold.tolist() == [[7, 295, 291], [7, 291, 291]]


def test_one_call_of_training_reads_each_block_after_the_clean_ones():
    model = opened("sdar")
    net = model.loaded.model_spec.network(model.params)
    prompts = [[5, 6, 7, 8, 9, 10], [11, 12, 13, 14], [15]]
    clean = np.random.default_rng(0).integers(0, 290, (3, 7))
    noisy = np.where(np.arange(7) % 3 == 1, clean, model.tokenizer.vocabulary.mask)
    read = jax.jit(lambda *rows: joint.read_blocks(net, *rows, 4, None) @ net.head().table.T)
    found = read(tokens_of(prompts, 8), jnp.array(clean), jnp.array(noisy))
    for row, prompt in enumerate(prompts):
        for place in range(4):
            begin = max((len(prompt) + place) // 4 * 4 - len(prompt), 0)
            logits = model.logits([*prompt, *clean[row, :begin], *noisy[row, begin:]])
            np.testing.assert_allclose(found[row, place], logits[len(prompt) + place], atol=2e-4)


@pytest.mark.parametrize("family", ["dream", "sdar"])
def test_the_bound_is_the_mean_over_all_orders(family):
    model = opened(family)
    vocabulary = model.tokenizer.vocabulary
    prompt, text = [5, 6, 7, 8, 9, 10], [20, 21, vocabulary.eos]
    blocks = [(0, 1), (2,)] if family == "sdar" else [(0, 1, 2)]

    def nll(order):
        ids, total = prompt + [vocabulary.mask] * (6 if family == "sdar" else 3), 0
        for place in order:
            logits = model.logits(ids)[len(prompt) + place - (family == "dream")]
            total -= scipy.special.log_softmax(logits)[text[place]]
            ids[len(prompt) + place] = text[place]
        return total

    orders = itertools.product(*map(itertools.permutations, blocks))
    exact = np.mean([nll(sum(order, ())) for order in orders])
    [bound] = likelihood.scorer(model.loaded, 0, 1, draws=600)([(prompt, text[:-1])])
    assert abs(bound.nll - exact) < 4 * bound.standard_error + 1e-3
    assert bound.standard_error < 0.01 * exact


def test_it_chats_streams_replays_and_fills_gaps(tmp_path):
    model = opened("llada")
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where?"}]
    options = {"max_new_tokens": 8, "steps": 4}
    updates = list(model.stream(chat, **options))
    assert [update.preview.count("▒") for update in updates] == [6, 4, 2, 0]
    assert updates[-1] == model.replay(chat, **options).text == model.generate(chat, **options)

    filled = model.infill("The ___ mill", tokens=2, batch_size=1)
    assert filled.startswith("The") and filled.endswith(" mill") and filled.finish_reason == "end"
    assert len(filled.tokens) == len(model.tokenizer.encode(["The mill"])[0]) + 2
    (tmp_path / "drafts.txt").write_text("The ___ mill\n")
    flags = [f"--input={tmp_path}/drafts.txt", f"--output={tmp_path}/out.jsonl", "--tokens=2"]
    assert main(["--mode=infill", f"--model={FOLDER / 'llada'}", *flags]) == 0
    assert read_lines(tmp_path / "out.jsonl")[0]["prediction"] == filled


def test_a_model_without_a_template_needs_no_prompt_and_runs_in_int8():
    texts = opened("bd3lm").generate(num_samples=2, seed=0, quantize="int8")
    assert texts[0] != texts[1]
    assert max(len(text.tokens) for text in texts) == 23


def test_the_harness_gets_a_bound_without_the_end_token_and_greedy_text():
    from lm_eval.api.instance import Instance

    from jaxdiff.harness import JaxdiffLM

    model = opened("llada")
    harness = JaxdiffLM(model, draws=2, batch_size=1)
    context, [last] = model.tokenizer.encode(["Where is", " the"])
    [(found, _)] = harness.loglikelihood([Instance("loglikelihood", {}, ("Where is", " the"), 0)])
    logits = model.logits([*context, model.tokenizer.vocabulary.mask])[-1]
    assert found == pytest.approx(scipy.special.log_softmax(logits)[last], abs=1e-4)
    asked = "Where is", {"until": [], "max_gen_toks": 6}
    [text] = harness.generate_until([Instance("generate_until", {}, asked, 0)])
    assert text == model.generate("Where is", chat=False, max_new_tokens=6)
