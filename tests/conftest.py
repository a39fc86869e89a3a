import gc
import importlib.metadata
import logging
import os
import re
import tempfile

import pytest

# Before JAX and the data libraries are imported: keep the tests on the CPU, off the user's cache
# and off the cloud.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAXDIFF_CACHE"] = (_cache := tempfile.TemporaryDirectory(prefix="jaxdiff-tests-")).name
os.environ["HF_DATASETS_CACHE"] = _cache.name + "/datasets"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# The tests' networks are tiny, so their time goes into compiling. Many compile the same step.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_cpu_multi_thread_eigen=false"
if importlib.metadata.version("jaxlib").startswith(
    "0.10."
):  # XLA aborts on a flag that it does not know.
    os.environ["XLA_FLAGS"] += (
        " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )
    os.environ["XLA_FLAGS"] += " --xla_llvm_disable_expensive_passes=true"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _cache.name + "/compiled")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
gc.set_threshold(50_000, 20, 100)  # Tracing makes many objects that last.

SLOWEST_FILES = [
    "contract",
    "devices",
    "loop",
    "commands",
    "exact",
    "lengths",
    "joint",
    "export",
    "fine_tuning",
    "language_models",
    "steering",
    "every_kind",
    "openai",
    "blocks",
    "published",
    "unmask",
    "python",
    "kills",
    "research",
    "kernels",
    "old_formats",
    "insertion",
    "scorers",
    "benchmarks",
    "stock",
    "drafter",
    "verified",
    "ops",
    "outputs",
    "docs",
    "page",
]

_SAME_SAMPLER = "mdm verified|two_step confidence|dilm_s jumps"
# Slow cases that repeat a neighbour on another network or method. EVERY_CASE=1 runs them too.
REPEATS = {
    "every_method_trains_from_one_flag_and_exports": "qwen2-ilm|(qwen2|t5)-(two_step|dilm_.)",
    "adapters_learn_the_task_alone_and_the_export_has_them_merged": "dilm_.-.*",
    "an_arm_export_is_a_stock_transformers_model": "llama-.*-changes[12]|gpt2-.*",
    "naming_the_model_is_enough_to_train_adapters_and_export": "bert-two_step",
    "a_bound_depends_on_the_seed_and_not_on_the_batch": "dilm_.",
    "at_the_exact_heads_the_bound_is_the_true_nll_within_its_standard_error": "dilm_s.*",
    "the_sampler_returns_the_distribution": ".* with slots",
    "the_exact_sampler_returns_the_distribution": "True",
    "from_a_source_the_loss_has_its_minimum_at_the_best_heads": "",
    "the_loss_has_its_minimum_at_the_exact_heads": "dilm_s with slots",
    "star_graphs_are_stars_and_the_test_graphs_are_new": "star_easy|star_medium|star_hard",
    "it_is_fine_tuned_and_exported_in_its_own_format": "a2d-qwen3|mdlm|dream|sdar|bd3lm",
    "the_table_has_the_row_that_this_kind_gives": "(?!`mdm` in blocks).*",
    "at_wrong_heads_the_bound_lies_above_their_own_nll": "dilm_s",
    "a_stock_model_learns_to_draft_and_keeps_its_text": "bart",
    "a_workdir_resumes_with_the_losses_of_that_release": "1-bart|1-rotary|1-gpt2|4-bart",
    "its_generation_config_gives_the_text_of_transformers": ".*-generation[135]",
    "microbatches_and_buckets_do_not_change_the_loss": "dilm_s|ilm|edit",
    "padding_changes_neither_the_hidden_states_nor_the_loss": "dilm_s|ilm|edit|mask_predict",
    "recording_the_drafts_leaves_the_output_as_it_is": "dilm_s|ilm|mdm",
    "a_text_begins_with_its_prefix_and_keeps_its_lengths": _SAME_SAMPLER,
    "a_stream_ends_with_the_text_and_never_takes_back_what_is_settled": _SAME_SAMPLER,
    "a_row_that_takes_anothers_place_keeps_its_own_seed_temperature_and_limit": _SAME_SAMPLER,
    "a_task_runs_on_a_diffusion_model": "changes1",
    "every_option_changes_the_output": "dilm_s|ilm|mdm",
    "loss_and_gradient_are_finite_at_the_edges_in_bfloat16": "dilm_s|ilm|mask_predict",
    "any_number_of_inputs_gives_the_same_texts_in_order_at_any_batch_size": "dilm_s|ilm",
}
# Slow tests for which a run of twenty minutes has no room. EVERY_CASE=1 runs these too.
SLOW = {
    "two_processes_stop_together_and_pass_over_a_damaged_checkpoint",
    "a_drafter_trained_on_short_rows_writes_its_bases_text",
    "a_drafter_keeps_the_text_of_a_chat_model_in_bfloat16",
    "it_reads_sources_as_the_run_that_it_began_from_did",
    "the_server_clamps_to_the_positions_and_keeps_the_default_length",
    "a_run_learns_stops_at_the_end_token_and_exports",
    "uneven_microbatches_buckets_and_rematerialisation_do_not_change_the_loss",
    "bart_takes_plain_text_too",
    "meteor_survives_its_own_separators_in_the_text",
    "both_sides_sample_and_train_on_the_work_that_is_asked_for",
    "both_sides_unmask",
    "scripted_insertion_grows_texts_of_lm1bs_lengths",
}


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that the workers end together."""
    ranks = {f"test_{name}": rank for rank, name in enumerate(SLOWEST_FILES)}
    for item in [] if os.environ.get("EVERY_CASE") else items:
        name, _, case = item.name.removeprefix("test_").removesuffix("]").partition("[")
        if name in SLOW or (name in REPEATS and re.fullmatch(REPEATS[name], case)):
            item.add_marker(pytest.mark.skip(reason="EVERY_CASE=1 runs it"))
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


def pytest_sessionfinish():
    """Or pytest and Python would each end by walking all that was imported and traced."""
    gc.freeze()


@pytest.fixture
def warnings(monkeypatch):
    """The package's warnings, wherever the command line has sent its log."""
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("jaxdiff"), "handlers", [handler])
    return messages


@pytest.fixture
def compilations():
    import jax

    names = []

    def listen(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True, scope="session")
def no_kept_programs():
    """Tests patch what is traced, and count compilations. Their subprocesses keep programs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxdiff.utils.memo.is_on", lambda: False)
        yield


@pytest.fixture(autouse=True)
def no_fresh_seeds(monkeypatch):
    """Or a test that draws with no seed would pass by chance."""
    monkeypatch.setattr("jaxdiff.inference.loaded_model.fresh_seed", lambda: 0)
