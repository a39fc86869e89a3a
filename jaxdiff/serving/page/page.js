// Sends a prompt, a draft or a text to edit, and shows each pass as it arrives.
// A model's text goes in by textContent alone, and so stays text.

const element = (id) => document.getElementById(id);

const TASKS = {
  generate: { field: "prompt", hint: "Prompt", verb: "Write" },
  infill: { field: "draft", hint: "Draft, with ___ for each gap", verb: "Fill" },
  edit: { field: "text", hint: "Text to edit", verb: "Edit" },
};
const ENDINGS = { length: "cut at the limit on its length", steps: "out of steps" };

let model;
let running; // the AbortController of the request under way
let passes = [];

function call(path, options = {}) {
  const key = element("key").value;
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  return fetch(path, { ...options, headers });
}

function showError(message) {
  element("error").textContent = message;
  element("error").hidden = !message;
}

function currentTask() {
  return element("form").elements.task.value;
}

function needs(field) {
  return currentTask() === "infill" && model.infill_needs.includes(field);
}

function showTask() {
  const task = TASKS[currentTask()];
  element("hint").textContent = task.hint;
  element("run").textContent = task.verb;
  element("source-field").hidden = !needs("source");
  element("tokens-field").hidden = !needs("tokens");
  element("temperature-field").hidden = currentTask() === "edit";
}

async function openModel() {
  const response = await call("v1/models");
  const body = await response.json();
  element("login").hidden = response.status !== 401;
  if (!response.ok) {
    const asksForKey = response.status === 401 && !element("key").value;
    showError(asksForKey ? "" : body.error.message);
    element("key").focus();
    return;
  }
  showError("");
  [model] = body.data;
  element("model").textContent = model.id;
  const choices = [...element("form").elements.task];
  const offered = choices.filter((choice) => model.capabilities.includes(choice.value));
  for (const choice of choices) choice.parentElement.hidden = !offered.includes(choice);
  offered[0].checked = true;
  element("tasks").hidden = offered.length === 1;
  element("form").hidden = false;
  showTask();
  element("text").focus();
}

function requestBody() {
  const body = { [TASKS[currentTask()].field]: element("text").value, stream: true };
  if (needs("source")) body.source = element("source").value;
  if (needs("tokens")) body.tokens = element("tokens").valueAsNumber;
  if (element("temperature").value) body.temperature = element("temperature").valueAsNumber;
  return JSON.stringify(body);
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unfinished + part.value).split("\n\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("The connection ended before the text did.");
}

function showPass(pass, remark = ENDINGS[pass.finish_reason]) {
  const isPlain = pass.finish_reason && !pass.edits;
  const pieces = isPlain ? [{ text: pass.text, kind: "old" }] : pass.pieces;
  const spans = pieces.map(({ text, kind }) => {
    const tag = { rejected: "del", added: "ins" }[kind] ?? "span";
    return Object.assign(document.createElement(tag), { textContent: text, className: kind });
  });
  element("output").replaceChildren(...spans);
  element("result").hidden = false;
  const count = `${pass.passes} ${pass.passes === 1 ? "pass" : "passes"}`;
  const figures = [count, `${pass.seconds.toFixed(2)} s`, remark];
  element("status").textContent = figures.filter(Boolean).join(" · ");
}

async function write(signal) {
  const response = await call(`v1/${currentTask()}`, { method: "POST", body: requestBody(), signal });
  if (!response.ok) throw new Error((await response.json()).error.message);
  for await (const pass of eventsOf(response)) {
    if (pass.error) throw new Error(pass.error.message);
    const before = passes.at(-1)?.pieces ?? [];
    const [head, tail] = pass.kept;
    pass.pieces = [...before.slice(0, head), ...pass.pieces, ...before.slice(before.length - tail)];
    passes.push(pass);
    showPass(pass);
  }
}

function showRunning(isRunning) {
  if (!isRunning && document.activeElement === element("stop")) element("text").focus();
  element("stop").disabled = !isRunning;
  // Or a screen reader would read out every pass.
  element("status").ariaBusy = String(isRunning);
  element("history-field").hidden = isRunning || passes.length < 2;
  element("history").max = Math.max(passes.length - 1, 0);
  element("history").value = element("history").max;
}

async function run(event) {
  event.preventDefault();
  if (running) return;
  running = new AbortController();
  passes = [];
  showError("");
  showRunning(true);
  element("result").hidden = true;
  element("status").textContent = "Waiting";
  try {
    await write(running.signal);
  } catch (error) {
    const wasStopped = running.signal.aborted;
    element("status").textContent = wasStopped ? "stopped" : "";
    if (!wasStopped) showError(error.message);
    else if (passes.length) showPass(passes.at(-1), "stopped");
  }
  running = undefined;
  showRunning(false);
}

function open(event) {
  event?.preventDefault();
  openModel().catch((error) => showError(error.message));
}

element("login").addEventListener("submit", open);
element("form").addEventListener("submit", run);
element("tasks").addEventListener("change", showTask);
element("stop").addEventListener("click", () => running?.abort());
element("history").addEventListener("input", (event) => showPass(passes[event.target.value]));
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  const submits = event.key === "Enter" && (event.ctrlKey || event.metaKey);
  if (submits && model) element("form").requestSubmit();
});
open();
