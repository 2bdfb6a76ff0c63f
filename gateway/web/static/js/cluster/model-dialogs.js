// Adding, editing and removing a listed model, and seeing beforehand where it would fit.

import { admin } from "../api.js";
import { toast } from "../kit/announce.js";
import { askFirst, inWordsOf, openDialog } from "../kit/dialog.js";
import { h, patch } from "../kit/dom.js";
import { size } from "../kit/format.js";
import { button, checkbox, field, notice, numberField, selectField } from "../kit/widgets.js";
import { refreshModels } from "../models.js";
import { change, cluster } from "./feed.js";
import { changesIn, filledIn, layerRange } from "./parts.js";

const NO_MACHINE =
  "No free machine has joined, so the model will wait for one. " +
  "Run the join command from this page on any machine, the controller's own included.";
const SOURCES = "A Hugging Face name, with `:Q4_K_M` for one of its GGUF files; or a folder or file on any machine.";
const DEFAULT = "Default";
const BACKENDS = ["auto", "cpu", "cuda", "mlx", "transformers", "llama.cpp", "vllm"];

// A browser would take a name such as `..` out of a path.
const pathOf = (name) => `models/-?name=${encodeURIComponent(name)}`;
const choices = (values) => Object.fromEntries([["", DEFAULT], ...values.map((value) => [value, value])]);
const textInput = (name, attributes) => h("input", { name, autocomplete: "off", spellcheck: "false", ...attributes });
const withoutFlags = (message) => message.replaceAll("--quantization ", "");

function settingFields(model) {
  const number = (label, name, range) =>
    numberField(label, name, { value: model[name], placeholder: DEFAULT, ...range });
  return [
    h(
      "div.field-grid.halves",
      null,
      field("Aliases", textInput("aliases", { value: model.aliases.join(", "), placeholder: "a, b" })),
      number("Replicas", "replicas", { max: 1024, required: true }),
      selectField("Quantisation", "quantization", choices(["int8", "int4"]), model.quantization),
      number("Context, in tokens", "context_length", { min: 2, max: 2 ** 30 }),
    ),
    h(
      "details.more",
      { open: Boolean(model.backend || model.concurrency || model.split) },
      h("summary", null, "More settings"),
      h(
        "div.field-grid",
        null,
        selectField("Backend", "backend", choices(BACKENDS), model.backend),
        number("Requests at once", "concurrency", { max: 65_536 }),
        number("Machines to split over", "split", { max: 64, placeholder: "As needed" }),
      ),
    ),
    checkbox("Load it only when it is asked for", { name: "on_demand", checked: model.on_demand }),
  ];
}

function bodyOf(form) {
  const { aliases, on_demand: onDemand, ...others } = filledIn(Object.fromEntries(new FormData(form)));
  const names = (aliases ?? "").split(",").map((alias) => alias.trim());
  return { ...others, aliases: names.filter(Boolean), on_demand: Boolean(onDemand) };
}

function fitNotice({ fits, reason, placement, warnings = [] }) {
  if (!fits) return notice({ title: "It does not fit now", detail: withoutFlags(reason), tone: "warn" });
  const place = ({ machine, layers, memory }) =>
    `${layers ? `${layerRange(layers)} ` : ""}on ${machine}, in ${size(memory)}`;
  const detail = `It would run ${placement.map(place).join("; ")}. ${withoutFlags([...warnings, reason ?? ""].join(" "))}`;
  if (reason) return notice({ title: "Not every replica fits", detail, tone: "warn" });
  return notice({ title: "It fits", detail, tone: warnings.length ? "warn" : "good" });
}

/** `read` makes the request's body from the form. Returns the form. */
function openModelDialog({ title, action, fields, method, path, read }) {
  const fit = h("div.fit");
  let edits = 0;

  async function checkFit() {
    if (!form.reportValidity()) return;
    const asked = edits;
    patch(fit, notice({ detail: "Reading the model's size.", tone: "busy" }));
    const preview = async () => admin(method, path, { body: { ...read(form), dry_run: true } });
    const answer = await preview().then(fitNotice, (error) => notice({ detail: inWordsOf(form, error) }));
    if (asked === edits) patch(fit, answer);
  }

  function forgetFit() {
    edits += 1;
    patch(fit);
  }

  async function submit() {
    forgetFit();
    const refuse = ({ message }) => Promise.reject(new Error(withoutFlags(message)));
    const { warnings } = await change(method, path, read(form)).catch(refuse);
    if (warnings?.length) toast(warnings.join(" "));
    refreshModels();
  }

  openDialog({ title, body: [fields, fit], action, submit, aside: button("Check the fit", checkFit) });
  const form = fit.closest("form");
  form.oninput = forgetFit;
  return form;
}

export function openModelAddition() {
  // The API would replace the settings of a model that is added again.
  function read(form) {
    const body = bodyOf(form);
    const name = body.name ?? body.model_path;
    if (!name) throw new Error("Say which model to add.");
    if (cluster.value.status.models.some((model) => model.name === name)) {
      throw new Error(`${name} is listed already. Change it with its Edit button, or choose another name.`);
    }
    return body;
  }
  const hasFreeMachine = cluster.value.status.machines.some(({ devices }) => devices.length);
  const fields = [
    !hasFreeMachine && notice({ detail: NO_MACHINE, tone: "warn" }),
    field("Model", textInput("model_path", { required: true }), SOURCES),
    field("Name", textInput("name", { placeholder: "As above", maxlength: 200 })),
    settingFields({ aliases: [], replicas: 1 }),
  ];
  openModelDialog({ title: "Add a model", action: "Add", fields, method: "POST", path: "models", read });
}

export function openModelEdit(model) {
  const form = openModelDialog({
    title: `Edit ${model.name}`,
    action: "Save",
    fields: settingFields(model),
    method: "PATCH",
    path: pathOf(model.name),
    read: (edited) => changesIn(bodyOf(edited), before),
  });
  const before = bodyOf(form);
}

export function confirmRemoval(name) {
  const words = "Running replies finish. Then it is unloaded, and the copies that machines fetched are deleted.";
  askFirst(`Remove ${name}?`, words, "Remove", () => change("DELETE", pathOf(name)).then(refreshModels));
}
