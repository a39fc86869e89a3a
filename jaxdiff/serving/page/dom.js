// Small helpers for the document. Any text goes in by textContent, and so stays text.

const COPIED_MILLISECONDS = 1500;

export const element = (id) => document.getElementById(id);

export function create(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

export function fromTemplate(name) {
  return element(`${name}-template`).content.cloneNode(true);
}

export const labelOf = (field) => field.closest("label").textContent.trim();

/** Shows or hides a field with its label. A hidden one is disabled, so it is never checked or sent. */
export function offer(field, isOffered) {
  field.disabled = !isOffered;
  field.closest("label").hidden = !isOffered;
}

/** Runs `change`, and keeps the buttons in view if a growing conversation would push them out. */
export function followingTheEnd(change) {
  const isBelow = () => element("actions").getBoundingClientRect().top > innerHeight;
  const wasBelow = isBelow();
  change();
  if (!wasBelow && isBelow()) element("actions").scrollIntoView({ block: "nearest" });
}

/** Makes the button copy the text of `source`. */
export function copyOnClick(button, source) {
  button.addEventListener("click", async () => {
    button.textContent = (await copy(source)) ? "Copied" : "Press Ctrl+C";
    setTimeout(() => (button.textContent = "Copy"), COPIED_MILLISECONDS);
  });
}

async function copy(source) {
  try {
    await navigator.clipboard.writeText(source.textContent);
    return true;
  } catch {
    // A page that came from another machine over plain HTTP has no navigator.clipboard.
    getSelection().selectAllChildren(source);
    return document.execCommand("copy");
  }
}
