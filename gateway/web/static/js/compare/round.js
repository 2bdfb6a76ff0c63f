// One prompt, and each model's reply to it.

import { append, newConversation } from "../chat/conversation.js";
import { add } from "../chat/library.js";
import { h } from "../kit/dom.js";
import { button } from "../kit/widgets.js";
import { go } from "../router.js";
import { promptBubble } from "../talk/prompt-view.js";
import { replyView } from "../talk/reply-view.js";
import { generate, newPrompt, newReply } from "../talk/reply.js";

function continueInChat(prompt, reply, settings) {
  const conversation = newConversation(prompt, reply.model, settings);
  append(conversation, null, structuredClone(prompt));
  append(conversation, prompt.id, structuredClone(reply));
  add(conversation);
  go(`chat/${conversation.id}`);
}

export function newRound(draft, models, settings) {
  const prompt = newPrompt(draft);
  const replies = models.map(newReply);
  const views = replies.map((reply) => {
    const onward = () => button("Continue in a chat", () => continueInChat(prompt, reply, settings), { kind: "small" });
    return replyView(reply, { actions: (copy) => copy && [copy, onward()], remedy: () => null });
  });
  const element = h(
    "div.round",
    { "data-live": true },
    h("article.prompt", { "aria-label": "Your message" }, promptBubble(prompt)),
    h("div.sides", null, views.map((view) => view.element)),
  );
  return {
    element,
    replies,
    run: () => replies.map((reply) => generate(reply, [prompt], settings)),
    draw: () => views.forEach((view) => view.draw()),
  };
}
