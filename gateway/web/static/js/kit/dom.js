// Building and updating elements. A string only ever becomes a text node or an attribute, never markup.

const HANDLERS = ["onclick", "onchange", "oninput", "onkeydown", "onsubmit", "onpointermove", "onpointerleave"];

const isShown = (value) => value !== null && value !== undefined && value !== false;
const listed = (children) => children.flat(Infinity).filter((child) => isShown(child) && child !== "");

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (!isShown(value)) continue;
    if (name.startsWith("on")) element[name] = value;
    else if (name === "style") element.style.cssText = value; // the security policy forbids the attribute
    else element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...listed(children));
  return element;
}

/** `h("p.note.small", {title}, ...children)`. Null and false, as attributes or children, are left out. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = fill(document.createElement(tag), attributes, children);
  element.classList.add(...classes);
  return element;
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * Makes `parent` hold `children`, changing only what differs, so that focus, selection and scrolling outlive an update.
 * Rows are matched by `data-key`. An element with `data-live` has an owner that updates it: it is only put in place.
 * One with `data-settled` keeps whatever it has come to hold.
 */
export function patch(parent, ...children) {
  const wanted = listed(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const keyed = new Map([...parent.childNodes].map((node) => [node.dataset?.key, node]));
  const unkeyed = [...parent.childNodes].filter((node) => !isLive(node) && node.dataset?.key === undefined);
  const nodes = wanted.map((fresh) => {
    if (isLive(fresh)) return fresh;
    const key = fresh.dataset?.key;
    const old = key === undefined ? unkeyed.shift() : keyed.get(key);
    keyed.delete(key);
    return old?.nodeName === fresh.nodeName ? update(old, fresh) : fresh;
  });
  const kept = new Set(nodes);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function isLive(node) {
  return node.dataset?.live !== undefined;
}

function update(old, fresh) {
  if (!(old instanceof Element)) {
    if (!fresh.data.startsWith(old.data)) old.data = fresh.data;
    else if (fresh.length > old.length) old.appendData(fresh.data.slice(old.length)); // which keeps a selection
    return old;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) if (old[name] !== fresh[name]) old[name] = fresh[name];
  if (!fresh.hasAttribute("data-settled")) patch(old, [...fresh.childNodes]);
  return old;
}
