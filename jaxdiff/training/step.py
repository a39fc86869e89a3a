"""The one compiled training step."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxdiff import networks
from jaxdiff.data.batches import Batcher
from jaxdiff.data.corpus import Corpus
from jaxdiff.diffusion.gaps import slotted_length
from jaxdiff.distributed import hardware, sharding
from jaxdiff.errors import require
from jaxdiff.inference.model_spec import ModelSpec, choose_runtime
from jaxdiff.networks import NetworkSpec, averaging, lora, packing
from jaxdiff.ops import tuned
from jaxdiff.settings import Settings, TrainSettings
from jaxdiff.training import noised_copies
from jaxdiff.training.microbatches import LengthBucketer, Rows, choose_widths, padded_total
from jaxdiff.training.optimizer import make_optimizer, rate_at
from jaxdiff.types import Batch, Frozen, Keys, Loss, Method, Network, Params, Task
from jaxdiff.utils.randomness import root_key, row_keys

State = dict[str, Any]  # the items of a checkpoint: "params", "optimizer" and perhaps "ema"
Metrics = dict[str, dict[str, Float[Array, ""]]]  # "means" and "counts", by name

_NOT_COMPILED_IN = (
    "steps",
    "curriculum_steps",
    "learning_rate",
    "warmup_fraction",
    "final_rate_fraction",
    "validation_examples",
    "log_every",
    "checkpoint_every",
    "keep_checkpoints",
)
_STEPS_SURVEYED = 32
_MICROBATCHES_TO_REPAY_A_WIDTH = 10  # In a shorter run, compiling one takes longer than it saves.


class Clock(NamedTuple):
    """Where a run stands. It is an argument, so that no other length or rate compiles again."""

    number: np.int32  # of the step, from 0
    progress: np.float32  # the share of the run that is done after it
    learning_rate: np.float32


class Report(NamedTuple):
    """What a step tells the host."""

    metrics: Metrics
    stop: Bool[Array, ""]  # whether any host asked to


@dataclass(frozen=True)
class TrainStep:
    """All that the compiled step depends on. It needs no data, so a plan can compile it too."""

    model_spec: ModelSpec
    train: TrainSettings
    seed: int
    bucketer: LengthBucketer

    @classmethod
    def of(
        cls,
        settings: Settings,
        task: Task,
        spec: NetworkSpec,
        mesh: Mesh,
        check_kernels: bool = True,
    ) -> Self:
        """At the batch's full width, until `fitted`."""
        train = settings.train
        runtime = choose_runtime(
            settings.model,
            spec,
            mesh,
            training=True,
            rematerialize=train.rematerialize,
            check_kernels=check_kernels,
        )
        per_device = train.microbatch_size or tuned.default_microbatch_size(mesh)
        bucketer = LengthBucketer(settings.method, task, mesh, per_device)
        return cls(ModelSpec(settings.method, task, spec, runtime), train, settings.seed, bucketer)

    @property
    def mesh(self) -> Mesh:
        """The devices that it runs on."""
        return self.bucketer.mesh

    @property
    def abstract_state(self) -> State:
        """The state's shapes, with their layouts."""
        return _programs(self).abstract_state

    @property
    def jitted(self) -> jax.stages.Wrapped:
        """`train_step` for this instance. A call gives up the state's memory."""
        return _programs(self).step

    def place(self, params: Params) -> Params:
        """Empties `params` a tensor at a time, so that the host never holds all the weights."""
        like = self.abstract_state["params"]

        def placed(name: str) -> Array:
            on_host = np.array(params.pop(name), like[name].dtype)
            return sharding.place(on_host, like[name].sharding)

        return {name: placed(name) for name in list(params)}

    def start(self, params: Params) -> State:
        """The state for weights from `place`, made already split so that no device holds it all."""
        return _programs(self).start(params)

    def prepared(
        self, state: State, batcher: Callable[[int], Batch], index: int
    ) -> Callable[..., tuple[State, Report]]:
        """Returns `jitted`, compiled for the step `index`, with the frozen matrices packed once."""
        programs = _programs(self)
        frozen = programs.freeze(state["params"])
        hardware.release_freed_memory()  # Loading and compiling each leave a gigabyte behind.
        programs.step.lower(state, *self.inputs(batcher, index), frozen).compile()
        hardware.release_freed_memory()
        return lambda *arguments: programs.step(*arguments, frozen)

    def start_average(self, params: Params) -> Params:
        """The state's "ema" if these weights were all that it had seen."""
        layout = jax.tree.map(lambda x: x.sharding, self.abstract_state["ema"])
        return jax.jit(lambda x: averaging.start(self.trainable(x)), out_shardings=layout)(params)

    def trainable(self, params: dict[str, Any]) -> dict[str, Any]:
        """Those that are not frozen."""
        spec = self.model_spec.network_spec
        if self.model_spec.gates_adapters:  # A norm or a bias would change the text.
            return {name: array for name, array in params.items() if lora.is_factor(name)}
        return averaging.trainable(spec, self.train.freeze_embeddings, params)

    def keys(self, index: ArrayLike) -> Keys:
        """One for each row of a step's batch. Steps count from 0."""
        key = jax.random.fold_in(root_key(self.seed, "train"), index)
        return row_keys(key, jnp.arange(self.train.batch_size))

    def batcher(self, corpus: Corpus) -> Batcher:
        """The corpus's batches, as wide as its longest rows or as the method needs."""
        task = self.model_spec.task
        needs_room = self.model_spec.method.needs.full_canvas
        widths = corpus.longest["source"], task.room if needs_room else corpus.longest["target"]
        return Batcher(
            corpus, self.mesh, self.seed, self.train.batch_size, widths, task.vocabulary.pad
        )

    def clock(self, index: int) -> Clock:
        """At the step `index`."""
        progress = (index + 1) / max(self.train.steps, 1)
        return Clock(np.int32(index), np.float32(progress), rate_at(self.train, index))

    def inputs(
        self, batcher: Callable[[int], Batch], index: int, stop: bool = False
    ) -> tuple[Batch, Clock, Array]:
        """What `jitted` takes after the state. `stop` is this host's wish, which all will learn."""
        flags = sharding.place(np.full(self.mesh.size, stop), sharding.by_rows(self.mesh))
        return batcher(index), self.clock(index), flags

    def fitted(self, batcher: Batcher) -> Self:
        """With the widths that suit the first of these batches."""
        microbatches = self.train.steps * self.bucketer.microbatch_count(self.train.batch_size)
        affordable = 1 + microbatches // _MICROBATCHES_TO_REPAY_A_WIDTH
        max_widths = min(self.train.length_buckets, affordable)
        if max_widths == 1:
            return self
        bucketer, saved = self._surveyed(self.bucketer, batcher, max_widths)
        # With slots, a target can have more padding than its source. Its copies differ in length.
        has_one_length = self.train.noised_copies == 1
        needs = self.model_spec.method.needs
        if needs.gap_slots and not needs.edits and batcher.widths[0] and has_one_length:
            by_target = dataclasses.replace(self.bucketer, by_target=True)
            by_target, saved_by_target = self._surveyed(by_target, batcher, max_widths)
            bucketer = by_target if saved_by_target > saved else bucketer
        return dataclasses.replace(self, bucketer=bucketer)

    def _surveyed(
        self, bucketer: LengthBucketer, batcher: Batcher, max_widths: int
    ) -> tuple[LengthBucketer, int]:
        """With its best widths, and how many positions they save."""

        @functools.partial(jax.jit, out_shardings=sharding.replicated(self.mesh))
        def longest_rows(batch: Batch, index: Int[Array, ""]) -> Int[Array, "microbatch"]:
            return bucketer.longest(batch, self.keys(index))

        longest = np.concatenate([longest_rows(batcher(i), i) for i in range(_STEPS_SURVEYED)])
        needs = self.model_spec.method.needs
        source_width, target_width = batcher.widths
        positions_a_column = 1
        if source_width and not bucketer.by_target:
            full_width = max(source_width, target_width * needs.edits)
        elif needs.closes_gaps:
            full_width = slotted_length(target_width)
        else:
            full_width = target_width
            positions_a_column = 2 if needs.gap_slots else 1
        widths = choose_widths(longest, full_width, max_widths)
        saved = len(longest) * full_width - padded_total(longest, [*widths, full_width])
        return dataclasses.replace(bucketer, widths=widths), positions_a_column * saved


