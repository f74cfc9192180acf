// The selected subscription's dead letters, and the dialog that shows and edits one.

import {
  callApi, createButton, createElement, createTableRow, formatNumber, formatTimestamp, getApiUrl, getElement,
  reportErrors,
} from "./common.js";
import { MessageList } from "./message-list.js";

const DETAIL_FIELDS = ["name", "url", "subject", "reason", "attempts", "position", "key", "published", "died", "size"];
const TIME_FIELDS = ["published", "died"];

const dialog = getElement("detail");
const editor = getElement("payload-editor");

let openQuery;

export const deadLetterList = new MessageList(getElement("dead-letter-list"), {
  path: "dead",
  field: "letters",
  noun: "dead letter",
  actions: { replay: { label: "Replay all", verb: "Replay" }, delete: { label: "Delete all", verb: "Permanently delete" } },
  isInUse: () => dialog.open,
  createRow(tableBody, { id, died, subject, reason, attempts }) {
    const button = createButton(id, `Open dead letter ${id}`, () => openDialog(id));
    return createTableRow(tableBody, [button, formatTimestamp(died), subject, reason, formatNumber(attempts)]);
  },
});

async function openDialog(id) {
  const query = { subscription: deadLetterList.subscription, id };
  const deadLetter = await callApi("GET", "dead/letter", query);
  const formatField = (field) => (TIME_FIELDS.includes(field) ? formatTimestamp(deadLetter[field]) : deadLetter[field]);
  const fields = DETAIL_FIELDS.filter((field) => deadLetter[field] != null);
  const payloadTitle = "url" in deadLetter ? "Request, with credentials redacted" : "Payload";
  getElement("detail-title").textContent = `Dead letter ${id}`;
  getElement("detail-fields").replaceChildren(
    ...fields.flatMap((field) => [createElement("dt", field), createElement("dd", formatField(field))]),
  );
  getElement("response-title").textContent = deadLetter.response_truncated ? "Response (cut at 4 KiB)" : "Response";
  getElement("detail-response").textContent = deadLetter.response_text;
  getElement("detail-headers").textContent = deadLetter.headers.map((header) => header.join(": ")).join("\n");
  getElement("payload-title").textContent = payloadTitle + (deadLetter.payload_truncated ? " (cut at 256 KiB)" : "");
  getElement("detail-payload").textContent = deadLetter.payload_text;
  Object.assign(getElement("download"), { href: getApiUrl("dead/payload", query), download: `dead-letter-${id}` });
  // Not `payload_text`, in which a tab is escaped.
  if (deadLetter.editable) editor.value = new TextDecoder().decode(Uint8Array.fromBase64(deadLetter.payload_base64));
  setEditing(false);
  getElement("edit").hidden = !deadLetter.editable;
  openQuery = query;
  dialog.showModal();
}

function setEditing(isEditing) {
  editor.hidden = !isEditing;
  getElement("detail-payload").hidden = getElement("edit").hidden = isEditing;
  getElement("replay").textContent = isEditing ? "Replay edited" : "Replay";
  getElement("detail-error").textContent = "";
}

// The dialog stays open after an error, which would otherwise lose an edit.
async function applyAction(action, body = null) {
  try {
    await deadLetterList.applyAction(action, openQuery, body);
  } catch (error) {
    getElement("detail-error").textContent = error.message;
    return;
  }
  dialog.close();
  getElement("dead-letters-title").focus();
}

getElement("edit").onclick = () => {
  setEditing(true);
  editor.focus();
};
getElement("replay").onclick = () => (editor.hidden ? applyAction("replay") : applyAction("replay-edited", editor.value));
getElement("delete").onclick = reportErrors(async () => {
  if (confirm(`Permanently delete dead letter ${openQuery.id} of ${openQuery.subscription}?`)) await applyAction("delete");
});
