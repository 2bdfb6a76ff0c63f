// The sidebar's list of conversations.

import { h, patch } from "../kit/dom.js";
import { icon } from "../kit/widgets.js";
import { route } from "../router.js";
import { conversations, runningIn } from "./library.js";
import { conversationMenu, libraryMenu } from "./menus.js";

const DAY_MILLISECONDS = 86_400_000;

function ageOf({ updated }) {
  const days = Math.ceil((new Date().setHours(0, 0, 0, 0) - updated) / DAY_MILLISECONDS);
  if (days <= 1) return days <= 0 ? "Today" : "Yesterday";
  return days <= 7 ? "Past week" : "Earlier";
}

function mentions({ title, messages }, sought) {
  return !sought || [title, ...messages.map(({ text }) => text)].some((text) => text.toLowerCase().includes(sought));
}

function row(conversation) {
  const { id, title } = conversation;
  const link = { href: `#/chat/${id}`, title, "aria-current": route.value.id === id && "page" };
  return h(
    "li",
    { "data-key": id },
    h("a.side-link", link, h("span", { dir: "auto" }, title), runningIn(conversation) && icon("loader-circle")),
    conversationMenu(conversation),
  );
}

function group([age, members]) {
  return h("div", { "data-key": age }, h("p.side-heading", null, age), h("ul", null, members.map(row)));
}

export function conversationList() {
  const search = h("input", { type: "search", placeholder: "Search", "aria-label": "Search the conversations" });
  const list = h("nav.conversations", { "aria-label": "Conversations" });

  function draw() {
    const sought = search.value.trim().toLowerCase();
    const found = [...conversations.value.values()].filter((conversation) => mentions(conversation, sought));
    const groups = Map.groupBy(found.sort((one, other) => other.updated - one.updated), ageOf);
    const none = sought ? "No conversation mentions that." : "Conversations appear here, and stay in this browser.";
    patch(list, found.length ? [...groups].map(group) : h("p.side-note", null, none));
  }

  search.oninput = draw;
  conversations.watch(draw);
  route.watch(draw);
  draw();
  return [h("div.side-search", null, icon("search"), search, libraryMenu()), list];
}
