// The server's HTTP API. The key lives in this module's memory, and nowhere else.

let key = "";

/** The server could not be reached, or went away in the middle of a reply. */
export class Unreachable extends Error {}

/** The server said no, and why. */
export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function useKey(typed) {
  // A header takes a byte for each character.
  key = String.fromCharCode(...new TextEncoder().encode(typed.trim()));
}

export const hasKey = () => key !== "";

function unreachable() {
  throw new Unreachable("The connection to the server broke. Try again.");
}

async function call(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers }).catch(unreachable);
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  if (body.error?.message) throw new Refusal(body.error.message, response.status);
  // Only a proxy answers in another shape.
  if (response.status >= 500) unreachable();
  throw new Refusal(`The request was refused with the status ${response.status}.`, response.status);
}

export async function get(path, signal) {
  const response = await call(path, { signal });
  return response.json().catch(unreachable);
}

/** Yields the request's event for each pass. */
export async function* stream({ path, body }, signal) {
  const json = JSON.stringify({ ...body, stream: true });
  const response = await call(path, { method: "POST", body: json, signal });
  for await (const line of linesOf(response)) {
    if (line === "data: [DONE]") return;
    const event = JSON.parse(line.slice("data: ".length));
    if (event.error) throw new Refusal(event.error.message);
    yield event;
  }
  unreachable();
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const part = await reader.read().catch(unreachable);
    if (part.done) return;
    const lines = (unfinished + part.value).split("\n\n");
    unfinished = lines.pop();
    yield* lines;
  }
}
