// Keeps the fields and the results for the tab, so that a reload loses nothing. The key is not kept.

import { element } from "./dom.js";

const NAME = "jaxdiff";

function namedFields() {
  const fields = [...element("workspace").querySelectorAll("[name]")];
  return fields.map((field) => {
    const group = field.closest("fieldset, form").id;
    return [`${group}.${field.type === "radio" ? field.value : field.name}`, field];
  });
}

const propertyOf = (field) => (["radio", "checkbox"].includes(field.type) ? "checked" : "value");

/** Returns whether it could be kept. A browser gives a tab about 5 MB, or may give it nothing. */
export function save(turns) {
  const values = namedFields().map(([name, field]) => [name, field[propertyOf(field)]]);
  try {
    sessionStorage.setItem(NAME, JSON.stringify({ fields: Object.fromEntries(values), turns }));
    return true;
  } catch {
    return false;
  }
}

/** Fills the fields in, and returns the turns that were saved. */
export function restore() {
  const { fields = {}, turns = {} } = saved();
  for (const [name, field] of namedFields()) {
    if (!(name in fields)) continue;
    // The samplers are not listed until the server has answered.
    if (field.name === "sampler") field.append(new Option(fields[name]));
    field[propertyOf(field)] = fields[name];
  }
  return turns;
}

function saved() {
  try {
    return JSON.parse(sessionStorage.getItem(NAME)) ?? {};
  } catch {
    return {};
  }
}
