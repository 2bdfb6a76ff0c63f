// This browser's conversations, kept on disk and in step with its other tabs.

import { Store } from "../kit/store.js";
import { isRunning, progress, stop } from "../talk/reply.js";
import { erase, openDatabase, read, readAll, write } from "./database.js";

const SAVE_EVERY_MILLISECONDS = 2000; // while a reply streams

const otherTabs = new BroadcastChannel("muster.conversations");

/** By id. */
export const conversations = new Store(new Map());

/** Why they are not being kept, if they are not. */
export const storageTrouble = new Store(null);

export const runningIn = (conversation) => conversation?.messages.find(isRunning);

let isOpen = false;

export async function loadConversations() {
  try {
    await openDatabase();
    conversations.set(new Map((await readAll()).map((conversation) => [conversation.id, conversation])));
    isOpen = true;
  } catch ({ name }) {
    const newer = "Those in this browser were stored by a newer Muster, and are left as they are.";
    storageTrouble.set(name === "VersionError" ? newer : "This browser does not let the page store anything.");
  }
}

async function store(id, change) {
  if (!isOpen) return;
  try {
    await change();
    otherTabs.postMessage(id);
    if (storageTrouble.value) storageTrouble.set(null);
  } catch {
    storageTrouble.set("The browser's storage is full or closed. Export this one, then delete others or reload.");
  }
}

export function add(conversation) {
  conversations.value.set(conversation.id, conversation);
  return save(conversation);
}

/** One that has been deleted meanwhile stays so. */
export async function save(conversation) {
  if (!conversations.value.has(conversation.id)) return;
  conversations.notify();
  await store(conversation.id, () => write(conversation));
}

function forget(id) {
  conversations.value.get(id)?.messages.forEach(stop);
  conversations.value.delete(id);
}

export async function remove({ id }) {
  forget(id);
  conversations.notify();
  await store(id, () => erase(id));
}

otherTabs.onmessage = async ({ data: id }) => {
  if (!isOpen) return;
  const [theirs, ours] = [await read(id), conversations.value.get(id)];
  if (!theirs) forget(id);
  else if (!ours) conversations.value.set(id, theirs);
  else if (!runningIn(ours)) Object.assign(ours, theirs);
  else {
    // Our next save must not undo a reply that they have gone on with.
    const known = new Map(ours.messages.map((message) => [message.id, message]));
    for (const message of theirs.messages) {
      const own = known.get(message.id);
      if (!own) ours.messages.push(message);
      else if (own.ending === null && !isRunning(own)) Object.assign(own, message);
    }
    ours.title = theirs.title;
  }
  conversations.notify();
};

let savedAt = 0;

function saveRunning() {
  savedAt = Date.now();
  for (const conversation of conversations.value.values()) {
    if (runningIn(conversation)) store(conversation.id, () => write(conversation));
  }
}

progress.watch(() => Date.now() - savedAt > SAVE_EVERY_MILLISECONDS && saveRunning());
addEventListener("pagehide", saveRunning);
addEventListener("beforeunload", saveRunning);
