// Shows one text as it stood after a pass, with its figures.

import { copyOnClick, create, fromTemplate } from "./dom.js";

const REMARKS = {
  length: "cut at the limit on its length",
  steps: "out of steps",
  stopped: "stopped",
  broken: "cut off",
};

export class Output {
  constructor(label) {
    this.node = fromTemplate("output").firstElementChild;
    this.text = this.node.querySelector(".text");
    this.figures = this.node.querySelector(".figures");
    Object.assign(this.node.querySelector("h2"), { textContent: label, hidden: !label });
    copyOnClick(this.node.querySelector(".copy"), this.text);
  }

  /** Without a frame, it shows only the remark. */
  show(frame, remark = REMARKS[frame.ending]) {
    const pieces = document.createDocumentFragment();
    for (const piece of frame?.pieces ?? []) pieces.append(...nodesFor(piece));
    this.text.replaceChildren(pieces);
    this.node.style.setProperty("--taken", frame?.passes ?? 0);
    if (!frame) {
      this.figures.textContent = remark;
      return;
    }
    const passes = `${frame.passes} ${frame.passes === 1 ? "pass" : "passes"}`;
    const rest = ` · ${frame.seconds.toFixed(2)} s${remark ? ` · ${remark}` : ""}`;
    this.figures.replaceChildren(create("b", { textContent: passes }), rest);
  }
}

function nodesFor({ text, kind, pass }) {
  if (kind === "mask" || kind === "rejected") {
    // The style sheet draws these, so that neither a selection nor Copy takes them.
    const node = create(kind === "mask" ? "span" : "del", { className: kind });
    node.dataset.text = text;
    return [node];
  }
  const words = text.trimStart();
  if (!pass || !words) return [text];
  const node = create("mark", { textContent: words, className: kind, title: `Pass ${pass}` });
  node.style.setProperty("--pass", pass);
  // A token's first space stays plain, and so parts one pass's words from another's.
  return [text.slice(0, -words.length), node];
}
