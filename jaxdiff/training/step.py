"""The one compiled training step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int
from ml_collections import ConfigDict

from jaxdiff import networks
from jaxdiff.data.batches import Batcher
from jaxdiff.data.corpus import Corpus
from jaxdiff.distributed import sharding
from jaxdiff.errors import require
from jaxdiff.inference.model_spec import Blueprint
from jaxdiff.networks import Params
from jaxdiff.training.microbatches import Grouping, Microbatch
from jaxdiff.training.optimizer import make_optimizer
from jaxdiff.types import Batch, Keys, Loss, Method, Network
from jaxdiff.utils.randomness import root_key, row_keys

State = dict[str, Any]  # the items of a checkpoint
Metrics = dict[str, dict[str, Float[Array, ""]]]  # "means" and "counts", by name

_STEPS_SURVEYED = 32
_MICROBATCHES_TO_REPAY_A_WIDTH = 10  # In a shorter run, compiling one more takes longer than it saves.


class Report(NamedTuple):
    metrics: Metrics
    stop: Bool[Array, ""]  # whether any host asked to


class TrainStep:
    """The step as a function of the state and a batch, which a plan compiles without data. Steps count from 0."""

    def __init__(self, config: ConfigDict, blueprint: Blueprint, mesh: Mesh) -> None:
        self.config, self.blueprint, self.mesh = config, blueprint, mesh
        per_device = config.train.microbatch_size or (2 if sharding.on_cpu(mesh) else 32)
        self.grouping = Grouping(blueprint.method, blueprint.task, mesh, per_device)
        self.shapes = jax.eval_shape(functools.partial(initial_state, config), networks.param_shapes(blueprint.spec))
        self.layouts = sharding.by_weights(mesh, self.shapes)
        self.jitted = jax.jit(self._step, out_shardings=(self.layouts, sharding.replicated(mesh)), donate_argnums=0)

    @property
    def abstract_state(self) -> State:
        """Shapes with their layouts."""
        return jax.tree.map(lambda x, layout: x.update(sharding=layout), self.shapes, self.layouts)

    def start(self, params: Params) -> State:
        """The state for weights from `place`, made already split so that no device holds all of it."""
        make = jax.jit(functools.partial(initial_state, self.config), out_shardings=self.layouts, donate_argnums=0)
        return make(params)

    def place(self, params: Params) -> Params:
        """Empties `params` as it goes, so that the host and the devices never both hold all of the weights."""
        layouts = self.layouts["params"]
        return {name: sharding.place(params.pop(name), layouts[name]) for name in list(params)}

    def keys(self, step: Int[Array, ""] | int) -> Keys:
        key = jax.random.fold_in(root_key(self.config.seed, "train"), step)
        return row_keys(key, jnp.arange(self.config.train.batch_size))

    def _gradient(self, shared: tuple[Params, Array], part: Microbatch) -> tuple[Params, Loss]:
        params, progress = shared

        def objective(trainable: Params) -> tuple[Array, Loss]:
            sums = summed_loss(self.blueprint.method, self.blueprint.network(params | trainable), part, progress)
            return sums.total, sums

        return jax.grad(objective, has_aux=True)(_trainable(self.config, params))

    def _step(self, state: State, batch: Batch, step: Int[Array, ""], stop: Array) -> tuple[State, Report]:
        train, trainable = self.config.train, _trainable(self.config, state["params"])
        shared = state["params"], (step + 1) / train.steps
        all_real = jnp.ones(train.batch_size, bool)
        gradient, sums = self.grouping.total(self._gradient, shared, batch, self.keys(step), all_real)
        gradient = jax.lax.with_sharding_constraint(gradient, sharding.by_weights(self.mesh, gradient))
        gradient = jax.tree.map(lambda x: x / jnp.maximum(sums.weight, 1e-9), gradient)
        updates, optimizer_state = make_optimizer(train).update(gradient, state["optimizer"], trainable)
        new = {"params": state["params"] | optax.apply_updates(trainable, updates), "optimizer": optimizer_state}
        if train.ema_decay:
            # A shorter memory at first, or the initial weights would linger.
            share = 1 - jnp.minimum(train.ema_decay, (step + 1) / (step + 10))
            new["ema"] = jax.tree.map(lambda mean, x: mean + share * (x - mean), state["ema"], new["params"])
        metrics = {"means": means(sums) | {"gradient_norm": optax.tree.norm(gradient)}, "counts": sums.counts}
        return new, Report(metrics, stop.any())


class Stepper(TrainStep):
    """The step with a corpus's batches, and widths that fit them."""

    def __init__(self, config: ConfigDict, blueprint: Blueprint, corpus: Corpus, mesh: Mesh) -> None:
        super().__init__(config, blueprint, mesh)
        method, task, train = blueprint.method, blueprint.task, config.train
        widths = corpus.longest["source"], task.room if method.needs.full_canvas else corpus.longest["target"]
        self.batches = Batcher(corpus, mesh, config.seed, train.batch_size, widths, task.vocabulary.pad)
        microbatches = train.steps * self.grouping.microbatch_count(train.batch_size)
        buckets = min(train.length_buckets, 1 + microbatches // _MICROBATCHES_TO_REPAY_A_WIDTH)
        if buckets > 1:
            self.grouping = self.grouping.fitted(self._survey(), widths[0] or widths[1], buckets)

    def inputs(self, step: int, stop: bool = False) -> tuple[Batch, np.int32, Array]:
        flags = sharding.place(np.full(self.mesh.size, stop), sharding.by_rows(self.mesh))
        return self.batches(step), np.int32(step), flags

    def __call__(self, state: State, inputs: tuple[Batch, np.int32, Array]) -> tuple[State, Report]:
        return self.jitted(state, *inputs)

    def compile(self, state: State) -> jax.stages.Compiled:
        return self.jitted.lower(state, *self.inputs(0)).compile()

    def _survey(self) -> np.ndarray:
        def longest(batch: Batch, step: Int[Array, ""]) -> Array:
            return self.grouping.longest(batch, self.keys(step))

        compiled: Callable = jax.jit(longest, out_shardings=sharding.replicated(self.mesh))
        return np.concatenate([np.asarray(compiled(self.batches(step), step)) for step in range(_STEPS_SURVEYED)])


def training_mesh(config: ConfigDict, devices: Sequence[Any] | None = None) -> Mesh:
    mesh = sharding.make_mesh(config.mesh.fsdp, devices)
    require(
        config.train.batch_size % mesh.size == 0,
        f"train.batch_size is {config.train.batch_size}, which does not divide among {mesh.size} devices. "
        f"Make it a multiple of {mesh.size}.",
    )
    return mesh


def initial_state(config: ConfigDict, params: Params) -> State:
    state = {"params": params, "optimizer": make_optimizer(config.train).init(_trainable(config, params))}
    return state | {"ema": params} if config.train.ema_decay else state


def summed_loss(method: Method, net: Network, part: Microbatch, progress: Array) -> Loss:
    loss = method.loss(part.task, net, part.batch, part.keys, progress)
    return jax.tree.map(lambda x: jnp.where(part.real, x, 0.0).sum(), loss)


def means(sums: Loss) -> dict[str, Array]:
    return {name: total / jnp.maximum(sums.weight, 1e-9) for name, total in {"loss": sums.total, **sums.terms}.items()}


def _trainable(config: ConfigDict, params: Params) -> Params:
    def is_frozen(name: str) -> bool:
        if networks.is_embedding(name):
            return bool(config.train.freeze_embeddings or config.train.lora_rank)
        return networks.is_layer_matrix(name) and bool(config.train.lora_rank)

    return {name: array for name, array in params.items() if not is_frozen(name)}
