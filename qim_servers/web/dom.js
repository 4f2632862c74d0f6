// Building and updating elements. Strings only ever become text nodes, never markup.

const SVG = "http://www.w3.org/2000/svg";

export const $ = (id) => document.getElementById(id);

/** `element("p.note.small", {title: "…"}, children…)`. Empty children are skipped. */
export function element(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes);
  node.append(...children.filter(Boolean));
  return node;
}

export function icon(name) {
  const svg = document.createElementNS(SVG, "svg");
  svg.classList.add("icon");
  svg.appendChild(document.createElementNS(SVG, "use")).setAttribute("href", `#i-${name}`);
  return svg;
}

/** Leaves the same text alone, or a screen reader would announce it again. */
export function setText(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

const drawn = new WeakMap();

/**
 * Makes `parent`'s children match `rows`, each `{key, looks, build}`. A row is built again only
 * if one of its `looks` has changed, so selections, focus and scrolling survive.
 */
export function drawRows(parent, rows) {
  const before = drawn.get(parent) ?? new Map();
  const now = new Map();
  const focused = document.activeElement;
  let focusHeir = null;
  for (const { key, looks = [], build } of rows) {
    const old = before.get(key);
    const isSame = old && looks.every((look, at) => look === old.looks[at]);
    const node = isSame ? old.node : build();
    node.dataset.key = key;
    now.set(key, { looks, node });
    if (old?.node.contains(focused)) focusHeir = isSame ? focused : node.querySelector("button");
  }
  for (const [key, { node }] of before) if (now.get(key)?.node !== node) node.remove();
  let next = parent.firstChild;
  for (const { node } of now.values()) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
  drawn.set(parent, now);
  if (focusHeir !== document.activeElement) focusHeir?.focus({ preventScroll: true });
}
