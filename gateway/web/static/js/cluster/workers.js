// A card for each worker, and for each machine that takes whatever models it is given.

import { joinCommand } from "../joining.js";
import { askFirst } from "../kit/dialog.js";
import { h } from "../kit/dom.js";
import { compact, count, rate, size } from "../kit/format.js";
import { button, icon, meter, sentence } from "../kit/widgets.js";
import { change } from "./feed.js";
import { section, stateBadge } from "./parts.js";

const DRAINING = "It takes no more requests, and leaves once its replies have moved to other workers or ended.";
const JOINING =
  "Run this on a machine that has Muster installed. It then takes the models that you add here; " +
  "with `--model-path MODEL` it serves that one instead.";

const line = (symbol, label, words) => words && h("p.trait", { title: label }, icon(symbol), h("span", null, words));
const pair = (label, words) => h("div.pair", null, h("span.muted", null, label), h("span", null, words));
const gauge = (label, words, share) => h("div.gauge", null, pair(label, words), meter(label, share));
const speed = (label, value) => pair(label, value ? `${rate(value)} tokens/s` : "–");

function card({ name, state, address }, afterwards, ...content) {
  const drain = () => change("POST", `workers/${encodeURIComponent(name)}/drain`);
  const ask = () => askFirst(`Drain ${name}?`, `${DRAINING} ${afterwards}`, "Drain", drain);
  const canDrain = state === "ready" || state === "loading";
  return h(
    "article.card.worker",
    { class: state, "aria-label": name, "data-key": name },
    h("div.card-head", null, h("h3", null, name), stateBadge(state)),
    content,
    h(
      "div.card-foot",
      null,
      h("small", null, address),
      canDrain && button("Drain", ask, { kind: "small", "aria-label": `Drain ${name}` }),
    ),
  );
}

function activity(worker) {
  const { state, running, limit, used_tokens: used, max_total_tokens: room } = worker;
  if (state === "loading") return h("p.muted", null, "Loading its model.");
  if (state === "lost") {
    const silence = `Last heard from ${count(worker.last_heartbeat_s)} s ago. It rejoins by itself if it comes back.`;
    return h("p.muted", null, silence);
  }
  return [
    gauge("Load", `${count(running)} of ${count(limit)} running`, running / limit),
    room ? gauge("Cache", `${compact(used)} of ${compact(room)} tokens`, used / room) : pair("Cache", "–"),
    h("div", null, speed("Decode", worker.decode_tokens_per_s), speed("Prefill", worker.prefill_tokens_per_s)),
  ];
}

function workerCard(worker) {
  const afterwards = worker.machine
    ? "The controller then places its model anew; to stop that, remove the model or drain its machine."
    : "To bring it back, start it again on its machine.";
  const traits = [
    line("box", "Models", worker.models.join(", ")),
    line("zap", "Backend", [worker.backend, worker.precision].filter(Boolean).join(" · ")),
    line("cpu", "Device", worker.device),
  ];
  return card(worker, afterwards, h("div.traits", null, traits), activity(worker));
}

function machineCard(machine) {
  const devices = machine.devices.map(({ name, memory, memory_reserved: reserved }) => [
    line("cpu", "Device", name),
    gauge("Memory set aside", `${size(reserved)} of ${size(memory)}`, reserved / memory),
  ]);
  return card(machine, "Its models are placed on other machines, where there is room.", devices);
}

const joining = (title) => h("div.card.joining", null, title, h("p", null, sentence(JOINING)), joinCommand());

export function workerSections({ workers, machines }) {
  const ready = workers.filter(({ state }) => state === "ready").length;
  const note = `${ready} of ${workers.length} ready`;
  return [
    workers.length > 0 && section("Workers", { note }, h("div.cards", null, workers.map(workerCard))),
    machines.length > 0 && section("Free machines", {}, h("div.cards", null, machines.map(machineCard))),
  ];
}

export const noWorkersSection = () => section("Workers", {}, joining(h("h3", null, "No workers yet")));
export const joiningSection = () => section("Add a machine", {}, joining());
