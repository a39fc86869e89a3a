// Joins the parts: it holds the model and the turns, and answers the buttons and the keys.

import { Unreachable } from "./api.js";
import { checkServer, watchServer } from "./connection.js";
import { element } from "./dom.js";
import { currentTask, requestsFor, requireText, showTasks, textField } from "./form.js";
import { showSettings, suggestComparison } from "./settings.js";
import { restore, save } from "./storage.js";
import { Turn } from "./turn.js";

const NOT_KEPT = "The browser has no room to keep this text, so a reload would lose it.";

// A chat has all of its turns, and any other task its latest.
const turns = { chat: [], generate: [], infill: [], edit: [] };
let model;
let running; // the AbortController of the turn under way

function showError(message) {
  element("error").textContent = message;
  element("error").hidden = !message;
}

function keep() {
  const begun = Object.entries(turns).map(([task, all]) => [task, all.filter((x) => x.hasBegun)]);
  if (!save(Object.fromEntries(begun))) showError(NOT_KEPT);
}

function showFields() {
  showTasks(model);
  showSettings(model, currentTask());
}

function showTurns() {
  const focused = document.activeElement;
  const isChat = currentTask() === "chat";
  const nodes = turns[currentTask()].map(({ node }) => node);
  element("conversation").replaceChildren(...(isChat ? nodes : []));
  element("result").replaceChildren(...(isChat ? [] : nodes));
  const last = isChat && !running && turns.chat.at(-1);
  element("run").ariaDisabled = String(Boolean(running));
  element("stop").hidden = !running;
  element("go-on").hidden = !last?.isUnfinished;
  element("new").hidden = !last;
  if (focused.hidden) textField().focus({ preventScroll: true });
}

function useModel(entry) {
  model = entry;
  element("model").textContent = model.id;
  element("workspace").hidden = false;
  showFields();
  showTurns();
  textField().focus();
}

function messagesOf(chat) {
  return chat.flatMap((turn) => [
    { role: "user", content: turn.message },
    { role: "assistant", content: turn.answer },
  ]);
}

async function send() {
  requireText(model);
  if (currentTask() !== "chat") return write(requestsFor(model), []);
  const field = textField();
  const message = field.value;
  const requests = requestsFor(model, [...messagesOf(turns.chat), { role: "user", content: message }]);
  // The message stays in its field until the server has taken it.
  return write(requests, turns.chat, message, () => {
    if (field.value === message) field.value = "";
  });
}

/** The server continues an assistant's message that closes the conversation. */
async function goOn() {
  const requests = requestsFor(model, messagesOf(turns.chat));
  return write(requests, turns.chat.slice(0, -1), turns.chat.at(-1).message);
}

/** Runs a turn after the `earlier` ones. If it never begins, the page is left as it was. */
async function write(requests, earlier, message, onBegun) {
  const task = currentTask();
  const before = turns[task];
  const turn = Turn.waitingFor(requests, message);
  for (const each of earlier) each.dropReplay();
  turns[task] = [...earlier, turn];
  running = new AbortController();
  showTurns();
  (task === "chat" ? element("actions") : turn.node).scrollIntoView({ block: "nearest" });
  try {
    await turn.run(requests, running.signal, onBegun);
  } catch (error) {
    if (!running.signal.aborted) throw error;
  } finally {
    if (!turn.hasBegun) turns[task] = before;
    running = undefined;
    showTurns();
    keep();
  }
}

async function attempt(action) {
  if (running || !model) return;
  showError("");
  try {
    await action();
  } catch (error) {
    // While one of these lasts, the connection's notice tells of it.
    const mayPass = error instanceof Unreachable || [401, 503].includes(error.status);
    if (mayPass && !(await checkServer())) return;
    showError(error.message);
    (error.field ?? textField()).focus();
  }
}

function startAfresh() {
  turns.chat = [];
  showError("");
  showTurns();
  keep();
}

function onKey(event) {
  if (event.key === "Escape") running?.abort();
  if (event.key !== "Enter" || event.isComposing) return;
  const endsMessage = event.target.name === "message" && !event.shiftKey;
  if (!(endsMessage || event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  attempt(send);
}

for (const form of [element("form"), element("settings")]) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    attempt(send);
  });
}
element("stop").addEventListener("click", () => running?.abort());
element("go-on").addEventListener("click", () => attempt(goOn));
element("new").addEventListener("click", startAfresh);
element("compare").addEventListener("change", suggestComparison);
element("settings").addEventListener("change", showFields);
element("tasks").addEventListener("change", () => {
  showError("");
  showFields();
  showTurns();
});
element("workspace").addEventListener("change", keep);
document.addEventListener("keydown", onKey);
// A tab in the background may be discarded without a pagehide.
document.addEventListener("visibilitychange", keep);
addEventListener("pagehide", keep);

for (const [task, saved] of Object.entries(restore())) turns[task] = saved.map((x) => new Turn(x));
watchServer(useModel);
