// Finds a message of the selected subscription by its ID or sequence, and shows its attempts as a timeline.

import { callApi, createElement, formatNumber, formatTimestamp, getElement, readLocation, updateLocation } from "./common.js";

const SEVERITIES = { delivered: "good", filtered: "muted", failed: "slow", dead: "bad" };
const SEQUENCE_PATTERN = /^\d{1,20}(-\d{1,20})?$/;

const input = getElement("message-id");

let subscription;
let latestRequestId = 0;

// Show `subscriptionName`, with the search in the page's URL.
export function selectHistory(subscriptionName) {
  subscription = subscriptionName;
  input.value = readLocation().get("message") ?? "";
  searchHistory();
}

async function searchHistory() {
  const [id, requestId] = [input.value.trim(), ++latestRequestId];
  updateLocation({ message: id });
  renderTimeline([], id ? "Searching…" : "");
  if (!id) return;
  const [attempts, note] = await findAttempts(id).catch((error) => [[], error.message]);
  if (requestId === latestRequestId) renderTimeline(attempts, note);
}

async function findAttempts(id) {
  for (const parameter of SEQUENCE_PATTERN.test(id) ? ["id", "sequence"] : ["id"]) {
    const { attempts, more: hasMore } = await callApi("GET", "history", { subscription, [parameter]: id });
    if (!attempts.length) continue;
    const notes = [
      parameter === "sequence" && `No message has the ID ${id}. This one has that sequence.`,
      hasMore && `These are the first ${formatNumber(attempts.length)} attempts: shf history shows all.`,
    ];
    return [attempts, notes.filter(Boolean).join(" ")];
  }
  return [[], `No attempt is recorded for ${id}.`];
}

function renderTimeline(attempts, note) {
  getElement("timeline").replaceChildren(...attempts.map(createTimelineItem));
  Object.assign(getElement("history-note"), { hidden: !note, textContent: note });
}

function createTimelineItem({ time, sequence, subject, attempt, outcome, status, duration, reason, response }) {
  const item = createElement("li", "", SEVERITIES[outcome]);
  const heading = createElement("p");
  const result = reason || (status ? `status ${status}` : "");
  heading.append(createElement("span", outcome, "state"), createElement("span", result, "result"));
  const details = [formatTimestamp(time), `${subject} #${sequence}`, `attempt ${attempt}`];
  if (duration != null) details.push(`${formatNumber(duration * 1000)} ms`);
  item.append(heading, createElement("small", details.join(" · ")));
  if (response) item.append(Object.assign(createElement("pre", response), { tabIndex: 0 }));
  return item;
}

getElement("history-form").onsubmit = (event) => {
  event.preventDefault();
  searchHistory();
};
