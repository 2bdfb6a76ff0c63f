// Making and revoking a key.

import { apiKey } from "../api.js";
import { askFirst, openDialog } from "../kit/dialog.js";
import { h } from "../kit/dom.js";
import { field, notice, numberField, snippet } from "../kit/widgets.js";
import { change } from "./feed.js";
import { filledIn } from "./parts.js";

const FIRST_KEY = "The API needs no key now. Once it has one, every caller needs one, also on this machine.";

function showSecret({ name, key }) {
  const use = h("input", { type: "checkbox", checked: !apiKey.value });
  const shown = openDialog({
    title: `The key ${name}`,
    body: [
      h("p", null, "Copy it now. Muster keeps only its hash, and cannot show it again."),
      snippet("Copy the key", key),
      h("label.check", null, use, "Chat with it in this browser"),
    ],
  });
  shown.then(() => use.checked && apiKey.set(key));
}

export function openKeyCreation(isFirst) {
  async function submit({ days, ...fields }) {
    const expiry = days ? { expires_in: days * 86_400 } : {};
    const made = await change("POST", "keys", { ...filledIn(fields, ["models"]), ...expiry });
    closed.then(() => showSecret(made)); // even if it was closed while the key was being made
  }
  const limit = (label, name) => numberField(label, name, { placeholder: "No limit" });
  const closed = openDialog({
    title: "Create a key",
    body: [
      isFirst && notice({ detail: FIRST_KEY, tone: "warn" }),
      field("Name", h("input", { name: "name", required: true, maxlength: 200, autocomplete: "off" })),
      field("Models", h("input", { name: "models", placeholder: "All" }), "Names, with commas between."),
      h(
        "div.field-grid.halves",
        null,
        limit("Requests a minute", "requests_per_minute"),
        limit("Tokens a minute", "tokens_per_minute"),
        limit("Requests at once", "concurrency"),
        numberField("Days until it expires", "days", { placeholder: "Never", max: 36_500 }),
      ),
    ],
    action: "Create",
    submit,
  });
}

export function confirmRevocation({ id, name }) {
  const words = "Its open requests end, and it never works again.";
  askFirst(`Revoke ${name}?`, words, "Revoke", () => change("DELETE", `keys/${encodeURIComponent(id)}`));
}
