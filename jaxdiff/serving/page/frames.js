// Turns a stream's events into frames: the text after each pass, and the pass that wrote each piece.
// An event says only what is new, so each character inherits its pass from the frame before.

import { align } from "./alignment.js";

const GIVEN = 0; // the pass of what was there before the first

/** Returns the frames that a request's events make. Each has `passes`, `seconds` and `pieces`. */
export async function* framesOf(events, isEdit) {
  let sent = [];
  let pieces = [];
  for await (const event of events) {
    const [head, tail] = event.kept;
    sent = [...sent.slice(0, head), ...event.pieces, ...sent.slice(sent.length - tail)];
    // An edit's event has all of its additions so far, and any other only those of its pass.
    pieces = isEdit
      ? dated(sent, ["added"], ofKinds(pieces, ["added"]), event.passes)
      : dated(sent, ["old", "rejected"], ofKinds(pieces, ["old", "new"]), event.passes);
    if (event.finish_reason && !isEdit) {
      // The final text keeps what was typed even where no token spells it.
      const whole = [{ text: event.text, kind: "old" }];
      pieces = dated(whole, ["old"], ofKinds(pieces, ["old", "new"]), GIVEN);
    }
    yield { passes: event.passes, seconds: event.seconds, ending: event.finish_reason, pieces };
  }
}

/** Returns the text from which a conversation goes on, which ends at the first mask. */
export function textOf({ pieces }) {
  const firstMask = pieces.findIndex(({ kind }) => kind === "mask");
  const written = pieces.slice(0, firstMask < 0 ? pieces.length : firstMask);
  return written.map(({ text, kind }) => (kind === "rejected" ? "" : text)).join("");
}

function ofKinds(pieces, kinds) {
  return pieces.filter(({ kind }) => kinds.includes(kind));
}

function charactersOf(pieces) {
  return pieces.flatMap(({ text }) => [...text]);
}

/** Returns the pieces, split by pass. Those of the `inheriting` kinds are looked up in `earlier`. */
function dated(pieces, inheriting, earlier, pass) {
  const earlierPasses = earlier.flatMap((piece) => [...piece.text].map(() => piece.pass));
  const places = align(charactersOf(earlier), charactersOf(ofKinds(pieces, inheriting))).values();
  const split = [];
  for (const { text, kind } of pieces) {
    if (!inheriting.includes(kind)) {
      split.push({ text, kind, pass: kind === "new" ? pass : GIVEN });
      continue;
    }
    for (const character of text) {
      const own = earlierPasses[places.next().value] ?? pass;
      const last = split.at(-1);
      if (last?.kind === kind && last.pass === own) last.text += character;
      else split.push({ text: character, kind, pass: own });
    }
  }
  return split;
}
