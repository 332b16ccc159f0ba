// A line over the last minutes, with a value for each second. Null is a second with none.

import { element, setText } from "./dom.js";

const MIN_SECONDS = 60;
const MAX_BRIDGED_SECONDS = 15; // a longer silence breaks the line

export class Plot {
  #area = element("path.area");
  #tail = element("path.tail");
  #line = element("path");
  #dot = element("path.dot");
  #svg = element("svg", this.#area, this.#tail, this.#line, this.#dot);
  #top = element("span");
  #then = element("span.then");
  element = element("div.plot", this.#svg, this.#top, this.#then, element("span.now", "now"));
  #format;

  constructor(format) {
    this.#format = format;
    this.#svg.setAttribute("preserveAspectRatio", "none");
    this.element.ariaHidden = "true"; // the figures above it say the same
  }

  /** `tail` is a second, fainter line. The scale reaches at least `least`. */
  draw(values, { tail = [], least }) {
    const seconds = Math.max(MIN_SECONDS, 30 * Math.ceil(values.length / 30));
    const top = roundUp(Math.max(least, ...values, ...tail));
    const stretches = (series) => split(series, seconds - series.length + 1, top);
    const lines = stretches(values);
    const closed = lines.map((line) => `${trace(line)}V100H${line[0][0]}Z`);
    this.#svg.setAttribute("viewBox", `0 0 ${seconds} 100`);
    this.#line.setAttribute("d", lines.map(trace).join(""));
    this.#area.setAttribute("d", closed.join(""));
    this.#tail.setAttribute("d", stretches(tail).map(trace).join(""));
    this.#dot.setAttribute("d", lines.length ? trace(lines.at(-1).slice(-1)) : "");
    setText(this.#top, this.#format(top));
    setText(this.#then, `${seconds / 60} min ago`);
  }
}

/** Into stretches of [x, y]. */
function split(values, firstX, top) {
  const stretches = [];
  let lastAt = -Infinity;
  values.forEach((value, at) => {
    if (value === null) return;
    if (at - lastAt > MAX_BRIDGED_SECONDS) stretches.push([]);
    stretches.at(-1).push([firstX + at, (100 * (1 - value / top)).toFixed(1)]);
    lastAt = at;
  });
  return stretches;
}

/** The last move, of no length, makes a lone point a dot. */
const trace = (points) => `M${points.join("L")}h0`;

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 5, 10].find((step) => step * power >= value);
}
