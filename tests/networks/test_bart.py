"""The Flax BART against PyTorch's."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from helpers import new_params

from jaxdiff import UserError, config, networks
from jaxdiff.data.encoding import pad_rows
from jaxdiff.data.tokenizer import Tokenizer, read_backend
from jaxdiff.networks import pretrained
from jaxdiff.networks.layers import Runtime
from jaxdiff.ops import vocabulary_head
from jaxdiff.storage import hub
from jaxdiff.training import initialization
from jaxdiff.types import Vocabulary
from jaxdiff.utils import token_rows

SOURCES = [
    "The river rose two metres overnight, and by morning the old bridge at the mill was "
    "closed to all traffic.",
    "Tea [SEP] She ordered tea.",
]
TARGETS = ["Flooding has closed a bridge.", "What did she order at the café?"]


def our_logits(folder, causal, source, target):
    spec = dataclasses.replace(pretrained.read_spec(folder), causal=causal)

    @jax.jit
    def forward(params):
        net = networks.bind(spec, Runtime(), params)
        return vocabulary_head.logits(
            net.decode(net.encode(source), token_rows.whole(target)), net.head()
        )

    return np.asarray(forward(pretrained.read_params(folder, spec)))


def torch_logits(folder, causal, source, target):
    settings = transformers.BartConfig.from_pretrained(folder)
    settings.is_causal = causal
    model = transformers.BartForConditionalGeneration.from_pretrained(
        folder, config=settings, dtype=torch.float32
    )
    inputs = {
        "input_ids": source.ids,
        "attention_mask": np.array(token_rows.in_use(source)),
        "decoder_input_ids": target,
    }
    with torch.no_grad():
        return model.eval()(
            **{name: torch.tensor(x).long() for name, x in inputs.items()}
        ).logits.numpy()


@pytest.mark.parametrize("causal", [True, False])
def test_bart_base_gives_pytorchs_logits(causal, record_property):
    folder = hub.fetch("facebook/bart-base", hub.MODEL_FILES + hub.TOKENIZER_FILES)
    tokenizer = Tokenizer(read_backend(folder), ["mask"])
    assert tokenizer.vocabulary == Vocabulary(50265, pad=1, bos=0, eos=2, mask=50264)
    source, target = (
        pad_rows([[0, *row, 2] for row in tokenizer.encode(x)], 32, 1) for x in (SOURCES, TARGETS)
    )
    target.ids[:, [2, 5]] = tokenizer.vocabulary.mask
    error = np.abs(
        our_logits(folder, causal, source, target.ids)
        - torch_logits(folder, causal, source, target.ids)
    )
    record_property("largest_error", float(error.max()))
    assert error.max() < 1e-3


def save_tiny(folder, dtype=torch.float32, **saving):
    """With what bart-base's file lacks: the `model.` prefix, a logits bias, scaled embeddings,
    unequal depths.
    """
    torch.manual_seed(0)
    sizes = {
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in (("attention_heads", 2), ("ffn_dim", 24))
    }
    settings = transformers.BartConfig(
        vocab_size=30,
        d_model=16,
        encoder_layers=2,
        decoder_layers=1,
        init_std=0.3,
        scale_embedding=True,
        **sizes,
    )
    model = transformers.BartForConditionalGeneration(settings)
    model.final_logits_bias.normal_()
    model.to(dtype).save_pretrained(folder, **saving)
    return folder


@pytest.mark.parametrize("saving", [{}, {"dtype": torch.bfloat16}, {"max_shard_size": "20KB"}])
def test_a_saved_folder_gives_pytorchs_logits(tmp_path, saving):
    inputs = (
        save_tiny(tmp_path, **saving),
        True,
        pad_rows([[0, 5, 6, 7, 2], [0, 9, 2]], 6, 1),
        np.array([[0, 4, 8]] * 2),
    )
    np.testing.assert_allclose(our_logits(*inputs), torch_logits(*inputs), atol=1e-4)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_pickled_weights_give_pytorchs_logits(tmp_path, zipped, dtype):
    inputs = (
        save_tiny(tmp_path, dtype),
        True,
        pad_rows([[0, 5, 6, 7, 2]], 6, 1),
        np.array([[0, 4, 8]]),
    )
    expected = torch_logits(*inputs)
    tensors = transformers.BartForConditionalGeneration.from_pretrained(
        tmp_path
    ).state_dict()  # with its tied copies
    tensors[FC1] = torch.cat([tensors[FC1].T] * 2)[16:].T  # a view with an offset and strides
    torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (tmp_path / "model.safetensors").unlink()
    np.testing.assert_allclose(our_logits(*inputs), expected, atol=1e-4)


def test_a_pickle_of_anything_but_tensors_is_refused(tmp_path):
    (save_tiny(tmp_path) / "model.safetensors").unlink()
    torch.save({"hook": print}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"holds a .*print, and only tensors are read"):
        pretrained.read_params(tmp_path, pretrained.read_spec(tmp_path))


FC1 = "model.encoder.layers.0.fc1.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop(FC1), "lacks tensors.*fc1.weight"),
        (lambda tensors: tensors.update(stray=np.zeros(1)), "unexpected tensors.*stray"),
        (
            lambda tensors: tensors.update({FC1: tensors[FC1][:3]}),
            r"fc1.weight is read as \(16, 3\), but by config.json it must be \(16, 24\)",
        ),
        (
            lambda tensors: tensors.update({"lm_head.weight": np.zeros((30, 16))}),
            "lm_head.weight differs",
        ),
    ],
)
def test_weights_that_do_not_fit_are_an_error(tmp_path, damage, message):
    path = save_tiny(tmp_path) / "model.safetensors"
    tensors = {name: x.copy() for name, x in safetensors.numpy.load_file(path).items()}
    damage(tensors)
    safetensors.numpy.save_file(tensors, path)
    with pytest.raises(UserError, match=message):
        pretrained.read_params(tmp_path, pretrained.read_spec(tmp_path))


def test_another_architecture_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    with pytest.raises(UserError, match=r"'mamba'\. The supported types are: .*bart, .*gpt2, "):
        pretrained.read_spec(tmp_path)


def test_only_control_tokens_may_lie_past_the_embedding_table(tmp_path):
    written = config.defaults("two_step")
    written.model.pretrained = str(save_tiny(tmp_path))
    settings = config.freeze(written)
    vocabulary = Vocabulary(32, pad=1, bos=0, eos=2, mask=30, blank=31)
    table = new_params(settings, initialization.new_network_spec(settings, vocabulary))[
        "shared.embedding"
    ]
    np.testing.assert_array_equal(
        table[:30],
        safetensors.numpy.load_file(tmp_path / "model.safetensors")["model.shared.weight"],
    )
    assert (table[30:] @ table.T).argmax(axis=1).tolist() == [
        30,
        31,
    ]  # Each new token can be the likeliest.
    with pytest.raises(UserError, match=r"32 tokens, but .* has embeddings for 30"):
        initialization.new_network_spec(settings, dataclasses.replace(vocabulary, mask=3))
    written.data.max_source_len = 1025
    settings = config.freeze(written)
    with pytest.raises(UserError, match=r"data\.max_source_len must be at most 1024"):
        initialization.new_network_spec(settings, vocabulary)
