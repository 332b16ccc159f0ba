// Reads the feed once a second and hands it to the panels; asks for a key if one is needed.

import { key, readFeed } from "./api.js";
import { drawCharts } from "./charts.js";
import { $, setText } from "./dom.js";
import { drawEvents } from "./events.js";
import { forgetEverything, setUpPlayground } from "./playground.js";
import { drawStages, showAdvice } from "./stages.js";
import { drawTree } from "./tree.js";

const POLL_MS = 1000;
const LINK_WORDS = { live: "Live", lost: "Reconnecting", locked: "Locked" };
const THEMES = ["auto", "light", "dark"];

let timer;
let latestPoll = 0;

async function poll() {
  clearTimeout(timer);
  const thisPoll = ++latestPoll;
  const [outcome] = await Promise.allSettled([readFeed()]);
  if (thisPoll !== latestPoll) return; // its key may have been forgotten since
  if (outcome.reason?.status === 401) return askForKey(key.get() ? "That key was refused." : "");
  if (!document.hidden) timer = setTimeout(poll, POLL_MS);
  if (outcome.value) return draw(outcome.value);
  setLink("lost");
  showAdvice("lost", "The gateway does not answer", "These are its last figures. Trying again.");
}

function draw(feed) {
  setLink("live");
  $("main").hidden = false;
  $("#key-form").hidden = true;
  $("#forget-key").hidden = !key.get();
  setText($("#model"), feed.model);
  document.title = `kvrelay · ${feed.model}`;
  drawStages(feed);
  drawEvents(feed.events);
  drawCharts(feed.history);
  drawTree(feed);
  setUpPlayground(feed.has_chat_template, poll);
}

function setLink(state) {
  document.body.dataset.link = state;
  setText($("#link"), LINK_WORDS[state]);
}

function askForKey(problem) {
  clearTimeout(timer);
  latestPoll++;
  key.forget();
  forgetEverything();
  setLink("locked");
  $("main").hidden = $("#forget-key").hidden = true;
  $("#key-form").hidden = false;
  $("#key-error").textContent = problem;
  $("#key").focus();
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  $("#theme").textContent = `Theme: ${theme}`;
  localStorage.setItem("kvrelay theme", theme);
}

$("#key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const given = $("#key").value.trim();
  $("#key").value = "";
  if (!/^[!-~]+$/.test(given)) return askForKey("A key is ASCII, with no spaces.");
  key.set(given);
  poll();
});
$("#forget-key").addEventListener("click", () => askForKey(""));
$("#theme").addEventListener("click", () => {
  const next = THEMES.indexOf(document.documentElement.dataset.theme) + 1;
  setTheme(THEMES[next % THEMES.length]);
});
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && $("#key-form").hidden) poll();
});

setTheme(localStorage.getItem("kvrelay theme") ?? "auto");
poll();
