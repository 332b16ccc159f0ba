// Keeps the playground's fields and conversation in this tab, so that a reload loses nothing.

import { $ } from "./dom.js";

const ITEM = `kvrelay playground ${location.pathname}`;
const FIELDS = ["system", "schema", "temperature", "max-tokens", "message"];

export function saveDraft(turns) {
  const values = FIELDS.map((id) => $(`#${id}`).value);
  try {
    sessionStorage.setItem(ITEM, JSON.stringify({ values, turns }));
  } catch {
    forgetDraft(); // it is larger than the browser allows, and an older one would mislead
  }
}

/** Fills the fields, and returns the conversation's turns. */
export function loadDraft() {
  const { values = [], turns = [] } = JSON.parse(sessionStorage.getItem(ITEM)) ?? {};
  values.forEach((value, at) => ($(`#${FIELDS[at]}`).value = value));
  return turns;
}

export const forgetDraft = () => sessionStorage.removeItem(ITEM);
