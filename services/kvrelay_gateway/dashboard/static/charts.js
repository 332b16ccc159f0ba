// Time to first token, token gap, throughput and hit rate.

import { $, count, duration, element, percent, setText } from "./dom.js";
import { Plot } from "./plot.js";

const MEDIAN_SECONDS = 10; // over which the gateway takes its percentiles
const RATE_SECONDS = 5;
const HIT_SECONDS = 30;

class Chart {
  #value = element("span", "–");
  #note = element("p.muted");

  constructor(title, hue, unit, format, seconds) {
    this.seconds = seconds;
    this.format = format;
    this.plot = new Plot(format);
    const figure = element("p.figure", this.#value, element("small", `${unit}, last ${seconds} s`));
    const parts = [element("h2", title), figure, this.#note, this.plot.element];
    $("#charts").append(element(`section.card.chart.${hue}`, ...parts));
  }

  /** `latest` is the figure for its window, or null if nothing happened in that. */
  draw(values, latest, note, options) {
    setText(this.#value, latest === null ? "–" : this.format(latest));
    setText(this.#note, latest === null ? "no requests lately" : note);
    this.plot.draw(values, options);
  }
}

const firstToken = new Chart("Time to first token", "prefill", "median", duration, MEDIAN_SECONDS);
const tokenGap = new Chart("Token gap", "decode", "median", duration, MEDIAN_SECONDS);
const throughput = new Chart("Throughput", "decode", "tokens/s out", count, RATE_SECONDS);
const hitRate = new Chart("Cache hit rate", "cached", "of prompt tokens", percent, HIT_SECONDS);

function drawDurations(chart, history, field) {
  const [medians, tail] = [0, 1].map((at) => history.map((sample) => sample[field]?.[at] ?? null));
  const latest = (values) => values.slice(-chart.seconds).findLast((x) => x !== null) ?? null;
  const note = `95th percentile ${duration(latest(tail) ?? 0)}`;
  chart.draw(medians, latest(medians), note, { tail, least: 1 });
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
  const output = rate("output_tokens");
  throughput.draw(output, output.at(-1) || null, tokensIn, { least: 10 });
  const hits = rolling(history, "hit_tokens", "prompt_tokens", HIT_SECONDS);
  const spared = `${count(total(history.slice(-HIT_SECONDS), "hit_tokens"))} tokens reused`;
  hitRate.draw(hits, hits.at(-1) ?? null, spared, { least: 1 });
}
