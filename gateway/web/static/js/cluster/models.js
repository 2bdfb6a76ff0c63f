// The models: those that the controller places, and those that workers bring.

import { askFirst, openDialog } from "../kit/dialog.js";
import { h } from "../kit/dom.js";
import { count, percent, plural, size } from "../kit/format.js";
import { button, field, meter, notice, numberField, sentence } from "../kit/widgets.js";
import { refreshModels } from "../models.js";
import { change } from "./feed.js";
import { filledIn, named, nothing, section, stateBadge, table } from "./parts.js";

const NO_MACHINE =
  "No free machine has joined, so the model will wait for one. " +
  "Run the join command from this page on any machine, the controller's own included.";
const STATES_BY_RANK = ["ready", "loading", "draining", "lost"];

function openAddition(hasMachines) {
  const text = (name, attributes) => h("input", { name, autocomplete: "off", spellcheck: "false", ...attributes });
  async function submit(fields) {
    await change("POST", "models", { ...filledIn(fields, ["aliases"]), on_demand: "on_demand" in fields });
    refreshModels();
  }
  openDialog({
    title: "Add a model",
    body: [
      !hasMachines && notice({ detail: NO_MACHINE, tone: "warn" }),
      field("Model", text("model_path", { required: true }), "A Hugging Face name, or a folder on any machine."),
      h(
        "div.field-grid",
        null,
        field("Name", text("name", { placeholder: "As above" })),
        field("Aliases", text("aliases", { placeholder: "a, b" })),
        numberField("Replicas", "replicas", { value: 1, max: 1024 }),
      ),
      h("label.check", null, h("input", { type: "checkbox", name: "on_demand" }), "Load it only when it is asked for"),
    ],
    action: "Add",
    submit,
  });
}

function removeButton(name) {
  const remove = () => change("DELETE", `models/${encodeURIComponent(name)}`).then(refreshModels);
  const words = "Running replies finish. Then it is unloaded, and the copies that machines fetched are deleted.";
  const ask = () => askFirst(`Remove ${name}?`, words, "Remove", remove);
  return button("Remove", ask, { kind: "small", "aria-label": `Remove ${name}` });
}

function progressOf({ machine, state, progress }) {
  if (state === "loading") return h("small", null, `Loading on ${machine}`);
  if (state !== "fetching") return null;
  const words = `Fetching to ${machine}`;
  return [h("small", null, `${words}: ${percent(progress ?? 0)}`), meter(words, progress ?? 0)];
}

function listedRow(model) {
  const { name, aliases, model_path: path, reason, queued } = model;
  const status = [
    stateBadge(model.state),
    model.workers.map(progressOf),
    model.state === "idle" && h("small", null, "Loads when it is asked for"),
    queued > 0 && h("small", null, `${plural(queued, "request")} waiting`),
    reason && h("small", null, sentence(reason)),
  ];
  return [
    name,
    named(name, path !== name && path, aliases.length > 0 && `Also ${aliases.join(", ")}`),
    status,
    `${count(model.ready_replicas)} of ${count(model.replicas)}`,
    size(model.size),
    removeButton(name),
  ];
}

function broughtRow(name, workers) {
  const states = workers.filter(({ models }) => models.includes(name)).map(({ state }) => state);
  const ready = states.filter((state) => state === "ready").length;
  const best = stateBadge(STATES_BY_RANK.find((state) => states.includes(state)));
  const about = named(name, "Its workers were started with it. Drain them to remove it.");
  return [name, about, best, `${ready} of ${states.length}`, null, null];
}

export function modelSection({ models, workers, machines }) {
  const brought = new Set(workers.filter(({ machine }) => !machine).flatMap((worker) => worker.models));
  for (const { name } of models) brought.delete(name);
  const rows = [...models.map(listedRow), ...[...brought].map((name) => broughtRow(name, workers))];
  return section(
    "Models",
    { tools: button("Add a model", () => openAddition(machines.length > 0), { symbol: "plus" }) },
    rows.length
      ? h("div.card.flush", null, table(["Model", "State", "#Replicas", "#Size", ""], rows))
      : nothing("No models yet. Add one, and it is placed on the fastest machine with room."),
  );
}
