// What has happened to the workers: lost, restarted, draining and refused.

import { $, element } from "./dom.js";

const WORDS = {
  lost: ({ id, reason }) => `${id} was lost: ${reason}`,
  draining: ({ id }) => `${id} is draining`,
  drained: ({ id }) => `${id} has drained and left`,
  restarted: ({ id, reason }) => `${id} is ready, restarted in place of ${reason}`,
  refused: ({ id, reason }) => `${id} was refused: ${reason}`,
};
const clock = new Intl.DateTimeFormat(undefined, { dateStyle: "short", timeStyle: "medium" });

let drawn = "";

export const describe = (event) => WORDS[event.kind](event);

export function drawEvents(events) {
  const latest = JSON.stringify(events);
  if (latest === drawn) return; // or a selection in the list would be lost every second
  drawn = latest;
  $("#events").hidden = !events.length;
  const row = (event) =>
    element(`li.${event.kind}`, element("time", clock.format(1000 * event.at)), describe(event));
  $("#events ol").replaceChildren(...events.map(row));
}
