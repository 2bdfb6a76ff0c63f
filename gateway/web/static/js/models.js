// The models that this browser may chat with, kept current.

import { apiKey, call } from "./api.js";
import { poll } from "./kit/poll.js";
import { Store } from "./kit/store.js";

/** `state` is `unknown`, `ready`, `locked` (a key is needed) or `failed`. */
export const catalog = new Store({ state: "unknown", models: [], loading: [], others: 0, problem: null });

let refusedKey = document.documentElement.dataset.api === "keyed" ? null : undefined;

async function list() {
  const key = apiKey.value;
  // Asking again would only add to the cluster's errors.
  if (key === refusedKey) return { state: "locked", problem: key ? catalog.value.problem : null };
  try {
    const { data, muster } = await call("GET", "v1/models", { key });
    const models = data
      .map(({ id, context_length, muster }) => ({ id, context: context_length, features: muster.features }))
      .filter(({ features }) => features.includes("chat") || !features.length); // unknown until it has loaded once
    return { state: "ready", models, loading: muster.loading, others: data.length - models.length, problem: null };
  } catch (problem) {
    if (problem.status !== 401) return { state: "failed", problem };
    refusedKey = key;
    return { state: "locked", problem: key ? problem : null };
  }
}

export const refreshModels = poll(
  async () => {
    const news = await list();
    const next = { ...catalog.value, ...news };
    if (JSON.stringify(next) !== JSON.stringify(catalog.value)) catalog.set(next);
  },
  () => (catalog.value.state === "ready" && catalog.value.models.length && !catalog.value.loading.length ? 5000 : 1000),
);

apiKey.watch(() => {
  if (apiKey.value && refusedKey) refusedKey = null; // the cluster may take it by now
  refreshModels();
});

export function findModel(id) {
  return catalog.value.models.find((model) => model.id === id);
}

/** The first of `wishes` that is offered, or else any model. */
export function preferredModel(...wishes) {
  const { models, loading } = catalog.value;
  return wishes.find((id) => findModel(id) || loading.includes(id)) ?? models[0]?.id ?? loading[0] ?? null;
}

/** A model that has yet to load for the first time gets the benefit of the doubt. */
export function takesPictures(id) {
  const features = findModel(id)?.features;
  return Boolean(features && (features.includes("images") || !features.length));
}
