// Time to first token, token gap, throughput and hit rate.

import { $, count, duration, element, percent, setText } from "./dom.js";
import { Plot } from "./plot.js";

const RATE_SECONDS = 5;
const HIT_SECONDS = 30;

class Chart {
  #value = element("span", "–");
  #note = element("p.muted");

  constructor(title, hue, unit, format) {
    this.format = format;
    this.plot = new Plot(format);
    const figure = element("p.figure", this.#value, element("small", unit));
    const parts = [element("h2", title), figure, this.#note, this.plot.element];
    $("#charts").append(element(`section.card.chart.${hue}`, ...parts));
  }

  draw(values, note, options) {
    const latest = values.findLast((value) => value !== null);
    setText(this.#value, latest === undefined ? "–" : this.format(latest));
    setText(this.#note, latest === undefined ? "no requests lately" : note);
    this.plot.draw(values, options);
  }
}

const firstToken = new Chart("Time to first token", "prefill", "median", duration);
const tokenGap = new Chart("Token gap", "decode", "median", duration);
const throughput = new Chart("Throughput", "decode", "tokens/s out", count);
const hitRate = new Chart("Cache hit rate", "cached", "of prompt tokens", percent);

function drawDurations(chart, history, field) {
  const [medians, tail] = [0, 1].map((at) => history.map((sample) => sample[field]?.[at] ?? null));
  const slowest = tail.findLast((value) => value !== null) ?? 0;
  chart.draw(medians, `95th percentile ${duration(slowest)}`, { tail, least: 1 });
}

const total = (samples, field) => samples.reduce((sum, sample) => sum + (sample[field] ?? 0), 0);

/** For each second, the ratio of two fields' totals over the `seconds` up to it. */
function rolling(history, part, whole, seconds) {
  return history.map((_, at) => {
    const samples = history.slice(Math.max(0, at + 1 - seconds), at + 1);
    const below = total(samples, whole);
    return below ? total(samples, part) / below : null;
  });
}

export function drawCharts(history) {
  drawDurations(firstToken, history, "first_token_ms");
  drawDurations(tokenGap, history, "token_gap_ms");
  const rate = (field) => rolling(history, field, "seconds", RATE_SECONDS);
  const tokensIn = `${count(rate("prompt_tokens").at(-1) ?? 0)} tokens/s in`;
  throughput.draw(rate("output_tokens"), tokensIn, { least: 10 });
  const spared = `${count(total(history, "hit_tokens"))} tokens reused`;
  hitRate.draw(rolling(history, "hit_tokens", "prompt_tokens", HIT_SECONDS), spared, { least: 1 });
}
