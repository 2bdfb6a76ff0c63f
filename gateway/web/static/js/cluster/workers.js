// A card for each worker and each machine.

import { joinCommand } from "../joining.js";
import { h } from "../kit/dom.js";
import { compact, count, rate, size } from "../kit/format.js";
import { button, icon, meter, sentence } from "../kit/widgets.js";
import { drainButton, invite, machineButtons } from "./machine-actions.js";
import { layerRange, named, section, stateBadge, table } from "./parts.js";

const JOINING =
  "Run this on a machine that has Muster installed. It then takes the models that you add here; " +
  "with `--model-path MODEL` it serves that one instead.";

const line = (symbol, label, words) => words && h("p.trait", { title: label }, icon(symbol), h("span", null, words));
const pair = (label, words) => h("div.pair", null, h("span.muted", null, label), h("span", null, words));
const gauge = (label, words, share) => h("div.gauge", null, pair(label, words), meter(label, share));
const speed = (label, value) => pair(label, value ? `${rate(value)} tokens/s` : "–");
const memoryInUse = ({ memory_used: bytes }) => bytes > 0 && pair("Memory in use", size(bytes));
const whyPaused = (machine) => machine?.paused && line("pause", "Paused", `Paused ${machine.paused}`);

function card({ name, state, address }, buttons, ...content) {
  return h(
    "article.card.worker",
    { class: state, "aria-label": name, "data-key": name },
    h("div.card-head", null, h("h3", null, name), stateBadge(state)),
    content,
    h("div.card-foot", null, h("small", null, address), buttons),
  );
}

function activity(worker) {
  const { state, running, limit, used_tokens: used, max_total_tokens: room } = worker;
  if (state === "loading") return h("p.muted", null, "Loading its model.");
  if (state === "paused") return null;
  if (state === "lost") {
    const silence = `Last heard from ${count(worker.last_heartbeat_s)} s ago. It rejoins by itself if it comes back.`;
    return h("p.muted", null, silence);
  }
  return [
    gauge("Load", `${count(running)} of ${count(limit)} running`, running / limit),
    room ? gauge("Cache", `${compact(used)} of ${compact(room)} tokens`, used / room) : pair("Cache", "–"),
    h(
      "div",
      null,
      speed("Decode", worker.decode_tokens_per_s),
      speed("Prefill", worker.prefill_tokens_per_s),
      memoryInUse(worker),
    ),
  ];
}

/** `machine` is given if the worker is all that its machine runs, and so stands for it. */
function workerCard(worker, machine) {
  const afterwards = worker.machine
    ? "The controller then places its model anew; to stop that, remove the model or drain its machine."
    : "To bring it back, start it again on its machine.";
  const fallback = worker.fallback && ["A slower backend: ", sentence(worker.fallback)];
  const traits = [
    line("box", "Models", worker.models.join(", ")),
    line("zap", "Backend", [worker.backend, worker.precision].filter(Boolean).join(" · ")),
    line("cpu", "Device", worker.device),
    fallback && h("div.fallback", null, line("info", "Fallback", fallback)),
    whyPaused(machine),
  ];
  const canDrain = worker.state === "ready" || worker.state === "loading";
  const buttons = [machine && machineButtons(machine), canDrain && drainButton(worker.name, afterwards)];
  return card(worker, buttons, h("div.traits", null, traits), activity(worker));
}

function machineCard(machine, models) {
  const held = models.flatMap(({ name, workers }) =>
    workers
      .filter((worker) => worker.machine === machine.name)
      .map(({ layers }) => line(layers ? "layers" : "box", "Model", layers ? `${name}, ${layerRange(layers)}` : name)),
  );
  const devices = [...machine.devices, machine.host].filter(Boolean);
  const traits = [whyPaused(machine), ...devices.map(({ name }) => line("cpu", "Device", name)), ...held];
  const memory = devices.map(({ memory, memory_reserved: reserved }) =>
    gauge("Memory reserved", `${size(reserved)} of ${size(memory)}`, reserved / memory),
  );
  const canDrain = machine.devices.length > 0 && machine.state !== "draining";
  const drain = canDrain && drainButton(machine.name, "Its models are placed on other machines, where there is room.");
  return card(machine, [machineButtons(machine), drain], h("div.traits", null, traits), memory, memoryInUse(machine));
}

const joining = (title) => h("div.card.joining", null, title, h("p", null, sentence(JOINING)), joinCommand());

export function workerSections({ workers, machines, models }) {
  const machineOf = (worker) => machines.find(({ name, devices }) => name === worker.name && !devices.length);
  const workerCards = workers.map((worker) => workerCard(worker, machineOf(worker)));
  const shown = new Set(workers.map(machineOf));
  const machineCards = machines
    .filter((machine) => !shown.has(machine) && machine.state !== "revoked")
    .map((machine) => machineCard(machine, models));
  const note = `${workers.filter(({ state }) => state === "ready").length} of ${workers.length} ready`;
  return [
    workerCards.length > 0 && section("Workers", { note }, h("div.cards", null, workerCards)),
    machineCards.length > 0 && section("Machines", {}, h("div.cards", null, machineCards)),
  ];
}

/** One that is away can still be revoked, as a stolen laptop must be. */
export function absentSection(machines) {
  const row = (machine) => [machine.name, named(machine.name), stateBadge(machine.state), machineButtons(machine)];
  return section("Absent machines", {}, h("div.card.flush", null, table(["Machine", "State", ""], machines.map(row))));
}

const inviting = () => ({ tools: button("Invite one machine", invite, { symbol: "plus" }) });

export const noWorkersSection = () => section("Workers", inviting(), joining(h("h3", null, "No workers yet")));
export const joiningSection = () => section("Add a machine", inviting(), joining());
