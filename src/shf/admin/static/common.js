// Helpers for the page's modules. Data from the daemon enters the DOM only as text, never as markup.

const GET_TIMEOUT_MS = 30_000;
const NOTICE_DURATION_MS = 6000;
const DURATION_UNITS = [[86400, "d"], [3600, "h"], [60, "m"]];

export const getElement = (id) => document.getElementById(id);

export function getApiUrl(path, query) {
  // Not relative to the document's URL, which may contain a password: fetch rejects such URLs.
  return new URL(`api/${path}?${new URLSearchParams(query)}`, location.origin + location.pathname);
}

// An error has `status` if the daemon responded.
export async function callApi(method, path, query = {}, body = null) {
  const signal = method === "GET" ? AbortSignal.timeout(GET_TIMEOUT_MS) : null;
  const headers = { "X-Requested-With": "fetch" };
  const response = await fetch(getApiUrl(path, query), { method, body, headers, signal });
  const content = await response.json().catch(() => ({ error: `status ${response.status}` }));
  if (!response.ok) throw Object.assign(new Error(content.error), { status: response.status });
  return content;
}

// The URL's fragment has the selected subscription, the filters and the search, so that a reload keeps them.
export const readLocation = () => new URLSearchParams(location.hash.slice(1));

export function updateLocation(values) {
  const parameters = readLocation();
  for (const [name, value] of Object.entries(values)) value ? parameters.set(name, value) : parameters.delete(name);
  history.replaceState(null, "", `#${parameters}`);
}

export function createButton(text, label, handler, className = "") {
  return Object.assign(createElement("button", text, className), { ariaLabel: label, onclick: reportErrors(handler) });
}

export function createElement(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// Skip unchanged text: assigning it would clear the user's text selection.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Create a row for `tableBody`. Each cell gets the class and the label of its column header.
export function createTableRow(tableBody, cellContents) {
  const row = createElement("tr");
  [...tableBody.parentElement.tHead.rows[0].cells].forEach((header, index) => {
    const cell = row.appendChild(createElement("td", "", header.className));
    cell.dataset.label = header.textContent;
    cell.append(...[cellContents[index] ?? []].flat());
  });
  return row;
}

let noticeTimer;
export function showNotice(text) {
  getElement("notice").textContent = text;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (getElement("notice").textContent = ""), NOTICE_DURATION_MS);
}

// Wrap an async event handler, so that its error is shown as a notice.
export const reportErrors = (handler) => (event) => handler(event).catch((error) => showNotice(error.message));

export const formatNumber = (number) =>
  number == null ? "–" : number.toLocaleString("en", { maximumFractionDigits: number < 10 ? 1 : 0 });

export const pluralize = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

export function formatDuration(seconds) {
  if (seconds == null) return "–";
  const [unitSeconds, suffix] = DURATION_UNITS.find(([length]) => seconds >= 2 * length) ?? [1, "s"];
  return `${Math.floor(seconds / unitSeconds)}${suffix}`;
}

// In UTC, like the logs and the commands.
export function formatTimestamp(timestamp) {
  return timestamp ? `${timestamp.slice(0, 10)} ${timestamp.slice(11, 19)} UTC` : "–";
}

// Return `text` for the API, which would read a time without a zone in the daemon's own.
export function normalizeTime(text) {
  const match = text.match(/^(\d{4}-\d\d-\d\d)(?:[ T]([\d:.]+))? *(?:UTC)?$/i);
  return match ? `${match[1]}T${match[2] ?? "00:00"}Z` : text;
}
