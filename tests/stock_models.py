"""Tiny random models as `transformers` saves them, each with a tokenizer."""

import copy

import numpy as np
import tokenizers
import torch
import transformers

_WORDS = [f"w{number}" for number in range(13)]
_RNG = np.random.default_rng(0)
SOURCES = [" ".join(_RNG.choice(_WORDS, _RNG.integers(1, 8))) for _ in range(16)]


def save(folder, kind, **generation):
    """Returns the model. `generation` is its generation config."""
    torch.manual_seed(0)
    special = ["<s>", "<pad>", "</s>"] if kind == "bart" else ["<|endoftext|>"]
    vocabulary = {token: number for number, token in enumerate([*special, *_WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, _WORDS[0]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    model = _bart(len(vocabulary)) if kind == "bart" else _gpt2(len(vocabulary))
    model.generation_config.update(**generation)
    model.eval().save_pretrained(folder)
    backend.save(str(folder / "tokenizer.json"))
    return model


def save_masked_lm(folder, kind, words):
    """No weight is left at its initial zero or one, so that a misplaced one shows."""
    torch.manual_seed(0)
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    vocabulary = {token: number for number, token in enumerate([*special, *words])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2, "max_position_embeddings": 32, "vocab_size": len(vocabulary)}
    tokens = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    if kind == "modernbert":
        tokens |= {"cls_token_id": 0, "sep_token_id": 2}
        sizes["local_attention"] = 4
    config = transformers.AutoConfig.for_model(kind, **sizes, **tokens)
    model = transformers.AutoModelForMaskedLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)
    backend.save(str(folder / "tokenizer.json"))


_STACK = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
_STACK |= {"max_position_embeddings": 32, "num_attention_heads": 2}
# Two groups of four heads, so that repeating a group differs from tiling it, or from swapping both.
_GROUPED = _STACK | {"hidden_size": 32, "num_attention_heads": 8, "num_key_value_heads": 2}
_T5 = {"d_model": 16, "d_kv": 4, "num_heads": 3, "d_ff": 24, "num_layers": 1}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
_BART = {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"attention_heads": 2, "ffn_dim": 24, "layers": 1}.items()
}
SIZES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _GROUPED),
    **dict.fromkeys(("bert", "roberta"), _STACK),
    **dict.fromkeys(("t5", "mt5"), _T5 | {"decoder_start_token_id": 1}),
    "modernbert": _STACK | {"num_hidden_layers": 2, "cls_token_id": 0, "sep_token_id": 2},
    "gpt2": {"n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 32},
    "bart": _BART | {"d_model": 16, "max_position_embeddings": 32},
}


def tiny_config(kind, **changes):
    tokens = {"vocab_size": 3 + len(_WORDS), "bos_token_id": 0, "pad_token_id": 1}
    return transformers.AutoConfig.for_model(kind, eos_token_id=2, **tokens | SIZES[kind] | changes)


def auto_class(kind):
    if kind in ("t5", "mt5", "bart"):
        return transformers.AutoModelForSeq2SeqLM
    is_masked = kind in ("bert", "roberta", "modernbert")
    return transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM


def disturb(weights):
    """Moves every weight off its initial value, so that a misplaced norm or bias shows."""
    with torch.no_grad():
        for weight in weights:
            weight += 0.3 * torch.randn_like(weight)


def save_any(folder, kind, shard_size="1GB", **changes):
    """Returns a model of any family, which it saves with a tokenizer. No weight is zero or one."""
    torch.manual_seed(0)
    model = auto_class(kind).from_config(tiny_config(kind, **changes)).eval()
    if kind == "mt5":  # The published ones have a head of their own.
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    disturb([*model.parameters(), *([model.final_logits_bias] if kind == "bart" else [])])
    model.save_pretrained(folder, max_shard_size=shard_size)
    roles = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    vocabulary = {token: number for number, token in enumerate([*roles.values(), *_WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, _WORDS[0]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(folder)
    return model


CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }} {{ m.content | trim }} <|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant {% endif %}"
)


