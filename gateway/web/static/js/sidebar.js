import { openApiKeyDialog } from "./access.js";
import { conversationList } from "./chat/list.js";
import { closeDrawer } from "./frame.js";
import { h, patch } from "./kit/dom.js";
import { icon, iconButton } from "./kit/widgets.js";
import { route } from "./router.js";
import { themeSwitch } from "./theme.js";

const PAGES = [
  ["chat", "square-pen", "New chat"],
  ["compare", "columns-2", "Compare"],
  ["cluster", "server", "Cluster"],
];

export function sidebar() {
  const pages = h("nav.pages", { "aria-label": "Pages" });
  function link([page, symbol, label]) {
    const isCurrent = route.value.page === page && !route.value.id;
    return h("a.side-link", { href: `#/${page}`, "aria-current": isCurrent && "page" }, icon(symbol), label);
  }
  const render = () => patch(pages, PAGES.map(link));
  route.watch(render);
  render();

  const docs = { href: "docs", target: "_blank", title: "API reference", "aria-label": "API reference" };
  return h(
    "aside.sidebar",
    { "aria-label": "Muster" },
    h(
      "div.brand",
      null,
      h("img", { src: import.meta.resolve("../icon.svg"), alt: "", width: 26, height: 26 }),
      h("span", null, "Muster"),
      iconButton("x", "Close the menu", closeDrawer, { class: "narrow-only" }),
    ),
    pages,
    conversationList(),
    h(
      "div.side-foot",
      null,
      themeSwitch(),
      iconButton("key-round", "Set the API key", openApiKeyDialog),
      h("a.icon-button", docs, icon("book-open")),
    ),
  );
}
