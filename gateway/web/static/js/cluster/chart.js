// A small chart of the last minutes. It is drawn in percentages, and so fits any width.

import { h, svg } from "../kit/dom.js";

const LONGEST_GAP_SECONDS = 3; // a longer one means that the controller was away

function roundedUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value);
}

/** Runs of points without a gap in them. */
function stretches(samples, field) {
  const runs = [];
  for (const sample of samples.filter((each) => each[field] !== null)) {
    if (sample.time - runs.at(-1)?.at(-1).time <= LONGEST_GAP_SECONDS) runs.at(-1).push(sample);
    else runs.push([sample]);
  }
  return runs;
}

/**
 * Each of `series` is `{field, label, dots}`. `least` is the lowest that the axis goes up to. `pointed` is the sample
 * under the pointer, and `onPoint` is told its share of the width, or null.
 */
export function chart({ samples, seconds, series, least, format, description, pointed, onPoint }) {
  const end = samples.at(-1)?.time ?? 0;
  const top = roundedUp(Math.max(least, ...series.flatMap(({ field }) => samples.map((sample) => sample[field]))));
  const x = ({ time }) => (100 - (100 * (end - time)) / seconds).toFixed(2);

  function shapes({ field, dots }, index) {
    const point = (sample) => `${x(sample)},${(100 - (100 * sample[field]) / top).toFixed(2)}`;
    const runs = stretches(samples, field);
    const path = (kind, pieces) => svg("path", { class: `${kind} series-${index}`, d: pieces.join("") });
    if (dots) return path("dots", runs.flat().map((sample) => `M${point(sample)}h0`));
    return [
      path("area", runs.map((run) => `M${x(run[0])},100L${run.map(point).join("L")}V100Z`)),
      path("line", runs.map((run) => `M${run.map(point).join("L")}`)),
    ];
  }

  function onpointermove({ clientX, currentTarget }) {
    const { left, width } = currentTarget.getBoundingClientRect();
    onPoint((clientX - left) / width);
  }

  const frame = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": description };
  return h(
    "div.chart",
    null,
    h("div.chart-scale", { "aria-hidden": "true" }, [top, top / 2, 0].map((value) => h("span", null, format(value)))),
    svg(
      "svg",
      { ...frame, onpointermove, onpointerleave: () => onPoint(null) },
      svg("path", { class: "grid", d: "M0,0H100M0,50H100M0,100H100" }),
      series.map(shapes),
      pointed && svg("path", { class: "cursor", d: `M${x(pointed)},0V100` }),
    ),
    h("div.chart-times", { "aria-hidden": "true" }, h("span", null, `${seconds / 60} min ago`), h("span", null, "now")),
  );
}
