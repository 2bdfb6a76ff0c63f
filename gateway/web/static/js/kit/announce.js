// Telling the user of something that has happened.

import { h } from "./dom.js";

const spoken = h("div.unseen", { role: "status" });
const shown = h("div.toasts", { role: "status" });
document.body.append(spoken, shown);

/** Only to a screen reader. */
export function announce(words) {
  const note = h("p", null, words);
  spoken.replaceChildren(note);
  setTimeout(() => note.remove(), 5000); // or a search of the page would find it
}

export function toast(words) {
  const note = h("p.toast", null, words);
  shown.replaceChildren(note);
  setTimeout(() => note.remove(), 3000 + 50 * words.length);
}
