"""`sampler=unmask` with each cache, and a plain PyTorch loop over the whole sequence.

The weights are random: of LLaDA-8B's shape on a GPU, and of Qwen3-0.6B's on a CPU. Both sides take
the same passes, and reveal the surest masks of a block in each.
"""

import dataclasses
from typing import Any, NamedTuple

from benchmarks.workload import Workload, random_rows

CACHES = ("none", "prefix", "dual")
LLADA_8B = {
    "model_type": "llada",
    "precision": "amp_bf16",
    "d_model": 4096,
    "n_heads": 32,
    "n_layers": 32,
    "mlp_hidden_size": 12288,
    "vocab_size": 126464,
    "max_sequence_length": 4096,
    "rope_theta": 500000.0,
}
_QWEN3_SMALL = {
    "model_type": "a2d-qwen3",
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_hidden_layers": 28,
    "intermediate_size": 3072,
    "vocab_size": 151936,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}
_TINY = {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 32, "vocab_size": 300}
_MASK = 3


class Shape(NamedTuple):
    prompt: int
    new: int
    block: int
    steps: int  # a block

    @classmethod
    def of(cls, work: Workload) -> "Shape":
        return cls(256, 256, 32, 32) if work.gpu else cls(128, 64, 16, 8)

    @property
    def passes(self) -> int:
        return self.new // self.block * self.steps


def sizes(work: Workload) -> dict[str, Any]:
    """Under the keys of `transformers`."""
    from jaxdiff.networks.published import LladaSpec

    if work.gpu:
        return dict(LladaSpec.as_llama(LLADA_8B))
    return _QWEN3_SMALL | (_TINY if work.weights == "tiny" else {})


def ours(work: Workload) -> dict[str, float]:
    """Returns the seconds for one text, by the cache."""
    import jax

    from jaxdiff import networks
    from jaxdiff.cli.process import tune_process
    from jaxdiff.distributed import sharding
    from jaxdiff.inference.model_spec import ModelSpec, choose_runtime
    from jaxdiff.inference.offline import OfflineInference
    from jaxdiff.inference.requests import Request
    from jaxdiff.methods.mdm import Mdm
    from jaxdiff.networks.published import A2dQwen3Spec, LladaSpec
    from jaxdiff.samplers import Unmask
    from jaxdiff.settings import ModelSettings
    from jaxdiff.types import Stock, Task, Vocabulary

    tune_process()
    shape = Shape.of(work)
    spec = (LladaSpec if work.gpu else A2dQwen3Spec).from_hugging_face(sizes(work))
    runtime = choose_runtime(ModelSettings(), spec, training=False)
    # The end token is one that the network does not have, so every pass is taken.
    vocabulary = Vocabulary(spec.vocabulary, pad=0, bos=1, eos=spec.vocabulary, mask=_MASK)
    stock = Stock(opening=(), forbidden=(), forces_end=False, positions=spec.positions)
    task = Task(vocabulary, shape.new, shape.new, shape.new, stock=stock)
    mesh = sharding.make_mesh()
    model_spec = ModelSpec(Mdm(joint=True), task, spec, runtime).with_cpu_kernels(mesh)
    matrices = networks.weight_roles(spec).layer_matrices
    weights = {}
    for number, (name, like) in enumerate(networks.param_shapes(spec).items()):
        dtype = runtime.dtype if name in matrices else "float32"
        drawn = jax.random.uniform(jax.random.key(number, impl="rbg"), like.shape, dtype, -1, 1)
        weights[name] = 0.03 * drawn + (len(like.shape) == 1)
    weights = model_spec.pack(sharding.place(weights, sharding.replicated(mesh)), mesh)
    offline = OfflineInference(model_spec, weights, mesh, 1, spec.positions)
    [prompt] = random_rows((shape.prompt,), 1)
    sampler = Unmask(greedy=True, steps=shape.steps, block_size=shape.block)
    sampler = dataclasses.replace(sampler, max_new_tokens=shape.new)

    def seconds(cache: str) -> float:
        request = Request(prompt, dataclasses.replace(sampler, cache=cache))

        def run() -> None:
            [answer] = offline.run([request])
            assert answer.passes == shape.passes

        return work.seconds(run, warm_up=lambda: offline.compile(request))

    return {cache: seconds(cache) for cache in CACHES}


def peer(work: Workload) -> dict[str, float]:
    """Returns the seconds for one text, under the loop that LLaDA's authors describe."""
    import torch
    import transformers

    shape = Shape.of(work)
    device, dtype = ("cuda", torch.bfloat16) if work.gpu else ("cpu", torch.float32)
    settings = {key: x for key, x in sizes(work).items() if key != "model_type"}
    config = transformers.AutoConfig.for_model("llama" if work.gpu else "qwen3", **settings)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    [prompt] = random_rows((shape.prompt,), 1)
    length = shape.prompt + shape.new
    sees_all = torch.ones(1, 1, length, length, dtype=torch.bool, device=device)

    @torch.inference_mode()
    def run(passes: int = shape.passes) -> None:
        ids = torch.tensor(prompt + [_MASK] * shape.new, device=device)
        for number in range(passes):
            begin = shape.prompt + number // shape.steps * shape.block
            block = slice(begin, begin + shape.block)
            logits = model(ids[None], attention_mask=sees_all, use_cache=False).logits[0]
            confidence, tokens = logits[block].float().softmax(dim=1).max(dim=1)
            confidence[ids[block] != _MASK] = -1
            best = confidence.topk(shape.block // shape.steps).indices
            ids[begin + best] = tokens[best]
        ids.tolist()

    return {"seconds": work.seconds(run, warm_up=lambda: run(1))}