def initial_state(step: TrainStep, params: Params) -> State:
    """Before any update."""
    trained = step.trainable(params)
    optimizer = make_optimizer(step.train, step.model_spec.network_spec, rate=0.0)
    state = {"params": params, "optimizer": optimizer.init(trained)}
    return state | {"ema": averaging.start(trained)} if step.train.ema_decay else state


def frozen_matrices(step: TrainStep, params: Params) -> dict[str, Frozen]:
    """Returns the packed form of each matrix that does not train, where the device has one."""
    spec = step.model_spec
    if step.mesh.shape[sharding.FSDP] > 1:  # No device is to hold them whole.
        return {}
    return packing.freeze(spec.network_spec, spec.runtime, params, step.trainable(params))


def train_step(
    step: TrainStep,
    state: State,
    batch: Batch,
    clock: Clock,
    stop: Bool[Array, "devices"],
    frozen: dict[str, Frozen] | None = None,
) -> tuple[State, Report]:
    """One update, along the gradient of Σ total / Σ weight over the batch's rows."""
    train = step.train
    params = state["params"]
    rows = Rows(batch, step.keys(clock.number), real=jnp.ones(train.batch_size, bool))
    split = {name: layout.spec for name, layout in sharding.by_weights(step.mesh, params).items()}
    gradient, sums = step.bucketer.total(
        functools.partial(_summed_gradient, step, split),
        (params, frozen or {}, clock.progress),
        rows,
        splits=((split, sharding.WHOLE, sharding.WHOLE), (step.trainable(split), sharding.WHOLE)),
    )
    gradient = jax.lax.with_sharding_constraint(gradient, sharding.by_weights(step.mesh, gradient))
    gradient = jax.tree.map(lambda x: x / jnp.maximum(sums.weight, 1e-9), gradient)

    optimizer = make_optimizer(train, step.model_spec.network_spec, clock.learning_rate)
    updates, optimizer_state = optimizer.update(
        gradient, state["optimizer"], step.trainable(params)
    )
    trained: Any = optax.apply_updates(step.trainable(params), updates)
    new_state = {"params": params | trained, "optimizer": optimizer_state}
    if train.ema_decay:
        new_state["ema"] = averaging.update(state["ema"], trained, train.ema_decay, clock.number)

    averages = means(sums) | {"gradient_norm": optax.tree.norm(gradient)}
    return new_state, Report({"means": averages, "counts": sums.counts}, stop.any())


