// The system prompt and the sampling options.

import { openDialog } from "../kit/dialog.js";
import { h } from "../kit/dom.js";
import { Remembered } from "../kit/store.js";
import { button, field, iconButton, numberField } from "../kit/widgets.js";

const SHARE = { min: 0, max: 1, step: "any" };
const PENALTY = { min: -2, max: 2, step: "any" };

// The ranges are the API's.
export const SAMPLING_FIELDS = {
  temperature: ["Temperature", { min: 0, max: 2, step: "any" }],
  max_tokens: ["Max tokens", {}],
  seed: ["Seed", { min: 0, max: Number.MAX_SAFE_INTEGER }],
  top_p: ["Top-p", SHARE],
  top_k: ["Top-k", { min: 0 }],
  min_p: ["Min-p", SHARE],
  repetition_penalty: ["Repetition penalty", { min: 0.01, max: 100, step: "any" }],
  presence_penalty: ["Presence penalty", PENALTY],
  frequency_penalty: ["Frequency penalty", PENALTY],
};

/** What a new chat starts with, and what a comparison uses. */
export const defaultSettings = new Remembered("settings", { system: "", sampling: {} });

function clear({ currentTarget }) {
  for (const input of currentTarget.form.querySelectorAll("input, textarea")) input.value = "";
}

function openSettings({ system, sampling }, scope, save) {
  const numbers = Object.entries(SAMPLING_FIELDS).map(([name, [label, range]]) =>
    numberField(label, name, { ...range, value: sampling[name], placeholder: "Default" }),
  );
  function submit({ system, ...given }) {
    const filled = Object.entries(given).filter(([, value]) => value !== "");
    save({ system, sampling: Object.fromEntries(filled.map(([name, value]) => [name, Number(value)])) });
  }
  return openDialog({
    title: "Settings",
    body: [
      h("p.muted", null, `${scope} An empty field leaves it to the model.`),
      field("System prompt", h("textarea", { name: "system", rows: 4, dir: "auto" }, system)),
      h("div.field-grid", null, numbers),
    ],
    action: "Save",
    submit,
    aside: button("Clear all", clear),
  });
}

/** It is marked while anything is set. Without `own`, it edits the defaults. */
export function settingsButton(own) {
  const { settings, scope, save } = own ?? {
    settings: defaultSettings.value,
    scope: "For new chats and comparisons.",
    save: (changed) => defaultSettings.set(changed),
  };
  const isSet = settings.system !== "" || Object.keys(settings.sampling).length > 0;
  const open = () => openSettings(settings, scope, save);
  return iconButton("sliders-horizontal", "Settings", open, { class: isSet && "marked" });
}
