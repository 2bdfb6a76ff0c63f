import { h } from "./dom.js";
import { icon } from "./widgets.js";

const MARGIN = 8;

/** A menu under `opener`. Each item is `[symbol, label, choose]`. */
export function openMenu(opener, items) {
  function close() {
    menu.hidePopover();
    opener.focus();
  }

  const entries = items.map(([symbol, label, choose]) => {
    const onclick = () => {
      close();
      choose();
    };
    return h("button", { type: "button", role: "menuitem", onclick }, icon(symbol), label);
  });

  function onkeydown(event) {
    const at = entries.indexOf(document.activeElement);
    const next = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: -1 }[event.key];
    if (next !== undefined) entries.at(next % entries.length).focus();
    else if (event.key === "Escape" || event.key === "Tab") close();
    else return;
    event.preventDefault();
  }

  const ontoggle = ({ newState }) => newState === "closed" && menu.remove();
  const menu = h("div.menu", { popover: true, role: "menu", onkeydown, ontoggle }, entries);
  document.body.append(menu);
  menu.showPopover();
  const { left, bottom } = opener.getBoundingClientRect();
  menu.style.left = `${Math.min(left, innerWidth - menu.offsetWidth - MARGIN)}px`;
  menu.style.top = `${Math.min(bottom + 4, innerHeight - menu.offsetHeight - MARGIN)}px`;
  entries[0].focus();
}
