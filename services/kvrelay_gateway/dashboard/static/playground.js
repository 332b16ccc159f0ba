// A chat with the served model, or plain completions if it has no chat template.

import { stream } from "./api.js";
import { $, element, setText } from "./dom.js";
import { forgetDraft, loadDraft, saveDraft } from "./drafts.js";
import { ReplyView } from "./reply.js";

const EXAMPLE_SCHEMA = {
  type: "object",
  properties: {
    city_name: { type: "string", maxLength: 40 },
    country_name: { type: "string", maxLength: 40 },
    population_in_millions: { type: "integer", minimum: 0, maximum: 50 },
    is_on_the_coast: { type: "boolean" },
  },
  required: ["city_name", "country_name", "population_in_millions", "is_on_the_coast"],
  additionalProperties: false,
};
const CHAT_HINT = "Send a message, and then another. The second finds the first in the cache.";
const COMPLETION_HINT = "This model has no chat template, so it continues the text that you send.";
const NEAR_END_PX = 40;

const transcript = $("#transcript");
let turns = loadDraft();
let inFlight = null; // its AbortController
let canChat = true;
let onReplyEnd = () => {};

export function setUpPlayground(hasChatTemplate, afterEachReply) {
  [canChat, onReplyEnd] = [hasChatTemplate, afterEachReply];
  $("#system-field").hidden = !canChat;
  setText($("#hint"), canChat ? CHAT_HINT : COMPLETION_HINT);
}

function clearConversation() {
  inFlight?.abort();
  turns = [];
  transcript.replaceChildren();
}

/** Leaves nothing for whoever gives the next key. */
export function forgetEverything() {
  clearConversation();
  $("#composer").reset();
  $("#form-error").textContent = "";
  showWhatIsOn();
  forgetDraft();
}

function showWhatIsOn() {
  const on = { "system prompt on": $("#system"), "schema on": $("#schema") };
  const labels = Object.keys(on).filter((label) => on[label].value.trim());
  setText($("#settings-on"), labels.map((label) => `· ${label}`).join(" "));
}

function onEdit() {
  showWhatIsOn();
  saveDraft(turns);
}

/** People also paste OpenAI's `response_format`, or the `{name, schema}` inside it. */
function unwrap(pasted) {
  const named = pasted?.json_schema ?? pasted;
  const isWrapper = named?.schema && !("properties" in named);
  return isWrapper ? named.schema : pasted;
}

/** Throws an error that names the field that is wrong. */
function readSettings() {
  for (const field of [$("#temperature"), $("#max-tokens")]) {
    const name = field.labels[0].textContent.trim();
    if (!field.checkValidity()) throw new Error(`${name}: ${field.validationMessage}`);
  }
  const settings = {
    temperature: $("#temperature").valueAsNumber,
    max_tokens: $("#max-tokens").valueAsNumber,
  };
  const text = $("#schema").value.trim();
  if (!text) return settings;
  try {
    const json_schema = { name: "reply", schema: unwrap(JSON.parse(text)) };
    return { ...settings, response_format: { type: "json_schema", json_schema } };
  } catch (error) {
    throw new Error(`The schema is not JSON: ${error.message}`);
  }
}

function request(text, settings) {
  const body = {
    ...settings,
    stream: true,
    stream_options: { include_usage: true },
    return_token_origins: true,
  };
  if (!canChat) return ["v1/completions", { ...body, prompt: text }];
  const system = $("#system").value.trim();
  const opening = system ? [{ role: "system", content: system }] : [];
  const messages = [...opening, ...turns, { role: "user", content: text }];
  return ["v1/chat/completions", { ...body, messages }];
}

/** Follows the end of the transcript, unless the reader has scrolled away from it. */
function keepingEnd(change) {
  const { scrollHeight, scrollTop, clientHeight } = transcript;
  change();
  if (scrollHeight - scrollTop - clientHeight < NEAR_END_PX) {
    transcript.scrollTop = transcript.scrollHeight;
  }
}

function whyItEnded(error) {
  if (error.name === "AbortError") return element("p.muted", "Stopped.");
  const isNetwork = error instanceof TypeError;
  return element("p.error", isNetwork ? "The gateway cannot be reached." : error.message);
}

async function send(text, settings) {
  const conversation = turns; // Clear starts another, which this reply must stay out of
  const reply = new ReplyView("response_format" in settings);
  transcript.append(element("p.user.text", text), reply.element);
  transcript.scrollTop = transcript.scrollHeight;
  inFlight = new AbortController();
  $("#send").textContent = "Stop";
  let note = null;
  try {
    for await (const chunk of stream(...request(text, settings), inFlight.signal)) {
      keepingEnd(() => reply.take(chunk));
    }
  } catch (error) {
    note = whyItEnded(error);
  }
  keepingEnd(() => reply.end(note));
  inFlight = null;
  $("#send").textContent = "Send";
  if (conversation !== turns) return;
  if (reply.text || !note) {
    turns.push({ role: "user", content: text }, { role: "assistant", content: reply.text });
  } else {
    $("#message").value ||= text; // to be sent again
  }
  onEdit();
  onReplyEnd();
}

// The button changes its meaning at a click, so the second of a double click must do nothing.
$("#send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
$("#composer").addEventListener("input", onEdit);
$("#composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = $("#message").value;
  if (inFlight) return inFlight.abort();
  if (!text.trim()) return;
  try {
    send(text, readSettings());
    $("#message").value = $("#form-error").textContent = "";
  } catch (error) {
    $("#form-error").textContent = error.message;
    $("#settings").open = true;
  }
});
$("#message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!inFlight) $("#composer").requestSubmit();
});
$("#playground").addEventListener("keydown", (event) => {
  if (event.key === "Escape") inFlight?.abort();
});
$("#clear").addEventListener("click", () => {
  clearConversation();
  onEdit();
});
$("#example").addEventListener("click", () => {
  const [example, typed] = [JSON.stringify(EXAMPLE_SCHEMA, null, 2), $("#schema").value.trim()];
  if (typed && typed !== example) {
    return setText($("#form-error"), "Your schema is kept. Empty its box to get the example.");
  }
  $("#schema").value = example;
  $("#message").value ||= "Describe Lisbon.";
  $("#form-error").textContent = "";
  onEdit();
});

for (const { role, content } of turns) {
  const isUser = role === "user";
  transcript.append(isUser ? element("p.user.text", content) : ReplyView.of(content).element);
}
showWhatIsOn();
