// Which role to scale, and the stages of a request: the queue, prefill and decode.

import { $, bar, count, element, percent, plural, setShare, setText } from "./dom.js";
import { describe } from "./events.js";
import { Plot } from "./plot.js";

const GAUGE_MARK = 0.8; // where cluster.css draws a pressure of 1

const PREFILL_SHORT = "Prompts arrive faster than they are computed.";
const DECODE_SHORT = "The decode workers are short of KV, of slots, or of time for short prompts.";
const ADVICE = {
  none: ["Both roles have room", "Nothing needs scaling at this load."],
  prefill: ["Add a prefill worker", PREFILL_SHORT],
  decode: ["Add a decode worker", DECODE_SHORT],
  both: ["Add workers of both roles", `${PREFILL_SHORT} ${DECODE_SHORT}`],
  no_decode: ["No decode worker is ready", "Requests cannot run until one has loaded the model."],
};

class QueueCard {
  #waiting = element("span");
  #running = element("p.muted");
  #plot = new Plot(count);
  card = element(
    "section.card.stage.queue",
    element("header", element("h2", "Queue")),
    element("p.figure", this.#waiting, element("small", "waiting")),
    this.#running,
    this.#plot.element,
  );

  draw(feed) {
    setText(this.#waiting, count(feed.waiting));
    setText(this.#running, `${count(feed.running)} running`);
    this.#plot.draw(feed.history.map((sample) => sample.waiting ?? 0), { least: 2 });
  }
}

class RoleCard {
  #ready = element("span.muted");
  #pressure = element("span");
  #fill = element("i");
  #signal = element("p.muted");
  #workers = element("ul.workers");

  constructor(role, title) {
    this.role = role;
    this.card = element(
      `section.card.stage.${role}`,
      element("header", element("h2", title), this.#ready),
      element("p.figure", this.#pressure, element("small", "pressure; add a worker at 100%")),
      element("div.gauge", element("div.bar", this.#fill)),
      this.#signal,
      this.#workers,
    );
  }

  draw(feed, signal) {
    const { pressure, ready, workers, count: known } = feed.roles[this.role];
    const listed = workers.length < known ? `, ${workers.length} listed` : "";
    this.card.classList.toggle("is-short", [this.role, "both"].includes(feed.advice));
    setText(this.#ready, known ? `${ready} of ${known} ready${listed}` : "no workers");
    setText(this.#pressure, percent(pressure));
    setShare(this.#fill, GAUGE_MARK * pressure);
    setText(this.#signal, signal);
    this.#workers.replaceChildren(...workers.map((each) => workerRow(each, feed.page_size)));
  }
}

function workerRow({ id, host, state, running, slots, backlog_tokens, pages }, pageSize) {
  const share = (part) => part / (pages.total || 1);
  const tokens = (part) => count(part * pageSize);
  const pool = `${percent(share(pages.pinned))} in use, ${percent(share(pages.cached))} cached`;
  const row = element(
    "li.worker",
    element("b", id),
    element("span.muted", state === "ready" ? `${count(running)} running · ${pool}` : state),
    bar(["", share(pages.pinned)], [".idle", share(pages.cached)]),
  );
  row.title =
    `${id} on ${host}: ${running} of ${slots} slots, ` +
    `${plural(backlog_tokens, "prompt token")} owed. ` +
    `Of ${tokens(pages.total)} tokens, ${tokens(pages.pinned)} are in use ` +
    `and ${tokens(pages.cached)} cached.`;
  return row;
}

const queue = new QueueCard();
const prefill = new RoleCard("prefill", "Prefill");
const decode = new RoleCard("decode", "Decode");
$("#stages").append(queue.card, prefill.card, decode.card);

export function showAdvice(kind, headline, reason) {
  $("#advice").dataset.advice = kind;
  setText($("#advice h2"), headline);
  setText($("#advice p"), reason);
}

function drawAdvice({ advice, trouble, roles }) {
  if (advice !== "none" || !trouble) return showAdvice(advice, ...ADVICE[advice]);
  const left = `${plural(roles[trouble.role].ready, `${trouble.role} worker`)} ready.`;
  showAdvice("trouble", describe(trouble), left);
}

export function drawStages(feed) {
  const { queued_prompt_tokens, decode_prompt_tokens } = feed.signals;
  const { decode_pool_use, decode_slot_use } = feed.signals;
  const where = feed.roles.prefill.ready ? "" : ", by the decode workers";
  drawAdvice(feed);
  queue.draw(feed);
  prefill.draw(feed, `Now ${plural(queued_prompt_tokens, "prompt token")} to compute${where}`);
  const [pool, slots] = [decode_pool_use, decode_slot_use].map(percent);
  const own = `${plural(decode_prompt_tokens, "prompt token")} to compute`;
  decode.draw(feed, `Now ${pool} of KV and ${slots} of slots in use, and ${own}`);
}
