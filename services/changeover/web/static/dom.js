// Describes elements as values, and brings the document in line with them. Elements are updated in
// place, so focus and selection outlast live updates. A string only ever becomes a text node.

const SVG = "http://www.w3.org/2000/svg";
const described = new WeakMap(); // By element: the attributes that it was last given.

/** `h("a.button.primary", {href}, "text", children)`. The attributes may be left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const attributes = rest[0]?.constructor === Object ? { ...rest.shift() } : {};
  attributes.class = [...classes, attributes.class].filter(Boolean).join(" ") || null;
  return new Description(tag, attributes, flatten(rest));
}

class Description {
  constructor(tag, attributes, children) {
    Object.assign(this, { tag, attributes, children });
  }
}

function flatten(children) {
  const isShown = (child) => child != null && child !== false && child !== "";
  return children.flat(Infinity).filter(isShown);
}

/** An element with a `key` is reused only for that key. Others are matched by tag, in order. */
export function render(parent, ...children) {
  const spare = Map.groupBy([...parent.childNodes], (node) =>
    identity(node.localName, described.get(node)),
  );
  const wanted = flatten(children).map((child) => {
    const node = spare.get(identity(child.tag, child.attributes))?.shift();
    return [node ?? create(parent, child), child];
  });
  // Removed first: moving an element that stays would take its focus away.
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const [node, child] of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    update(node, child);
  }
}

function identity(tag = "#text", attributes) {
  return `${tag} ${attributes?.key ?? ""}`;
}

function create(parent, child) {
  if (!(child instanceof Description)) return document.createTextNode("");
  const isSvg = child.tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, child.tag) : document.createElement(child.tag);
}

function update(node, child) {
  if (!(child instanceof Description)) {
    if (node.data !== String(child)) node.data = child;
    return;
  }
  const before = described.get(node) ?? {};
  const { attributes } = child;
  described.set(node, attributes);
  for (const name in { ...before, ...attributes }) {
    if (attributes[name] !== before[name]) setAttribute(node, name, attributes[name]);
  }
  render(node, child.children);
  attributes.drawn?.(node);
}

function setAttribute(node, name, value) {
  if (name === "key" || name === "drawn") return;
  if (name.startsWith("on")) node[name] = value;
  // The content security policy forbids `style` attributes, but not setting a property.
  else if (name.startsWith("--")) node.style.setProperty(name, value ?? "");
  else if (value == null || value === false) node.removeAttribute(name);
  else node.setAttribute(name, value === true ? "" : value);
}
