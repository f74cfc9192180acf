// The subscription table, and the selected subscription's charts and recent failures.

import {
  callApi, createElement, createTableRow, formatDuration, formatNumber, formatTimestamp, getElement, pluralize,
  readLocation, reportErrors, setText, showNotice, updateLocation,
} from "./common.js";
import { deadLetterList } from "./dead-letters.js";
import { selectHistory } from "./history.js";
import { retryList } from "./retries.js";

const MIN_REFRESH_INTERVAL_MS = 1000;
const REFRESH_INTERVAL_PER_SUBSCRIPTION_MS = 5;
const STALL_TIMEOUT_MS = 3000;
const MAX_POLLED_RETRY_COUNT = 1000;
const MIN_CHART_SECONDS = 10;
const MAX_CHART_SECONDS = 120;
const MAX_ROW_COUNT = 50;
const MIN_SEARCHABLE_ROW_COUNT = 10;

const searchInput = getElement("search");
const samplesByName = new Map();
const rowsByName = new Map();

let subscriptions = [];
let selectedName = readLocation().get("subscription");
let renderedName;
let renderedFailuresVersion;

const getSelectedSubscription = () => subscriptions.find(({ name }) => name === selectedName);
const isUnhealthy = ({ severity }) => severity === "bad";

async function refreshStatus() {
  subscriptions = await callApi("GET", "status");
  subscriptions.forEach(recordSample);
  if (!getSelectedSubscription()) selectedName = (subscriptions.find(isUnhealthy) ?? subscriptions[0])?.name;
  await renderPage();
}

async function renderPage() {
  renderOverview();
  renderRows();
  const subscription = getSelectedSubscription();
  getElement("selected").hidden = !subscription;
  if (!subscription) return;
  setText(getElement("selected-name"), selectedName);
  setText(getElement("pause"), subscription.paused ? "Resume" : "Pause");
  renderChart(getElement("throughput"), samplesByName.get(selectedName), ["deliveryRate", "failureRate"]);
  renderChart(getElement("backlog"), samplesByName.get(selectedName), ["backlog"]);
  if (renderedName !== selectedName) {
    renderedName = selectedName;
    getElement("detail").close(); // Its dead letter is of another subscription.
    updateLocation({ subscription: selectedName });
    selectHistory(selectedName);
    for (const list of [retryList, deadLetterList]) list.select(selectedName);
  }
  const { state, waiting, failed, dead, died } = subscription;
  retryList.update({ version: `${state} ${waiting} ${failed} ${died}`, isLarge: waiting > MAX_POLLED_RETRY_COUNT });
  // After a replay that fails again, only `died` has changed.
  deadLetterList.update({ version: `${dead} ${died}`, total: dead });
  if (subscription.state !== "stopping") await renderFailures(subscription);
}

function recordSample({ name, delivered, failed, died, backlog }) {
  const time = performance.now() / 1000;
  const sample = { time, backlog, deliveryCount: delivered, failureCount: failed + died };
  const samples = (samplesByName.get(name) ?? []).filter((previous) => time - previous.time <= MAX_CHART_SECONDS);
  // Average over three samples: otherwise a low rate would alternate between 0 and 1.
  const baseline = samples.at(-3) ?? samples[0];
  const computeRate = (key) => (baseline ? Math.max(0, sample[key] - baseline[key]) / (time - baseline.time) : null);
  sample.deliveryRate = computeRate("deliveryCount");
  sample.failureRate = computeRate("failureCount");
  samplesByName.set(name, [...samples, sample]);
}

function renderOverview() {
  const unhealthyCount = subscriptions.filter(isUnhealthy).length;
  const suffix = unhealthyCount ? `, ${formatNumber(unhealthyCount)} unhealthy` : "";
  setText(getElement("overview"), pluralize(subscriptions.length, "subscription") + suffix);
  document.title = unhealthyCount ? `(${unhealthyCount}) shf` : "shf";
  searchInput.hidden = subscriptions.length < MIN_SEARCHABLE_ROW_COUNT && !searchInput.value;
}

// Reuse the existing row elements, so that they keep the keyboard focus.
function renderRows() {
  const searchText = searchInput.value.toLowerCase();
  const matches = subscriptions.filter(({ name, state }) => `${name} ${state}`.toLowerCase().includes(searchText));
  if (matches.length > MAX_ROW_COUNT) matches.sort((a, b) => isUnhealthy(b) - isUnhealthy(a));
  const visibleRows = matches.slice(0, MAX_ROW_COUNT).map(updateRow);
  const tableBody = getElement("subscriptions");
  for (const row of [...tableBody.rows]) if (!visibleRows.includes(row)) row.remove();
  visibleRows.forEach((row, index) => {
    if (tableBody.rows[index] !== row) tableBody.insertBefore(row, tableBody.rows[index] ?? null);
  });
  const omittedCount = matches.length - visibleRows.length;
  const note = getElement("subscriptions-note");
  note.hidden = matches.length > 0 && omittedCount === 0;
  setText(note, matches.length ? `${formatNumber(omittedCount)} more: use the search field.` : "No subscriptions match.");
}

