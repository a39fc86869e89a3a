"""The server's page in Chromium, at a phone's width and by the keyboard, on three tiny models."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest
import safetensors.numpy
from helpers import write_pairs
from published_models import FOLDER
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from servers import Running, held_after, until, untrained

import jaxdiff
from jaxdiff.inference.requests import Request
from jaxdiff.inference.results import Answer, Result
from jaxdiff.sampling.left_to_right import LeftToRight
from jaxdiff.serving.limits import Limits
from jaxdiff.serving.passes import pieces_of
from jaxdiff.serving.server import KEY_VARIABLE, Server, bind
from jaxdiff.serving.service import Service

SCRIPT = "<script>document.title='run'</script><img/src=x/onerror=document.title='run'>"
AWKWARD = "it's \"so\" $HOME `id` \\n\n\tà 猫 😀 !! '; true #"
PHONE = 360
STREAM = {"stream": True}
# Keeps each body that the page sends, and each error that it does not catch.
RECORDER = """
const fetchItself = fetch;
Object.assign(window, { sent: [], failures: [] });
window.fetch = (path, options) => {
  if (options.body) sent.push(JSON.parse(options.body));
  return fetchItself(path, options);
};
for (const type of ["error", "unhandledrejection", "securitypolicyviolation"]) {
  addEventListener(type, (event) => failures.push(`${type}: ${event.message ?? event.reason}`));
}
"""


@pytest.fixture(scope="module")
def browser():
    chromium, driver = map(shutil.which, ("chromium", "chromedriver"))
    if not (chromium and driver):
        pytest.skip("It needs chromium and chromedriver on the PATH.")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync" + " no-sandbox" * (os.geteuid() == 0)
    for flag in (*flags.split(), "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as window:
        window.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": RECORDER})
        permissions = ["clipboardReadWrite", "clipboardSanitizedWrite"]
        window.execute_cdp_cmd("Browser.grantPermissions", {"permissions": permissions})
        yield window


@contextlib.contextmanager
def service_of(model):
    limits = Limits(batch_size=1, max_prompt_tokens=128, max_output_tokens=32)
    with contextlib.closing(Service(model.loaded, limits)) as service:
        service.warm_up = lambda _: None  # It compiles only the samplers that a test uses.
        yield service


@pytest.fixture(scope="module")
def chatting(tmp_path_factory):
    """The tiny LLaDA, made to write letters where it would write broken UTF-8."""
    folder = shutil.copytree(FOLDER / "llada", tmp_path_factory.mktemp("chat") / "llada")
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    head = weights["model.transformer.ff_out.weight"]
    head[:256] = head[290:] = 0  # Between them lie the merged tokens.
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    with service_of(jaxdiff.load(folder)) as service:
        yield service


@pytest.fixture(scope="module")
def inserter(tmp_path_factory):
    """A model without a source. Every word that it knows is a script."""
    folder = tmp_path_factory.mktemp("insertion")
    texts = write_pairs(folder / "scripts.jsonl", [("", f"{SCRIPT}{n % 4}") for n in range(32)])
    changes = {"data__train": texts, "data__eval": texts, "data__source": ""}
    return untrained(folder, "dilm_m", sample__sampler="confidence", **changes)


@pytest.fixture(scope="module")
def inserting(inserter):
    with service_of(inserter) as service:
        yield service


@contextlib.contextmanager
def listening(service, port=0):
    """Yields a server whose model is named by a script. A service may have several in turn."""
    server = Server(service, [SCRIPT], bind("127.0.0.1", port))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield server
    finally:
        server.stop()
        thread.join()


class Page:
    """Its methods take CSS selectors, and use the keyboard alone."""

    def __init__(self, browser):
        self.browser = browser
        self.run = browser.execute_script

    @contextlib.contextmanager
    def of(self, service):
        with listening(service) as server:
            until(server.ready.is_set)
            self.open(server.url)
            yield Running(server.url)

    def open(self, url):
        self.browser.get(url)
        self.wait(lambda: self.browser.switch_to.active_element.tag_name != "body")

    def reload(self):
        self.open(self.browser.current_url)

    def wait(self, condition):
        """Each look costs processor time, so it looks seldom."""
        until(lambda: condition() or threading.Event().wait(0.1))

    def resize(self, width):
        size = {"width": width, "height": 640, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

    def each(self, selector, expression):
        """Returns the expression's value for each visible element `x`."""
        found = "[...document.querySelectorAll(arguments[0])].filter((x) => x.checkVisibility())"
        return self.run(f"return {found}.map((x) => {expression})", selector)

    def texts(self, selector):
        return self.each(selector, "x.textContent")

    def fields(self, within):
        return self.each(f"{within} [name]:not([type=radio])", "x.name")

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def on(self, selector, *keys):
        """Presses keys on a control, which the Tab key must be able to reach."""
        assert self.each(selector, "(x.focus(), x.tabIndex)") == [0]
        self.press(*keys)

    def with_control(self, key):
        chain = ActionChains(self.browser).key_down(Keys.CONTROL)
        chain.send_keys(key).key_up(Keys.CONTROL).perform()

    def fill(self, name, text, within="#form"):
        assert self.each(f"{within} [name={name}]", "(x.focus(), x.select(), 1)") == [1]
        self.browser.execute_cdp_cmd("Input.insertText", {"text": str(text)})

    def set(self, within="#first", **values):
        for name, value in values.items():
            self.fill(name, value, within)

    def send(self):
        """Returns the last body that was sent, once its reply has ended."""
        self.with_control(Keys.ENTER)
        return self.finish()

    def finish(self):
        self.wait(lambda: not self.texts("#stop"))
        return self.run("return sent.at(-1)")

    def notice(self, words):
        self.wait(lambda: words in "".join(self.texts("#notice")))

    def copied(self):
        return self.browser.execute_async_script(
            "navigator.clipboard.readText().then(arguments[0])"
        )

    def marks(self):
        return self.each(".text mark", "[x.textContent, Number(x.title.split(' ')[1])]")


