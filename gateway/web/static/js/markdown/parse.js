// Markdown, cut into its top-level blocks.

import MarkdownIt from "../../vendor/markdown-it/markdown-it.js";

const ROW_HOLDERS = { ul: "ul", ol: "ol", table: "tbody" };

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

const rendered = (tokens) => parser.renderer.render(tokens, parser.options, {});

/** Cuts tokens into the elements that they make at the first one's depth. */
function siblingsIn(tokens) {
  const ends = [...tokens.keys()].filter((at) => tokens[at].level === tokens[0].level && tokens[at].nesting <= 0);
  return ends.map((end, index) => tokens.slice((ends[index - 1] ?? -1) + 1, end + 1));
}

function blockOf(tokens) {
  const [{ tag, info, content }] = tokens;
  if (tag === "code") return { language: info.trim().split(/\s/)[0], code: content.replace(/\n$/, "") };
  // A whole reply may be one list or one table.
  const isHolder = (token) => token.tag === ROW_HOLDERS[tag];
  const [start, end] = [tokens.findIndex(isHolder) + 1, tokens.findLastIndex(isHolder)];
  if (!start) return { html: rendered(tokens), rows: [] };
  const rows = siblingsIn(tokens.slice(start, end)).map(rendered);
  return { html: rendered(tokens.toSpliced(start, end - start)), rows };
}

/** Each is `{language, code}` or `{html, rows}`. A list's items or a table's body are in `rows`, and not in `html`. */
export function blocksOf(text) {
  return siblingsIn(parser.parse(text, {})).map(blockOf);
}
