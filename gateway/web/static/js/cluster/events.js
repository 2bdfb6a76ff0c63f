// Joins, losses, failovers and changes, newest first.

import { h } from "../kit/dom.js";
import { clock, day } from "../kit/format.js";
import { sentence } from "../kit/widgets.js";
import { nothing, section } from "./parts.js";

function toneOf(kind) {
  if (/_(lost|failed)$/.test(kind)) return "bad";
  if (/failover|_draining$/.test(kind)) return "warn";
  return /_(joined|ready)$/.test(kind) && "good";
}

function entry({ time, kind, message }) {
  const when = day(time) === day(Date.now() / 1000) ? clock(time) : `${day(time)} ${clock(time)}`;
  const attributes = { class: toneOf(kind), "data-key": `${time} ${message}` };
  return h("li", attributes, h("time", null, when), h("span", null, sentence(message)));
}

export function eventSection({ events }) {
  const list = h("ol.card.events", { tabindex: 0, "aria-label": "Newest first" }, events.toReversed().map(entry));
  return section("Recent events", {}, events.length ? list : nothing("None since the controller started."));
}