@pytest.fixture
def page(browser):
    """After every test, no script has run or failed, and nothing sticks out at the side."""
    page = Page(browser)
    page.resize(PHONE)
    yield page
    # A later server may get the same port, and with it what the page kept.
    page.run("sessionStorage.clear(); Storage.prototype.setItem = () => {}")
    assert browser.title == "jaxdiff"
    assert page.texts("#model") == [SCRIPT]
    assert page.run("return document.querySelectorAll('body :is(script, img)').length") == 0
    assert page.run("return failures") == []
    assert page.run("return document.documentElement.scrollWidth <= innerWidth")


def reply_to(server, route, **body):
    """Returns the server's reply to a request of our own, with which the page's is compared."""
    return server.ask(f"/v1/{route}", body)[1]


def unspaced(texts):
    return "".join("".join(texts).split())


def port_of(server):
    return int(server.url.rpartition(":")[2])


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def test_a_conversation_has_a_system_prompt_outlives_a_reload_and_starts_afresh(page, chatting):
    with page.of(chatting) as server:
        assert page.each("[name=task]", "x.value") == ["chat", "infill"]
        page.fill("system", "Be brief.")
        page.set(steps=2, max_tokens=6, seed=1)
        page.fill("message", SCRIPT[:8])
        page.press(Keys.ENTER)
        page.finish()
        messages = [{"role": "system", "content": "Be brief."}, user(SCRIPT[:8])]
        first = reply_to(server, "generate", messages=messages, steps=2, max_tokens=6)["text"]
        assert page.texts(".text") == [first]
        assert page.texts(".figures")[0].startswith("2 passes · ")

        page.fill("message", "why")
        page.reload()
        assert page.texts(".message, .text") == [SCRIPT[:8], first]
        messages += [assistant(first), user("why")]
        expected = {"messages": messages, "steps": 2, "max_tokens": 6, "seed": 1, "stream": True}
        assert page.send() == expected
        assert len(page.texts(".text")) == 2
        assert page.each("[name=message]", "x.value") == [""]

        page.on("#new", Keys.ENTER)
        page.press("hi", Keys.ENTER)
        assert page.finish()["messages"] == [messages[0], user("hi")]
        assert page.texts(".message") == ["hi"]


