// Calling the gateway and the controller. A key only ever travels in a header.

import { Remembered } from "./kit/store.js";

const ANSWER_MILLISECONDS = 8000;
const SILENCE_MILLISECONDS = 50_000; // the gateway says something every 15 s

export const apiKey = new Remembered("api-key");
export const adminKey = new Remembered("admin-key");

export class Problem extends Error {
  constructor({ message, code, status = 0 }) {
    super(message);
    Object.assign(this, { code, status });
  }
}

function lost() {
  const message = "Muster does not answer. Check that it is running, and that this device can reach it.";
  return new Problem({ code: "connection_lost", message });
}

async function refusal(response) {
  const error = (await response.json().catch(() => null))?.error;
  const { status } = response;
  if (typeof error?.message === "string") return new Problem({ ...error, status });
  // Not our own words, so a proxy's.
  return status >= 502 ? lost() : new Problem({ status, code: "unknown", message: `The server answered ${status}.` });
}

async function request(path, { method = "GET", key, body, signal }) {
  if (key && !/^[ -~]+$/.test(key)) {
    throw new Problem({ status: 401, code: "invalid_api_key", message: "A key holds only plain ASCII characters." });
  }
  const headers = {
    ...(key && { authorization: `Bearer ${key}` }),
    ...(body && { "content-type": "application/json" }),
  };
  const sending = fetch(path, { method, headers, body: body && JSON.stringify(body), signal, cache: "no-store" });
  const response = await sending.catch(() => Promise.reject(lost()));
  if (!response.ok) throw await refusal(response);
  return response;
}

/** Resolves to the answer, or rejects with a `Problem`. Only a GET times out: adding a model may take long. */
export async function call(method, path, { key, body, as = "json" } = {}) {
  const signal = method === "GET" ? AbortSignal.timeout(ANSWER_MILLISECONDS) : null;
  const response = await request(path, { method, key, body, signal });
  return response[as]().catch(() => Promise.reject(lost()));
}

export function admin(method, path, options) {
  return call(method, `admin/${path}`, { key: adminKey.value, ...options });
}

/** Calls `onAccepted` with the name of the worker that took a chat, and then `onChunk` with each chunk. */
export async function streamChat(body, stop, { onAccepted, onChunk }) {
  const hangUp = new AbortController();
  const signal = AbortSignal.any([stop, hangUp.signal]);
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  const response = await request("v1/chat/completions", { method: "POST", key: apiKey.value, body: streamed, signal });
  onAccepted(response.headers.get("x-muster-worker")); // null if the stream opened while the request still waited
  try {
    for await (const line of lines(response.body, () => hangUp.abort())) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw new Problem(chunk.error);
      onChunk(chunk);
    }
  } catch (error) {
    if (error instanceof Problem) throw error;
    hangUp.abort();
  }
  throw lost();
}

async function* lines(body, onSilence) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const watchdog = setTimeout(onSilence, SILENCE_MILLISECONDS);
    const { value, done } = await reader.read().finally(() => clearTimeout(watchdog));
    if (done) return;
    const parts = (rest + value).split(/\r?\n/);
    rest = parts.pop();
    yield* parts;
  }
}
