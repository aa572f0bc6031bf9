// Data and helpers for the other scripts. Strings enter the page only as text nodes, never as HTML.

const data = JSON.parse(document.getElementById("data").textContent);
const PALETTE = ["#2563b0", "#d9730d", "#15803d", "#a21caf", "#b91c1c", "#0e7490", "#6b7280", "#854d0e"];
data.runs.forEach((run, n) => (run.color = PALETTE[n % PALETTE.length]));

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.flat().filter((child) => child !== null && child !== false));
  return made;
}

function swatch(color) {
  const made = element("span", "swatch");
  made.style.background = color;
  return made;
}

function figure(value, digits = 3) {
  if (value === null || value === undefined) return "none";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return value.toExponential(1);
  return String(size >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)));
}

const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
