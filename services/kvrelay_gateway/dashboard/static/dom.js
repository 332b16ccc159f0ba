// Builds elements, and words numbers. Strings only ever become text nodes.

export const $ = (selector) => document.querySelector(selector);

/** `spec` is a tag and its classes, as in "li.worker". */
export function element(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const isSvg = tag === "svg" || tag === "path";
  const made = isSvg
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children);
  return made;
}

/** Leaves equal text alone, or a screen reader would read a live region out every second. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

export function setShare(target, share) {
  target.style.width = `${100 * Math.min(1, share || 0)}%`;
  return target;
}

/** Each part is the classes of a stretch, and its share of the bar. */
export function bar(...parts) {
  return element("div.bar", ...parts.map(([spec, share]) => setShare(element(`i${spec}`), share)));
}

const exact = new Intl.NumberFormat("en");
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (number) => (number < 10_000 ? exact : short).format(Math.round(number));
export const percent = (share) => `${Math.round(100 * share)}%`;
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function duration(ms) {
  if (ms >= 999.5) return `${Number((ms / 1000).toPrecision(3))} s`;
  return `${ms < 10 ? Number(ms.toFixed(1)) : Math.round(ms)} ms`;
}
