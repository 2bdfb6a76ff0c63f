// Markdown, cut into its top-level blocks.

import MarkdownIt from "../../vendor/markdown-it/markdown-it.js";

// Without `html`, whatever markup a model writes is shown as the text that it is.
const parser = new MarkdownIt({ html: false, linkify: true, breaks: true });
parser.linkify.set({ fuzzyLink: false }); // or setup.py would be a site in Paraguay

const { escapeHtml } = parser.utils;
const { rules } = parser.renderer;

// Fetching an image would tell its host who reads the reply, and could carry the conversation there.
rules.image = (tokens, index) => {
  const address = tokens[index].attrGet("src");
  return `<a href="${escapeHtml(address)}">${escapeHtml(tokens[index].content || address)}</a>`;
};

// The security policy forbids the `style` with which a column would be aligned.
rules.th_open = rules.td_open = (tokens, index) => {
  const side = tokens[index].attrGet("style")?.split(":")[1];
  return `<${tokens[index].tag}${side ? ` align="${side}"` : ""}>`;
};

/** Each is `{language, code}` or `{html}`. */
export function blocksOf(text) {
  const tokens = parser.parse(text, {});
  const blocks = [];
  let start = 0;
  for (const [index, token] of tokens.entries()) {
    if (token.level > 0 || token.nesting > 0) continue;
    if (token.tag === "code") {
      blocks.push({ language: token.info.trim().split(/\s/)[0], code: token.content.replace(/\n$/, "") });
    } else {
      blocks.push({ html: parser.renderer.render(tokens.slice(start, index + 1), parser.options, {}) });
    }
    start = index + 1;
  }
  return blocks;
}
