// Modal dialogs. The browser's own element traps the focus, gives it back, and closes on Escape.

import { h, patch } from "./dom.js";
import { button, iconButton, notice } from "./widgets.js";

let opened = 0;

/**
 * `submit` is given the form's fields; if it throws, the dialog stays open and says why. Without it, the dialog only
 * informs. Resolves, once closed, to whether it was submitted.
 */
export function openDialog({ title, body, action, submit, danger = false, aside }) {
  const id = `dialog-${opened++}`;
  const trouble = h("div.dialog-trouble");
  const close = () => dialog.close();
  const confirm = button(action ?? "Done", null, { type: "submit", kind: danger ? "danger" : "primary" });

  async function onsubmit(event) {
    event.preventDefault();
    if (confirm.ariaBusy) return;
    confirm.ariaBusy = "true";
    patch(trouble);
    try {
      await submit?.(Object.fromEntries(new FormData(form)));
      dialog.close("submitted");
    } catch (error) {
      patch(trouble, notice({ detail: error.message }));
    } finally {
      confirm.ariaBusy = null;
    }
  }

  const form = h(
    "form",
    { onsubmit },
    h("h2", { id }, title),
    h("div.dialog-body", null, body),
    trouble,
    h("div.dialog-actions", null, aside, submit && button("Cancel", close), confirm),
    iconButton("x", "Close", close, { class: "dialog-close" }),
  );
  const dialog = h("dialog", { "aria-labelledby": id }, form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "submitted");
    };
  });
}

export function askFirst(title, words, action, submit) {
  return openDialog({ title, body: h("p", null, words), action, submit, danger: true });
}
