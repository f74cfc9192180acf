// The selected subscription's messages that wait for a retry.

import { createButton, createTableRow, formatNumber, formatTimestamp, getElement } from "./common.js";
import { MessageList } from "./message-list.js";

export const retryList = new MessageList(getElement("retry-list"), {
  path: "retries",
  field: "retries",
  noun: "waiting message",
  actions: { run: { label: "Retry all", verb: "Retry" }, "dead-letter": { label: "Give up on all", verb: "Dead-letter" } },
  createRow(tableBody, { id, subject, name, reason, attempts, next_attempt }) {
    const query = { subscription: retryList.subscription, id };
    const runRetry = () => retryList.applyAction("run", query);
    async function deadLetterRetry() {
      if (confirm(`Dead-letter message ${id} of ${query.subscription}?`)) await retryList.applyAction("dead-letter", query);
    }
    const buttons = [
      createButton("Retry now", `Retry now: ${id}`, runRetry),
      createButton("Give up", `Give up on ${id}`, deadLetterRetry, "danger"),
    ];
    const nextAttempt = new Date(next_attempt ?? NaN) <= Date.now() ? "due" : formatTimestamp(next_attempt);
    return createTableRow(tableBody, [id, nextAttempt, name ?? subject, reason, formatNumber(attempts), buttons]);
  },
});
