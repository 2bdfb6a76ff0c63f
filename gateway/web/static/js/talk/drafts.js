// What has been typed and not sent, for each conversation. The text outlives a reload; pictures only a change of page.

import { Remembered } from "../kit/store.js";

const texts = new Remembered("drafts", {});
const pictures = new Map();

export function draftOf(name) {
  return { text: texts.value[name] ?? "", pictures: pictures.get(name) ?? [] };
}

export function keepDraft(name, draft) {
  const { [name]: old = "", ...others } = texts.value;
  if (old !== draft.text) texts.set(draft.text ? { ...others, [name]: draft.text } : others);
  pictures.set(name, draft.pictures);
}
