// The sampler and its options, once, or twice for a comparison. The model's entry says which exist.

import { create, element, fromTemplate, labelOf, offer } from "./dom.js";

const ABOUT = {
  confidence: "Each pass settles what the model is surest of, anywhere in the text.",
  paper: "The sampler of the method’s authors, over so many steps.",
  unmask: "Starts from masks, and reveals some of them in each pass.",
  ddim: "Predicts the whole text in every pass, and masks less of it each time.",
  jacobi: "Guesses the next tokens in parallel, and keeps those that hold.",
  verified: "Speculative decoding: the left-to-right text, in fewer passes.",
  plain: "Left to right, with a pass for every token.",
  beam: "Beam search: left to right, keeping several texts.",
  jumps: "Inserts one token at a time, anywhere in the text.",
};
const SAMPLER_OPTIONS = ["order", "drafts", "steps", "threshold", "tolerance", "temperature"];

class Setting {
  #samplers = []; // those that suit the task
  #own;
  #wanted; // the name that was chosen, which comes back after a task that it does not suit

  constructor(fieldset) {
    fieldset.append(fromTemplate("setting"));
    this.fieldset = fieldset;
    this.fields = fieldset.elements;
    this.fields.sampler.addEventListener("change", ({ target }) => (this.#wanted = target.value));
  }

  get sampler() {
    return this.#samplers.find(({ name }) => name === this.fields.sampler.value);
  }

  /** Offers the samplers that suit the task, and the options of the chosen one. */
  show(model, task) {
    [this.#own] = model.samplers;
    this.#samplers = model.samplers.filter((each) => task !== "infill" || !each.left_to_right);
    this.#listSamplers();
    const { name, options } = this.sampler;
    this.fieldset.querySelector(".about").textContent = ABOUT[name] ?? "";
    for (const option of SAMPLER_OPTIONS) {
      offer(this.fields[option], option in options);
      if (option in options) showDefault(this.fields[option], options[option]);
    }
    // At 0, steps are only another limit on the length.
    if (!options.steps) offer(this.fields.steps, false);
    if (options.greedy) this.fields.temperature.placeholder = 0;
    if (task === "edit") offer(this.fields.temperature, false);
    offer(this.fields.max_tokens, task === "chat" || task === "generate");
    const length = Math.min(options.max_new_tokens ?? 0, model.max_output_tokens);
    this.fields.max_tokens.max = model.max_output_tokens;
    this.fields.max_tokens.placeholder = length || "auto";
  }

  /** Returns the request's fields: those that are visible, and not left to the model. */
  values() {
    const defaults = { ...this.sampler.options, sampler: this.#own.name };
    const values = {};
    for (const field of this.fields) {
      if (field.disabled || field.value === "") continue;
      if (field.type === "number") values[field.name] = field.valueAsNumber;
      else if (field.value !== defaults[field.name]) values[field.name] = field.value;
    }
    return values;
  }

  /** Returns a few words that tell it from the other setting. */
  describe() {
    const given = Object.entries(this.values()).filter(([name]) => name !== "sampler");
    const options = given.map(([name]) => inWords(this.fields[name]).toLowerCase());
    return [this.sampler.name, ...options].join(", ");
  }

  /** Becomes a contrast to `other`: left to right if the model can, or else another sampler. */
  contrastWith(other) {
    const others = this.#samplers.filter(({ name }) => name !== other.sampler.name);
    const chosen =
      others.find(({ name }) => name === "plain") ??
      others.find(({ options }) => "drafts" in options) ??
      this.#samplers.find(({ options }) => "drafts" in options || "order" in options) ??
      others[0] ??
      other.sampler;
    this.#wanted = chosen.name;
    for (const name of ["temperature", "max_tokens", "seed"]) {
      this.fields[name].value = other.fields[name].value;
    }
    this.fields.order.value = "left_to_right";
    this.fields.drafts.value = other.sampler.name === "plain" ? "auto" : "none";
  }

  #listSamplers() {
    const select = this.fields.sampler;
    const names = this.#samplers.map(({ name }) => name);
    this.#wanted ??= select.value;
    select.replaceChildren(...names.map((name) => create("option", { textContent: name })));
    select.value = names.includes(this.#wanted) ? this.#wanted : names[0];
    offer(select, names.length > 1);
  }
}

function inWords(field) {
  if (field.type === "number") return `${labelOf(field)} ${field.value}`;
  return field.selectedOptions[0].textContent;
}

/** A number's default is its placeholder. A word's is chosen, until another has been. */
function showDefault(field, value) {
  if (field.type === "number") {
    field.placeholder = value;
    return;
  }
  const isListed = [...field.options].some((option) => option.value === value);
  if (!isListed) field.append(create("option", { textContent: value }));
  if (field.selectedIndex < 0) field.value = value;
}

const settings = [new Setting(element("first")), new Setting(element("second"))];
for (const select of element("settings").querySelectorAll("select")) select.selectedIndex = -1;

export function showSettings(model, task) {
  const compares = element("compare").checked;
  for (const setting of settings) setting.show(model, task);
  element("first").querySelector("legend").hidden = !compares;
  element("second").hidden = !compares;
  element("second").disabled = !compares;
}

/** Fills the second setting in, unless something has been chosen in it. */
export function suggestComparison() {
  const [first, second] = settings;
  const isUntouched = Object.keys(second.values()).length === 0;
  if (isUntouched && element("compare").checked) second.contrastWith(first);
}

/** Returns the `values` of each setting that is in use, and in a comparison its `label`. */
export function chosenSettings() {
  if (!element("compare").checked) return [{ label: "", values: settings[0].values() }];
  return settings.map((setting, number) => ({
    label: `${"AB"[number]}: ${setting.describe()}`,
    values: setting.values(),
  }));
}
