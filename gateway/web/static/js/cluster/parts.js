// What the sections of the cluster page are made of.

import { h } from "../kit/dom.js";
import { badge } from "../kit/widgets.js";

const TONES = {
  good: ["ready", "active"],
  busy: ["loading", "fetching", "updating"],
  warn: ["draining", "waiting"],
  bad: ["lost", "failed"],
};

export function stateBadge(state) {
  return badge(state, Object.keys(TONES).find((tone) => TONES[tone].includes(state)));
}

export function section(title, { note, tools }, ...content) {
  const head = [h("h2", null, title), note && h("span.muted", null, note), h("div.section-tools", null, tools)];
  return h("section.section", { "aria-label": title, "data-key": title }, h("div.section-head", null, head), content);
}

/**
 * Each row is `[key, ...cells]`. A heading that starts with `#` is over numbers. A narrow window stacks a row's cells,
 * each with its heading.
 */
export function table(headings, rows) {
  const columns = headings.map((text) => ({ label: text.replace(/^#/, ""), kind: text[0] === "#" && "number" }));
  const head = columns.map(({ label, kind }) => h("th", { class: kind }, label || h("span.unseen", null, "Actions")));
  const cell = (content, index) => h("td", { class: columns[index].kind, "data-label": columns[index].label }, content);
  const body = rows.map(([key, ...cells]) => h("tr", { "data-key": key }, cells.map(cell)));
  return h("table.rows", null, h("thead", null, h("tr", null, head)), h("tbody", null, body));
}

export function named(name, ...details) {
  return [h("strong", null, name), details.map((detail) => detail && h("small", null, detail))];
}

export const nothing = (...words) => h("p.card.nothing", null, words);

/** A form's fields as a request's body: empty ones are left out, and each of `lists` is split at its commas. */
export function filledIn(fields, lists) {
  const split = (text) => text.split(",").map((item) => item.trim()).filter(Boolean);
  const given = Object.entries(fields).filter(([, value]) => value.trim());
  return Object.fromEntries(given.map(([name, value]) => [name, lists.includes(name) ? split(value) : value.trim()]));
}
