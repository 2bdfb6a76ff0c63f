// What is around every page: the sidebar, which a narrow window keeps in a drawer, and the page's top bar.

import { h } from "./kit/dom.js";
import { iconButton } from "./kit/widgets.js";
import { route } from "./router.js";

const narrow = matchMedia("(max-width: 820px)");
let opener = null;

export const main = h("main", { tabindex: -1 });

function openDrawer({ currentTarget }) {
  opener = currentTarget;
  document.body.classList.add("drawer-open");
  main.inert = true;
  document.querySelector(".sidebar a").focus();
}

export function closeDrawer() {
  if (!main.inert) return;
  document.body.classList.remove("drawer-open");
  main.inert = false;
  (opener.checkVisibility() ? opener : main).focus();
}

export function topBar(...children) {
  return h("header.top-bar", null, iconButton("menu", "Open the menu", openDrawer, { class: "narrow-only" }), children);
}

export function mountFrame(sidebar) {
  const skip = h("button.button.skip", { type: "button", onclick: () => main.focus() }, "Skip to the page");
  sidebar.prepend(skip);
  document.body.prepend(sidebar, h("div.scrim", { onclick: closeDrawer }), main);
  sidebar.addEventListener("keydown", ({ key }) => key === "Escape" && closeDrawer());
  sidebar.addEventListener("click", ({ target }) => target.closest("a") && closeDrawer());
  // What opened a dialog may be gone when it closes, and the focus would fall back to the top of the page.
  function refocus({ target: dialog }) {
    const isAdrift = document.activeElement === document.body || dialog.contains(document.activeElement);
    if (isAdrift) (main.inert ? sidebar.querySelector("a") : main).focus();
  }
  document.addEventListener("close", refocus, { capture: true });
  narrow.addEventListener("change", closeDrawer);
  route.watch(closeDrawer);
}
