// Telling the user of something that has happened.

import { h } from "./dom.js";

const spoken = h("div.unseen", { role: "status" });
const shown = h("div.toasts", { role: "status" });
document.body.append(spoken, shown);

/** Only to a screen reader. */
export function announce(words) {
  spoken.replaceChildren(h("p", null, words));
}

export function toast(words) {
  const note = h("p.toast", null, words);
  shown.replaceChildren(note);
  setTimeout(() => note.remove(), 3000 + 50 * words.length);
}
