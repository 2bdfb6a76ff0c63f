import { h, patch } from "../kit/dom.js";
import { icon } from "../kit/widgets.js";
import { catalog } from "../models.js";

export function modelPicker(label, onPick) {
  const select = h("select", { "aria-label": label, onchange: () => onPick(select.value) });

  function show(chosen) {
    const { models, loading } = catalog.value;
    const ids = [...new Set([...models.map(({ id }) => id), ...loading])];
    const option = (id) => h("option", { value: id, "data-key": id }, loading.includes(id) ? `${id} (loading)` : id);
    patch(select, ids.length ? ids.map(option) : h("option", { value: "" }, "No model"));
    select.disabled = !ids.length;
    if (select.value !== (chosen ?? "")) select.value = chosen ?? "";
  }

  return { element: h("div.model-picker", null, select, icon("chevron-down")), show };
}
