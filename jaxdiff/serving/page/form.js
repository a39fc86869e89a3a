// The tasks that the model can do, their fields, and the requests that those make.

import { element, labelOf, offer } from "./dom.js";
import { chosenSettings } from "./settings.js";

const TASKS = {
  chat: { route: "generate", field: "message", verb: "Send", missing: "Type a message first." },
  generate: { route: "generate", field: "prompt", verb: "Write", missing: "Type a prompt first." },
  infill: { route: "infill", field: "draft", verb: "Fill", missing: "Type a draft first." },
  edit: { route: "edit", field: "text", verb: "Edit", missing: "Type a text to edit first." },
};

const fields = element("form").elements;

/** What was typed cannot be sent, and `field` is the one to mend. */
class BadInput extends Error {
  constructor(message, field) {
    super(message);
    this.field = field;
  }
}

export const currentTask = () => fields.task.value;

/** Returns the field for the task's text. */
export const textField = () => fields[TASKS[currentTask()].field];

export function showTasks(model) {
  // A chat model's prompt would only be a conversation of one turn.
  const chats = model.capabilities.includes("chat");
  const tasks = model.capabilities.filter((task) => !(chats && task === "generate"));
  for (const choice of fields.task) offer(choice, tasks.includes(choice.value));
  if (!tasks.includes(currentTask())) fields.task.value = chats ? "chat" : tasks[0];
  element("tasks").hidden = tasks.length === 1;

  const task = currentTask();
  for (const [name, { field }] of Object.entries(TASKS)) offer(fields[field], name === task);
  offer(fields.system, task === "chat");
  for (const name of ["source", "tokens"]) {
    offer(fields[name], task === "infill" && model.infill_needs.includes(name));
  }
  const promptLabel = model.takes_source ? "Prompt" : "The start of the text, or nothing";
  element("prompt-label").textContent = promptLabel;
  element("run").textContent = TASKS[task].verb;
}

/** Throws BadInput if a text is missing. Only a model without a source writes from nothing. */
export function requireText(model) {
  const task = currentTask();
  if (!fields.source.disabled && !fields.source.value.trim()) {
    throw new BadInput("Type the source first.", fields.source);
  }
  const mayBeEmpty = task === "generate" && !model.takes_source;
  if (!mayBeEmpty && !textField().value.trim()) throw new BadInput(TASKS[task].missing, textField());
}

/** Returns a request for each setting, or throws BadInput. `messages` are those of a chat. */
export function requestsFor(model, messages) {
  requireValidNumbers();
  const path = `v1/${TASKS[currentTask()].route}`;
  const input = currentTask() === "chat" ? withSystemPrompt(messages) : typedInput();
  return chosenSettings().map(({ label, values }) => {
    const body = { ...input, ...values };
    requireRoom(model, body);
    return { label, path, body };
  });
}

function withSystemPrompt(messages) {
  const content = fields.system.value;
  return { messages: content.trim() ? [{ role: "system", content }, ...messages] : messages };
}

function typedInput() {
  const input = { [textField().name]: textField().value };
  if (!fields.source.disabled) input.source = fields.source.value;
  if (!fields.tokens.disabled) input.tokens = fields.tokens.valueAsNumber;
  return input;
}

function requireValidNumbers() {
  const field = element("workspace").querySelector("input:invalid");
  if (field) throw new BadInput(`${labelOf(field)}: ${field.validationMessage}`, field);
}

/** The server may hang up on a larger body, and a browser then never sees its reason. */
function requireRoom(model, body) {
  const { size } = new Blob([JSON.stringify(body)]);
  if (size <= model.max_body_bytes) return;
  const [has, most] = [size, model.max_body_bytes].map((bytes) => bytes.toLocaleString("en"));
  throw new BadInput(`The request has ${has} bytes, and may have ${most}.`, textField());
}