def test_an_answer_stops_and_goes_on(page, chatting):
    with page.of(chatting):
        page.set(steps=8, max_tokens=8)
        page.on("#first [name=order]", "L")
        with held_after(3) as allowed:
            page.on("[name=message]", "hi", Keys.ENTER)
            page.wait(lambda: page.texts(".figures b") == ["3 passes"])
            page.press(Keys.ESCAPE)
            assert page.finish()["order"] == "left_to_right"
            allowed.release()
        until(lambda: not chatting.engine.has_work)
        assert page.texts(".figures")[0].endswith("stopped")
        [half] = page.texts(".text")
        assert half and page.each(".mask", "x.dataset.text") == ["▒" * 5]

        page.on("#go-on", Keys.ENTER)
        assert page.finish()["messages"] == [user("hi"), assistant(half)]
        [whole] = page.texts(".text")
        assert whole.startswith(half)
        assert unspaced(page.texts("mark")) == unspaced([whole.removeprefix(half)]) != ""


def test_tokens_have_the_colour_of_their_pass_in_both_themes_and_are_replayed(page, chatting):
    with page.of(chatting) as server:
        page.set(steps=3, max_tokens=9)
        page.fill("message", "hi")
        _, events = server.ask("/v1/generate", page.send())
        for event in events[1:]:
            new = unspaced(piece["text"] for piece in event["pieces"] if piece["kind"] == "new")
            assert unspaced(text for text, own in page.marks() if own == event["passes"]) == new

        colours = {}
        for theme in ("dark", "light"):
            features = [{"name": "prefers-color-scheme", "value": theme}]
            page.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
            colours[theme] = set(page.each("mark, body", "getComputedStyle(x).backgroundColor"))
        assert len(colours["dark"]) == len(colours["light"]) == 1 + 3
        assert not colours["dark"] & colours["light"]

        page.on(".player input", Keys.HOME)
        assert page.texts(".text") == [""] and page.each(".mask", "x.dataset.text") == ["▒" * 9]
        page.press(Keys.ARROW_RIGHT)
        assert {own for _, own in page.marks()} == {1}
        page.on(".player button", Keys.SPACE)
        page.wait(lambda: page.texts(".player :is(button, output)") == ["Play", "pass 3 of 3"])
        assert page.texts(".text") == [events[-1]["text"]]


def test_diffusion_and_left_to_right_stand_side_by_side(page, chatting):
    with page.of(chatting) as server:
        page.set(steps=2, max_tokens=8)
        page.on("#compare", Keys.SPACE)
        page.fill("message", "hi")
        page.send()
        parallel = reply_to(server, "generate", prompt="hi", max_tokens=8, steps=2)
        in_order = reply_to(server, "generate", prompt="hi", max_tokens=8, order="left_to_right")
        assert page.texts(".text") == [parallel["text"], in_order["text"]]
        assert page.texts(".figures b") == ["2 passes", "8 passes"]
        assert all(" s" in figures for figures in page.texts(".figures"))
        labels = ["A: unmask, steps 2, length 8", "B: unmask, left to right, length 8"]
        assert page.texts(".output h2") == labels

        page.on(".player input", Keys.ARROW_LEFT * 5)
        assert page.texts(".figures b") == ["2 passes", "3 passes"]
        assert len(set(page.each(".output", "x.offsetLeft"))) == 1
        page.resize(1200)
        assert len(set(page.each(".output", "x.offsetTop"))) == 1


