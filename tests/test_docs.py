"""The Python examples of the README and the manual run, with tiny models for those that they name.

`make docs` checks the manual's links, and this file those of the pages outside it.
"""

import contextlib
import functools
import re
from pathlib import Path

import published_models
import pytest
import stock_models
from markdown.extensions.toc import slugify
from servers import serving, untrained

import jaxdiff
from jaxdiff.config.resolution import changed

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PUBLISHED = {
    "GSAI-ML/LLaDA-8B-Instruct": "llada",
    "dllm-hub/Qwen3-0.6B-diffusion-mdlm-v0.1": "a2d-qwen3",
    "Qwen/Qwen3-8B": "dflash/target",
    "z-lab/Qwen3-8B-DFlash-b16": "dflash",
}
RUNS = {
    "runs/custom-small": ("two_step", {}),
    "runs/infill-small": ("dilm_m", {"data__source": "", "data__max_target_len": 16}),
    "runs/edit-small": ("edit", {}),
}


def examples_in(page):
    """Those that are files of examples/ have tests of their own."""
    files = [path.read_text() for path in (ROOT / "examples").glob("*.py")]
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [code for code in blocks if code not in files]


@pytest.fixture(scope="module")
def tiny_load(tmp_path_factory):
    root, load = tmp_path_factory.mktemp("docs"), jaxdiff.load
    stock_models.save(root / "bart", "bart")
    stock_models.save_language_model(root / "chat", "llama", chat=True)
    folders = {"facebook/bart-large-cnn": root / "bart", CHAT_MODEL: root / "chat"}
    folders |= {name: published_models.FOLDER / family for name, family in PUBLISHED.items()}

    @functools.cache
    def tiny(name, **options):
        if name == "runs/xsum-small":
            loaded = tiny("runs/custom-small").loaded
            settings = changed(loaded.settings, {"data.source": "{document}"})
            return jaxdiff.Model(loaded.with_settings(settings))
        if name in RUNS:
            method, changes = RUNS[name]
            return untrained(root / Path(name).name, method, **changes)
        return load(folders[name], **{key: folders.get(x, x) for key, x in options.items()})

    return tiny


@pytest.mark.parametrize("page", list(filter(examples_in, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_in_turn(page, tiny_load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jaxdiff, "load", tiny_load)
    code = "\n".join(examples_in(page))
    if '"exported"' in code:
        tiny_load("runs/custom-small").export("exported")
    with contextlib.ExitStack() as stack:
        if "http://127.0.0.1:8000" in code:
            server = stack.enter_context(serving(tiny_load(CHAT_MODEL), batch_size=1))
            code = code.replace("http://127.0.0.1:8000", server.url).replace(CHAT_MODEL, "tiny")
        names = {}
        exec(code, names)
    if "get_config" in names:
        assert names["get_config"]().train.steps


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_links_lead_somewhere(name):
    links = re.findall(r"\]\(((?!http)[^)#]+)#?([^)]*)\)", (ROOT / name).read_text())
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists(), path
        headings = (
            re.findall(r"^#+ (.*)", (ROOT / path).read_text(), re.MULTILINE) if anchor else []
        )
        assert not anchor or anchor in {slugify(each, "-") for each in headings}, (path, anchor)


def test_the_docs_are_short():
    def words(page):
        return sum(bool(re.search(r"\w", word)) for word in page.read_text().split())

    readme, *manual = (words(page) for page in PAGES if page.name != "python.md")
    assert readme < 900
    assert sum(manual) < 18_000
