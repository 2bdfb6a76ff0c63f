import { h, patch } from "./kit/dom.js";
import { Remembered } from "./kit/store.js";
import { iconButton } from "./kit/widgets.js";

const THEMES = [
  ["light", "sun", "Light theme"],
  ["dark", "moon", "Dark theme"],
  ["system", "monitor", "The system's theme"],
];

export function themeSwitch() {
  const theme = new Remembered("theme", "system");
  const element = h("div.segmented", { role: "group", "aria-label": "Theme" });
  const choice = ([name, symbol, label]) =>
    iconButton(symbol, label, () => theme.set(name), { "aria-pressed": String(name === theme.value) });
  theme.watch(() => {
    document.documentElement.dataset.theme = theme.value;
    patch(element, THEMES.map(choice));
  });
  theme.notify();
  return element;
}
