// One reply in the playground: its text, tinted by where each token came from, and its timeline.

import { bar, count, duration, element, percent, plural } from "./dom.js";

const PHASES = ["queue", "prefill", "decode"];

export class ReplyView {
  #thought = element("p.thought");
  #text = element("p.text");
  element = element("article.reply", this.#thought, this.#text);
  #finishReason = null;

  constructor(isJson) {
    this.element.classList.toggle("is-json", isJson);
    this.element.ariaBusy = "true";
  }

  get text() {
    return this.#text.textContent;
  }

  take({ choices: [choice], usage, stats }) {
    if (usage) this.element.append(timeline(usage, stats, this.#finishReason));
    if (!choice) return;
    this.#finishReason = choice.finish_reason;
    if (choice.delta?.reasoning_content) this.#thought.append(choice.delta.reasoning_content);
    let rest = choice.text ?? choice.delta.content ?? "";
    for (const { origin, text } of choice.token_origins) {
      this.#write(origin, text);
      rest = rest.slice(text.length);
    }
    this.#write("sampled", rest); // what was held back until the end
  }

  /** For a reply from before the page was loaded, whose timeline is gone. */
  static of(text) {
    const view = new ReplyView(false);
    view.#write("sampled", text);
    view.end(null);
    return view;
  }

  /** `note` is an element that says why it ended early. */
  end(note) {
    if (note) this.element.append(note);
    this.element.ariaBusy = "false";
  }

  #write(origin, text) {
    if (!text) return;
    if (this.#text.lastChild?.className !== origin) this.#text.append(element(`span.${origin}`));
    this.#text.lastChild.append(text);
  }
}

function legend(...entries) {
  const item = ([hue, label, value]) =>
    element("li", element(`i.${hue}`), `${label} `, element("b", value));
  return element("ul.legend", ...entries.map(item));
}

/** Forced tokens can come with the first, so their time is that of the prompt's step too. */
function speed(tokens, { prefill_ms, decode_ms, forced_tokens }) {
  if (forced_tokens || !decode_ms) return (1000 * tokens) / (prefill_ms + decode_ms);
  return (1000 * (tokens - 1)) / decode_ms;
}

function timeline(usage, stats, finishReason) {
  const times = PHASES.map((phase) => [phase, stats[`${phase}_ms`]]);
  const whole = times.reduce((sum, [, ms]) => sum + ms, 0);
  const phases = bar(...times.map(([phase, ms]) => [`.${phase}`, ms / whole]));
  phases.classList.add("phases");
  const cached = usage.prompt_tokens_details.cached_tokens;
  const share = cached / usage.prompt_tokens;
  const prompt = plural(usage.prompt_tokens, "prompt token");
  const tokens = usage.completion_tokens;
  const facts = [
    `${plural(tokens, "token")} in ${plural(stats.model_steps, "step")}`,
    tokens > 1 && `${count(speed(tokens, stats))} tokens/s`,
    stats.forced_tokens && `${count(stats.forced_tokens)} forced`,
    stats.accepted_tokens && `${count(stats.accepted_tokens)} drafted`,
    stats.resumes && `resumed ${plural(stats.resumes, "time")}`,
    finishReason === "length" && "cut at the limit",
  ];
  const made = element(
    "div.timeline",
    phases,
    legend(...times.map(([phase, ms]) => [phase, phase, duration(ms)])),
    bar([".cached", share]),
    legend(["cached", "cached", `${percent(share)} of ${prompt}`]),
    element("p.muted", facts.filter(Boolean).join(" · ")),
  );
  made.title = [stats.prefill_worker, stats.decode_worker].filter(Boolean).join(" → ");
  return made;
}
