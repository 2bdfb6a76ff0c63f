// Throughput, first-token time and the queue.

import { h } from "../kit/dom.js";
import { clock, compact, count, duration, rate } from "../kit/format.js";
import { Store } from "../kit/store.js";
import { chart } from "./chart.js";
import { HISTORY_SECONDS } from "./feed.js";
import { section } from "./parts.js";

const SPANS = [60, 300, HISTORY_SECONDS];
const AVERAGED_SAMPLES = 5;

/** How many seconds are charted, and where across them the pointer is. */
export const lookingAt = new Store({ seconds: SPANS[0], share: null });

const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const figure = (value, unit, series) => h("span.figure", { class: series }, h("strong", null, value), ` ${unit}`);

// `figures` is given the samples up to the moment in question, and whether the user points at that.
const CHARTS = [
  {
    title: "Throughput",
    series: [{ field: "completion_tokens_per_s" }],
    least: 10,
    format: compact,
    figures(samples, isPointed) {
      const recent = samples.slice(isPointed ? -1 : -AVERAGED_SAMPLES);
      return figure(rate(mean(recent.map((sample) => sample.completion_tokens_per_s))), "tokens/s");
    },
  },
  {
    title: "Time to first token",
    series: [{ field: "first_token_s", dots: true }],
    least: 0.1,
    format: (seconds) => (seconds ? duration(seconds) : "0"),
    figures(samples) {
      const last = samples.findLast((sample) => sample.first_token_s !== null);
      return last ? figure(duration(last.first_token_s), "latest") : figure("–", "no requests");
    },
  },
  {
    title: "Queue",
    series: [{ field: "running" }, { field: "queued" }],
    least: 2,
    format: compact,
    figures(samples) {
      const { queued, running } = samples.at(-1);
      return [figure(count(queued), "waiting", "series-1"), figure(count(running), "running", "series-0")];
    },
  },
];

function spanSwitch() {
  function choice(seconds) {
    const onclick = () => lookingAt.set({ seconds, share: null });
    const attributes = { type: "button", "aria-pressed": String(seconds === lookingAt.value.seconds), onclick };
    return h("button", attributes, `${seconds / 60} min`);
  }
  return h("div.segmented", { role: "group", "aria-label": "Time shown" }, SPANS.map(choice));
}

export function trafficSection(history) {
  const { seconds, share } = lookingAt.value;
  const start = history.at(-1)?.time - seconds;
  const samples = history.filter(({ time }) => time >= start);
  const pointed = share !== null && samples.find(({ time }) => time >= start + share * seconds - 0.5);
  const known = pointed ? samples.slice(0, samples.indexOf(pointed) + 1) : samples;
  const onPoint = (share) => lookingAt.set({ seconds, share });

  function card({ title, figures, ...drawing }) {
    const description = `${title} in the last ${seconds} seconds`;
    return h(
      "div.card",
      null,
      h("div.card-head", null, h("h3.muted", null, title), pointed && h("small", null, clock(pointed.time))),
      h("p.figures", null, known.length ? figures(known, Boolean(pointed)) : figure("–", "")),
      chart({ ...drawing, samples, seconds, description, pointed, onPoint }),
    );
  }

  return section("Traffic", { tools: spanSwitch() }, h("div.cards.charts", null, CHARTS.map(card)));
}