function updateRow({ name, state, severity, reason, backlog, in_flight, waiting, dead, oldest_seconds }) {
  if (!rowsByName.has(name)) rowsByName.set(name, createRow(name));
  const row = rowsByName.get(name);
  const [nameCell, stateCell, ...numberCells] = row.cells;
  nameCell.firstChild.ariaCurrent = name === selectedName;
  stateCell.firstChild.className = `state ${severity}`;
  setText(stateCell.firstChild, state);
  setText(stateCell.lastChild, reason);
  const numbers = [samplesByName.get(name).at(-1).deliveryRate, backlog, in_flight, waiting, dead].map(formatNumber);
  [...numbers, formatDuration(oldest_seconds)].forEach((text, index) => setText(numberCells[index], text));
  return row;
}

function createRow(name) {
  const button = createElement("button", name);
  button.onclick = reportErrors(() => {
    if (name !== selectedName) history.replaceState(null, "", "#"); // The filters were for another subscription.
    selectedName = name;
    getElement("selected").scrollIntoView({ block: "nearest" });
    return renderPage();
  });
  return createTableRow(getElement("subscriptions"), [button, [createElement("span"), createElement("small")]]);
}

// Draw one line for each of `seriesKeys`. The first also gets the filled area and the current value.
// The time axis grows with `samples`, up to MAX_CHART_SECONDS.
function renderChart(chart, samples, seriesKeys) {
  const [primaryKey] = seriesKeys;
  const now = samples.at(-1).time;
  const peak = Math.max(0, ...seriesKeys.flatMap((key) => samples.map((sample) => sample[key])));
  const points = samples.filter((sample) => sample[primaryKey] != null);
  const spanSeconds = Math.max(MIN_CHART_SECONDS, now - (points[0]?.time ?? now));
  const getX = (point) => 100 - (100 * (now - point.time)) / spanSeconds;
  const buildPath = (key) => points.map((point) => `${getX(point)},${100 - (100 * point[key]) / (peak || 1)}`).join(" L");
  const [area, ...lines] = chart.querySelectorAll("path");
  area.setAttribute("d", points.length ? `M${getX(points[0])},100 L${buildPath(primaryKey)} V100` : "");
  lines.forEach((line, index) => line.setAttribute("d", points.length ? `M${buildPath(seriesKeys[index])}` : ""));
  setText(chart.querySelector("b"), formatNumber(samples.at(-1)[primaryKey]));
  setText(chart.querySelector("small"), `last ${formatDuration(spanSeconds)}, peak ${formatNumber(peak)}`);
}

async function renderFailures({ name, failed, died }) {
  const version = `${name} ${failed + died}`;
  if (version === renderedFailuresVersion) return;
  const failures = await callApi("GET", "failures", { subscription: name });
  if (name !== selectedName) return;
  renderedFailuresVersion = version;
  getElement("failures").replaceChildren(...failures.map(createFailureRow));
  getElement("failures-table").hidden = !failures.length;
  getElement("no-failures").hidden = failures.length > 0;
}

function createFailureRow({ time, subject, message, attempt, cause, response, next_try }) {
  const description = `${subject} #${message}, attempt ${attempt}`;
  return createTableRow(getElement("failures"), [formatTimestamp(time), description, cause, response, next_try]);
}

function showBanner(cause) {
  setText(getElement("offline"), `This data is stale. ${cause}`);
  getElement("offline").hidden = false;
}

function describeError({ status, message }) {
  if (status === 401) return "The daemon rejects this page's token: reload the page to enter the new one.";
  return status ? `The daemon responds with an error: ${message}` : "The daemon is not responding.";
}

async function runRefreshLoop() {
  const stallTimer = setTimeout(showBanner, STALL_TIMEOUT_MS, "The daemon is not responding.");
  try {
    if (!document.hidden) {
      await refreshStatus();
      getElement("offline").hidden = true;
    }
  } catch (error) {
    showBanner(describeError(error));
  }
  clearTimeout(stallTimer);
  // The cost of a status request grows with the number of subscriptions.
  const interval = Math.max(MIN_REFRESH_INTERVAL_MS, subscriptions.length * REFRESH_INTERVAL_PER_SUBSCRIPTION_MS);
  setTimeout(runRefreshLoop, interval);
}

searchInput.oninput = renderRows;
window.onhashchange = reportErrors(() => {
  [selectedName, renderedName] = [readLocation().get("subscription"), undefined];
  return refreshStatus();
});
getElement("pause").onclick = reportErrors(async (event) => {
  if (event.detail > 1) return; // The second click of a double-click would undo the first.
  const action = getSelectedSubscription().paused ? "resume" : "pause";
  const { paused } = await callApi("POST", action, { subscription: selectedName });
  showNotice(paused ? "Paused in this process only." : "Resumed.");
  await refreshStatus();
});
runRefreshLoop();
