// A block of code, highlighted and ready to copy.

import hljs from "../../vendor/highlight/highlight.js";
import { h, patch } from "../kit/dom.js";
import { copyButton } from "../kit/widgets.js";
import { sanitised } from "./sanitise.js";

const PIECE = /(?:[^\n]*\n){1,30}|[^\n]+/g;
const LONGEST_HIGHLIGHTED = 50_000; // characters: beyond, it would freeze the page

function highlighted(language, code) {
  if (!hljs.getLanguage(language) || code.length > LONGEST_HIGHLIGHTED) return code;
  return [...sanitised(`<span>${hljs.highlight(code, { language, ignoreIllegals: true }).value}</span>`).childNodes];
}

export class CodeView {
  #head = h("div.code-head");
  #body = h("code");
  #pieces = [];
  #language = null;
  element = h("div.code", null, this.#head, h("pre", { tabindex: 0 }, this.#body));

  /**
   * While it grows it is highlighted in pieces, of which only the last changes, so a token costs no more in a long
   * block than in a short one. A string that spans two pieces gets its right colour at the end.
   */
  show(language, code, isGrowing = false) {
    patch(this.#head, h("span", null, language || "text"), copyButton("Copy the code", code));
    const known = language === this.#language ? this.#pieces : [];
    this.#language = language;
    this.#pieces = (isGrowing ? (code.match(PIECE) ?? []) : [code]).map((text, index) => {
      const element = known[index]?.element ?? h("span.code-piece", { "data-live": true });
      if (known[index]?.text !== text) patch(element, highlighted(language, text));
      return { text, element };
    });
    patch(this.#body, this.#pieces.map(({ element }) => element));
  }
}
