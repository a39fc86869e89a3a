// Finds the characters that two nearly equal texts share.

const MOST_CELLS = 1_000_000; // of the table. A larger difference counts as all new.

/** Returns, for each item of `after`, its place in `before`, or -1 if it is not from there. */
export function align(before, after) {
  const most = Math.min(before.length, after.length);
  let head = 0;
  while (head < most && before[head] === after[head]) head++;
  let tail = 0;
  while (head + tail < most && before.at(-1 - tail) === after.at(-1 - tail)) tail++;

  const middle = (items) => items.slice(head, items.length - tail);
  const between = commonSubsequence(middle(before), middle(after));
  return after.map((_, place) => {
    if (place < head) return place;
    if (place >= after.length - tail) return place + before.length - after.length;
    const found = between[place - head];
    return found < 0 ? -1 : head + found;
  });
}

function commonSubsequence(before, after) {
  const places = after.map(() => -1);
  if (before.length * after.length > MOST_CELLS) return places;
  // longest[i][j] is the length of the longest one in before[i:] and after[j:].
  const longest = Array.from({ length: before.length + 1 }, () => new Uint16Array(after.length + 1));
  for (let i = before.length - 1; i >= 0; i--) {
    for (let j = after.length - 1; j >= 0; j--) {
      const withBoth = before[i] === after[j] ? longest[i + 1][j + 1] + 1 : 0;
      longest[i][j] = Math.max(withBoth, longest[i + 1][j], longest[i][j + 1]);
    }
  }
  for (let i = 0, j = 0; i < before.length && j < after.length; ) {
    if (before[i] === after[j]) places[j++] = i++;
    else if (longest[i + 1][j] >= longest[i][j + 1]) i++;
    else j++;
  }
  return places;
}
