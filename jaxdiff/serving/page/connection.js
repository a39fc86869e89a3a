// Watches whether the server is there, is warm and takes our key, and says so when it is not.

import { get, hasKey, Refusal, useKey } from "./api.js";
import { element } from "./dom.js";

const MILLISECONDS = { whenWell: 5000, whenUnwell: 1000, forAReply: 20000 };
const NOTICES = {
  ready: "",
  locked: "This server needs its API key, which is the value of JAXDIFF_API_KEY.",
  refused: "The server did not accept that API key.",
  warming: "The server is warming up. You can type now, and send once this notice has gone.",
  unreachable: "The server cannot be reached. This page will reconnect when it is back.",
};

let onModel;
let known = ""; // the model's entry, as JSON
let timer;
let checks = 0;

/** Calls back with the model's entry in /v1/models, at first and whenever it changes. */
export function watchServer(callback) {
  onModel = callback;
  element("login").addEventListener("submit", (event) => {
    event.preventDefault();
    useKey(element("key").value);
    checkServer();
  });
  checkServer();
}

/** Returns whether the server is ready now. It looks again after a while. */
export async function checkServer() {
  clearTimeout(timer);
  const number = ++checks;
  const { state, model } = await ask();
  const isReady = state === "ready";
  if (number !== checks) return isReady; // A later check has begun, perhaps with another key.
  show(state, model);
  timer = setTimeout(checkServer, isReady ? MILLISECONDS.whenWell : MILLISECONDS.whenUnwell);
  return isReady;
}

async function ask() {
  const signal = AbortSignal.timeout(MILLISECONDS.forAReply);
  let model;
  try {
    // The model is listed during the warm-up too, so one can type in the meantime.
    [model] = (await get("v1/models", signal)).data;
    await get("health", signal);
    return { state: "ready", model };
  } catch (error) {
    const status = error instanceof Refusal && error.status;
    if (status === 401) return { state: hasKey() ? "refused" : "locked" };
    return { state: status === 503 ? "warming" : "unreachable", model };
  }
}

function show(state, model) {
  const notice = element("notice");
  // A screen reader would read it out at every check.
  if (notice.textContent !== NOTICES[state]) notice.textContent = NOTICES[state];
  const login = element("login");
  if ((state === "locked" || state === "refused") && login.hidden) {
    login.hidden = false;
    element("key").focus();
  }
  if (!model) return;
  login.hidden = true;
  const entry = JSON.stringify(model);
  if (entry !== known) onModel(model);
  known = entry;
}
