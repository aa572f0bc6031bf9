// Helpers for the other scripts. Strings enter the page only as text nodes, never as HTML.

const RUN_COLORS = ["#2563b0", "#d9730d", "#15803d", "#a21caf", "#b91c1c", "#0e7490", "#6b7280", "#854d0e"];

const runColor = (index) => RUN_COLORS[index % RUN_COLORS.length];
const byId = (id) => document.getElementById(id);
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const note = (...children) => element("span", "note", children);

// Replaces an element's children. They may be nested arrays, and falsy ones are skipped.
function setChildren(parent, ...children) {
  parent.replaceChildren(...children.flat(Infinity).filter(Boolean));
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  setChildren(node, children);
  return node;
}

function swatch(color) {
  const node = element("span", "swatch");
  node.style.background = color;
  return node;
}

function formatNumber(value, digits = 3) {
  if (value === null || value === undefined) return "none";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return value.toExponential(Math.max(1, digits - 2));
  return String(size >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)));
}

// Returns the fewest significant digits, from three up, that show how the values differ.
function distinguishingDigits(values) {
  let digits = 3;
  while (digits < 12 && new Set(values.map((value) => formatNumber(value, digits))).size < new Set(values).size) digits++;
  return digits;
}

const renderedInputs = new WeakMap();

// Fills `parent` with the result of `render`, unless `inputs` are the same as last time.
// A live update then keeps the text selection and scroll positions of what has not changed.
function renderIfChanged(parent, inputs, render) {
  const key = JSON.stringify(inputs);
  if (renderedInputs.get(parent) === key) return false;
  renderedInputs.set(parent, key);
  setChildren(parent, render());
  return true;
}