def test_a_key_signs_in_and_curl_and_python_send_the_same_request(page, chatting, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "sécret")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with page.of(chatting):
        page.notice("needs its API key")
        page.press("wrong", Keys.ENTER)
        page.notice("did not accept")
        page.with_control("a")
        page.press("sécret", Keys.ENTER)
        page.wait(lambda: page.texts("#run"))
        page.set(steps=2, max_tokens=6, temperature=0, seed=3)
        page.fill("message", AWKWARD)
        assert page.send()["messages"] == [user(AWKWARD)]
        [text] = page.texts(".text")

        page.on("summary", Keys.ENTER)
        curl, python = page.texts("pre")
        page.press(Keys.TAB, Keys.ENTER)
        assert page.copied() == curl
        kept = page.run("return JSON.stringify([sessionStorage, localStorage, document.cookie])")
        assert "cret" not in curl + python + kept

        # In curl's place, a function prints the body that it was given.
        printing = 'curl() { printf %s "$7"; }\n'
        assert json.loads(output_of("sh", "-c", printing + curl))["messages"] == [user(AWKWARD)]
        if shutil.which("curl"):
            assert json.loads(output_of("sh", "-c", curl))["text"] == text
        printed = output_of(sys.executable, "-Xutf8", "-c", f"{python}\nprint(json.dumps(body))")
        reply, body = printed.removesuffix("\n").rsplit("\n", 1)
        assert (reply, json.loads(body)["messages"]) == (text, [user(AWKWARD)])


def output_of(*command):
    return subprocess.run(command, capture_output=True, check=True).stdout.decode()


def test_bad_input_is_named_and_stays_in_its_field(page, chatting):
    with page.of(chatting):
        page.press(" ", Keys.ENTER)
        assert page.texts("#error") == ["Type a message first."]
        page.fill("message", "hi")
        page.set(threshold=2)
        assert page.send() is None
        assert page.texts("#error")[0].startswith("Threshold: ")

        page.set(threshold=0.5)
        page.fill("message", "long " * 200)
        assert page.send()["threshold"] == 0.5
        assert "The chat has 820 tokens" in page.texts("#error")[0]
        assert page.each("[name=message]", "x.value") == ["long " * 200]
        assert page.texts(".turn") == []

        page.each("[name=system]", "(x.hidden = true, x.value = '猫'.repeat(340_000), 0)")
        page.send()
        assert page.texts("#error")[0].endswith("bytes, and may have 1,000,000.")


def test_it_says_that_the_server_warms_up_or_has_gone_and_recovers(page, chatting, monkeypatch):
    is_warm = threading.Event()
    monkeypatch.setattr(chatting, "warm_up", lambda _: is_warm.wait(60))
    with listening(chatting) as server:
        page.open(server.url)
        page.notice("warming up")
        page.set(steps=4, max_tokens=4)
        page.fill("message", "hi")
        page.send()
        is_warm.set()
        page.wait(lambda: page.texts("#notice, #error") == [""])
        with held_after(1):
            page.with_control(Keys.ENTER)
            page.wait(lambda: page.texts(".figures b") == ["1 pass"])
            server.stop()
            for connection in list(server._uvicorn.server_state.connections):
                connection.loop.call_soon_threadsafe(connection.transport.abort)
            page.notice("cannot be reached")
    assert page.texts(".figures")[0].endswith("cut off")
    page.fill("message", "still there?")
    page.send()
    with listening(chatting, port_of(server)):
        page.wait(lambda: page.texts("#notice, #error") == [""])
        page.send()
        assert page.texts(".message") == ["hi", "still there?"]


def test_the_samplers_and_their_defaults_come_from_the_model(page, inserting):
    with page.of(inserting) as server:
        [entry] = server.ask("/v1/models")[1]["data"]
        assert [sampler["name"] for sampler in entry["samplers"]] == ["confidence", "paper"]
        assert entry["samplers"][0]["options"]["steps"] == 24
        assert page.each("[name=task]", "x.value") == ["generate", "infill"]
        assert page.fields("#first") == ["sampler", "steps", "temperature", "max_tokens", "seed"]
        assert page.each("#first [name=steps]", "x.placeholder") == ["24"]
        page.on("#first [name=sampler]", Keys.ARROW_DOWN)
        page.set(steps=4, temperature=0.5, seed=0)
        # A model without a source writes from nothing.
        body = {"prompt": "", "sampler": "paper", "steps": 4, "temperature": 0.5, "seed": 0}
        assert page.send() == body | STREAM
        assert page.texts(".text") == [reply_to(server, "generate", **body)["text"]]
        assert SCRIPT in "".join(page.texts("mark"))
        page.reload()
        assert page.each("#first [name=sampler]", "x.value") == ["paper"]


