// One input and its results, of which a comparison has two. It sends the requests and shows them.

import { stream } from "./api.js";
import { followingTheEnd, fromTemplate } from "./dom.js";
import { framesOf, textOf } from "./frames.js";
import { Output } from "./output.js";
import { attachPlayer } from "./player.js";
import { snippetsFor } from "./snippets.js";

const UNFINISHED = ["length", "stopped", "broken"];
const WAITING = "Waiting. A sampler compiles at its first use.";

export class Turn {
  #outputs;
  #drawing; // the animation frame that was asked for

  /** Each of the `results` has a `label`, and its `frames` so far. A chat's turn has a `message`. */
  constructor({ message = "", results }) {
    this.message = message;
    this.results = results;
    this.node = fromTemplate("turn").firstElementChild;
    Object.assign(this.#part("message"), { textContent: message, hidden: !message });
    this.#outputs = results.map(({ label }) => new Output(label));
    this.#part("outputs").append(...this.#outputs.map(({ node }) => node));
    this.#show(Infinity);
  }

  static waitingFor(requests, message) {
    return new Turn({ message, results: requests.map(({ label }) => ({ label, frames: [] })) });
  }

  get hasBegun() {
    return this.results[0].frames.length > 0;
  }

  /** The first result's text, from which a conversation goes on. */
  get answer() {
    return textOf(this.results[0].frames.at(-1));
  }

  get isUnfinished() {
    return UNFINISHED.includes(this.results[0].frames.at(-1)?.ending);
  }

  /** Sends the requests one after the other, so that neither slows the other down. */
  async run(requests, signal, onBegun) {
    // Or a screen reader would read out every pass.
    this.node.ariaBusy = "true";
    this.#show(Infinity);
    try {
      for (const [number, request] of requests.entries()) {
        const { frames } = this.results[number];
        for await (const frame of framesOf(stream(request, signal), request.path === "v1/edit")) {
          if (!this.hasBegun) onBegun?.();
          // A long edit has an event for each of its windows, and a replay needs one a pass.
          if (frames.at(-1)?.passes === frame.passes) frames.pop();
          frames.push(frame);
          this.#drawSoon();
        }
      }
    } finally {
      followingTheEnd(() => this.#finish(requests, signal.aborted ? "stopped" : "broken"));
    }
  }

  /** Keeps only the last frames, so that a long conversation stays small. */
  dropReplay() {
    this.results = this.toJSON().results;
    this.#part("player")?.remove();
    this.#part("code")?.remove();
    this.#show(Infinity);
  }

  toJSON() {
    const results = this.results.map(({ label, frames }) => ({
      label,
      frames: frames.slice(-1).map((frame) => ({ ...frame, ending: frame.ending ?? "stopped" })),
    }));
    return { message: this.message, results };
  }

  get #lastPass() {
    return Math.max(...this.results.map(({ frames }) => frames.at(-1)?.passes ?? 0));
  }

  #part(name) {
    return this.node.querySelector(`.${name}`);
  }

  /** Passes may come faster than the screen can show them. */
  #drawSoon() {
    this.#drawing ??= requestAnimationFrame(() => {
      this.#drawing = undefined;
      followingTheEnd(() => this.#show(Infinity));
    });
  }

  #finish(requests, ending) {
    cancelAnimationFrame(this.#drawing);
    for (const { frames } of this.results) {
      if (frames.length) frames.at(-1).ending ??= ending;
    }
    this.node.ariaBusy = "false";
    this.#show(Infinity);
    const last = this.#lastPass;
    if (last) attachPlayer(this.#part("player"), last, (pass) => this.#replay(pass));
    this.#part("code").append(...requests.flatMap(snippetsFor));
    this.#part("code").hidden = false;
  }

  #replay(pass) {
    // A shorter text would move the slider from under the pointer.
    const outputs = this.#part("outputs");
    outputs.style.minHeight = `${outputs.offsetHeight}px`;
    this.#show(pass);
  }

  /** Shows every result after the same pass, and on the same scale of colours. */
  #show(pass) {
    this.node.style.setProperty("--last", Math.max(this.#lastPass, 1));
    const absent = this.node.ariaBusy === "true" ? WAITING : "Not written";
    for (const [number, { frames }] of this.results.entries()) {
      const frame = frames.findLast(({ passes }) => passes <= pass) ?? frames[0];
      this.#outputs[number].show(frame, frame ? undefined : absent);
    }
  }
}