def save_language_model(folder, kind, words=_WORDS, chat=False, dtype=torch.float32, **changes):
    """Of the Llama family or T5, in several files, with no weight at its initial value.

    Returns the model in float32, and its tokenizer.
    """
    torch.manual_seed(0)
    special = ["<pad>", "</s>"] if kind == "t5" else ["<|start|>", "<|end|>", "<|stop|>"]
    tokens = [*special, "<unk>", "user", "assistant", *words]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    if kind == "t5":
        template = "$A </s>"
        roles = {"pad_token": "<pad>", "eos_token": "</s>"}
        sizes = {"d_model": 16, "d_kv": 4, "num_heads": 3, "d_ff": 24, "num_layers": 2}
        sizes |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
        sizes |= {"decoder_start_token_id": 0}
        auto = transformers.AutoModelForSeq2SeqLM
    else:
        template = "<|start|> $A"
        roles = {"bos_token": "<|start|>", "eos_token": "<|end|>"}
        sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
        sizes |= {"intermediate_size": 24, "num_hidden_layers": 2, "max_position_embeddings": 64}
        sizes |= {"bos_token_id": 0, "eos_token_id": 1}
        auto = transformers.AutoModelForCausalLM
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=[(token, vocabulary[token]) for token in special]
    )
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokens), **sizes | changes)
    model = auto.from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_((weight + 0.3 * torch.randn_like(weight)).to(dtype))
    copy.deepcopy(model).to(dtype).save_pretrained(folder, max_shard_size="8kB")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)
    tokenizer.chat_template = CHAT_TEMPLATE if chat else None
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def prompt_of(tokenizer, source):
    """As a user of `transformers` gives a source."""
    if tokenizer.chat_template:
        message = {"role": "user", "content": source}
        return tokenizer.apply_chat_template(
            [message], add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
    return tokenizer(source, return_tensors="pt")["input_ids"]


def answers(model, tokenizer, sources=SOURCES, **options):
    """`generate`, through a model's own tokenizer. Start and end tokens are no text."""
    texts = []
    for source in sources:
        ids = prompt_of(tokenizer, source)
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0]
        new = output if model.config.is_encoder_decoder else output[ids.shape[1] :]
        ends = np.ravel(model.generation_config.eos_token_id).tolist()
        dropped = {*ends, tokenizer.bos_token_id, tokenizer.pad_token_id}
        texts.append(
            tokenizer.decode(
                [token for token in new.tolist() if token not in dropped], skip_special_tokens=True
            )
        )
    return texts


def generate(model, folder, sources=SOURCES, **options):
    """What `transformers` writes for each source alone."""
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = []
    for source in sources:
        ids = backend.encode(source, add_special_tokens=False).ids
        if model.config.is_encoder_decoder:
            new = model.generate(torch.tensor([[0, *ids, 2]]), **options)[0]
            texts.append(backend.decode(new.tolist()))
        else:
            whole = model.generate(torch.tensor([ids]), **options)[0]
            texts.append(backend.decode(whole.tolist()).removeprefix(backend.decode(ids)))
    return texts


def _bart(size):
    sizes = {"attention_heads": 2, "ffn_dim": 32, "layers": 1}
    sizes = {f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in sizes.items()}
    config = transformers.BartConfig(
        vocab_size=size, d_model=16, init_std=0.3, max_position_embeddings=32, **sizes
    )
    model = transformers.BartForConditionalGeneration(config)
    model.final_logits_bias[0, 1:3] = torch.tensor([-1e4, 1.0])
    with torch.no_grad():  # Strong positions keep a random network from repeating one token.
        model.model.decoder.embed_positions.weight *= 3
    return model


def _gpt2(size):
    tokens = {"vocab_size": size, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(
        n_embd=16, n_head=2, n_layer=1, n_positions=32, initializer_range=0.5, **tokens
    )
    return transformers.GPT2LMHeadModel(config)