def test_filled_words_are_marked_and_a_hidden_field_is_not_sent(page, inserting):
    with page.of(inserting) as server:
        page.set(max_tokens=3, seed=0)
        page.on("[name=task]:checked", Keys.ARROW_RIGHT)
        assert page.fields("#form") == ["draft"]
        page.press(Keys.TAB)
        assert page.send() is None and page.texts("#error") == ["Type a draft first."]
        draft = f"{SCRIPT}1 ___ unheard"
        page.fill("draft", draft)
        assert page.send() == {"draft": draft, "seed": 0} | STREAM
        filled = reply_to(server, "infill", draft=draft, seed=0)["text"]
        assert page.texts(".text") == [filled]
        assert unspaced(page.texts("mark")) == unspaced(filled.split()[1:-1]) != ""

        page.fill("draft", "no gap")
        page.send()
        assert "has no gap" in page.texts("#error")[0]
        assert page.texts(".text") == [filled]


def test_an_edit_is_copied_clean_and_sends_no_temperature(page, inserting, tmp_path):
    changes = {"sample__sampler": "confidence", "sample__greedy": True, "sample__steps": 2}
    changes |= {"method__reads_source": False, "data__max_source_len": 8}
    model = untrained(tmp_path, "edit", sample__threshold=0.05, **changes)
    # It is so long that an event holds only the pieces that changed.
    text = "red green\nblue black " * 4 + "x" * 2000
    with page.of(inserting) as server:
        page.set(temperature=2)
    # The tab stays open, and another model takes the port.
    with service_of(model) as service, listening(service, port_of(server)):
        page.reload()
        page.wait(lambda: page.texts("#run, #notice") == ["", "Edit"])
        assert page.fields("#form") == ["text"] and "temperature" not in page.fields("#first")
        page.fill("text", text)
        assert page.send() == {"text": text} | STREAM
        reply = reply_to(server, "edit", text=text)
        edited = reply["text"]
        gone = [text[span["start"] : span["end"]] for span in reply["edits"]]
        assert "".join(page.each("del", "x.dataset.text")) == "".join(gone) != ""
        assert unspaced(page.texts("mark")) == unspaced(span["text"] for span in reply["edits"])

        page.each(".text", "getSelection().selectAllChildren(x)")
        assert page.run("return getSelection().toString()") == edited
        page.on(".output .copy", Keys.ENTER)
        assert page.copied() == edited
        page.reload()
        assert page.texts(".text") == [edited]
        assert page.each("[name=text]", "x.value") == [text]


def test_the_pieces_of_a_completion_have_its_first_space(inserter):
    tokenizer = inserter.loaded.tokenizer
    [ids] = tokenizer.encode([f"{SCRIPT}1"])
    for continues in (False, True):
        request = Request([], inserter.loaded.configure().sampler, continues_source=continues)
        answer = Answer(request, 0, ids, None, passes=1, previews=[ids])
        [piece] = pieces_of(tokenizer, None, answer)
        assert piece.text == Result.of(tokenizer, answer) == " " * continues + f"{SCRIPT}1"


def test_a_prefix_is_old_while_a_decoder_reads_it(inserter):
    tokenizer = inserter.loaded.tokenizer
    prefix = f"{SCRIPT}1 {SCRIPT}2"
    [ids] = tokenizer.encode([f"{prefix} {SCRIPT}3"])
    request = Request([], LeftToRight(), given=ids[:2])
    answers = [Answer(request, 0, ids[:n], None, n, n, previews=[ids[:n]]) for n in range(4)]
    shown = [pieces_of(tokenizer, *pair) for pair in itertools.pairwise([None, *answers])]
    assert shown == [[(prefix, "old")]] * 3 + [[(prefix, "old"), (f" {SCRIPT}3", "new")]]