def summed_loss(
    method: Method, net: Network, task: Task, rows: Rows, progress: Array, copies: int = 1
) -> Loss:
    """Each part of the method's loss, summed over the real rows.

    An insertion model learns a target's length with its tokens, so it skips a pair that was cut.
    """
    counted = rows.real
    if method.needs.infills and rows.batch.source.ids.shape[1]:
        counted &= rows.batch.has_end
    loss = noised_copies.loss(method, task, net, rows.batch, rows.keys, progress, copies)
    return jax.tree.map(lambda x: jnp.where(counted, x, 0.0).sum(), loss)


def means(sums: Loss) -> dict[str, Array]:
    """The loss and its terms, each divided by the summed weight."""
    totals = {"loss": sums.total, **sums.terms}
    return {name: total / jnp.maximum(sums.weight, 1e-9) for name, total in totals.items()}


def training_mesh(fsdp: int, batch_size: int, devices: Sequence[Any] | None = None) -> Mesh:
    """A mesh among whose devices the batch divides. They default to those that are here."""
    mesh = sharding.make_mesh(fsdp, devices)
    require(
        batch_size % mesh.size == 0,
        f"train.batch_size is {batch_size}, which does not divide among {mesh.size} devices. "
        f"Make it a multiple of {mesh.size}.",
    )
    return mesh


def _summed_gradient(
    step: TrainStep,
    split: dict[str, Any],
    shared: tuple[Params, dict[str, Frozen], Array],
    task: Task,
    rows: Rows,
) -> tuple[Params, Loss]:
    """Under FSDP a device holds the matrices whole only in the matmuls' type, and no gradient."""
    spec = step.model_spec
    params, frozen, progress = shared

    def objective(trained: Params) -> tuple[Array, Loss]:
        shards = networks.for_sampling(spec.network_spec, spec.runtime, params | trained)
        weights = {name: sharding.gathered(x, split[name]) for name, x in shards.items()}
        net = spec.network(packing.with_frozen(spec.network_spec, weights, frozen))
        sums = summed_loss(spec.method, net, task, rows, progress, step.train.noised_copies)
        return sums.total, sums

    return jax.grad(objective, has_aux=True)(step.trainable(params))


class _Programs(NamedTuple):
    abstract_state: State
    start: jax.stages.Wrapped
    freeze: jax.stages.Wrapped
    step: jax.stages.Wrapped


def _programs(step: TrainStep) -> _Programs:
    """Remembered, so that a process which resumes a run or sweeps its rate traces one step."""
    defaults: Any = {key: getattr(TrainSettings, key) for key in _NOT_COMPILED_IN}
    train = dataclasses.replace(step.train, **defaults)
    return _new_programs(dataclasses.replace(step, train=train))


@functools.lru_cache(maxsize=8)
def _new_programs(step: TrainStep) -> _Programs:
    start = functools.partial(initial_state, step)
    spec = step.model_spec.network_spec
    params = networks.param_shapes(spec)
    for name in networks.weight_roles(spec).layer_matrices if spec.lora_rank else ():
        params[name] = params[name].update(dtype=jnp.dtype(step.train.frozen_dtype))
    shapes = jax.eval_shape(start, params)
    layouts = sharding.by_weights(step.mesh, shapes)
    results = layouts, sharding.replicated(step.mesh)
    return _Programs(
        abstract_state=jax.tree.map(lambda x, layout: x.update(sharding=layout), shapes, layouts),
        start=jax.jit(start, out_shardings=layouts, donate_argnums=0),
        freeze=jax.jit(functools.partial(frozen_matrices, step), out_shardings=results[1]),
        step=jax.jit(functools.partial(train_step, step), out_shardings=results, donate_argnums=0),
    )
