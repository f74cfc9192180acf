// A list of dead letters or retries, with filters, pages and bulk actions. Each request scans the broker.

import {
  callApi, formatNumber, normalizeTime, pluralize, readLocation, reportErrors, showNotice, updateLocation,
} from "./common.js";

const PAGE_SIZE = 50;
const MIN_RELOAD_INTERVAL_MS = 3000;

export class MessageList {
  subscription;
  #options;
  #section;
  #form;
  #tableBody;
  #filters = {};
  #skip = 0;
  #latestRequestId = 0;
  #knownTotal = null;
  #matchCount = null;
  #lastLoad = { timestamp: 0, version: null };

  // `path` is that of the API, and `field` has the rows in its response. `actions` maps each bulk action to its
  // button's `label` and its prompt's `verb`. `isInUse` returns whether a reload would disturb the user.
  constructor(section, options) {
    [this.#section, this.#options] = [section, options];
    this.#form = section.querySelector("form");
    this.#tableBody = section.querySelector("tbody");
    this.#form.onsubmit = (event) => {
      event.preventDefault();
      this.#applyFilters();
    };
    this.#find(".previous-page").onclick = () => this.#turnPage(-PAGE_SIZE);
    this.#find(".next-page").onclick = () => this.#turnPage(PAGE_SIZE);
    for (const button of section.querySelectorAll("[data-action]")) {
      button.onclick = reportErrors(() => this.#applyBulkAction(button.dataset.action));
    }
  }

  // Show `subscription`, with the filters in the page's URL.
  select(subscription) {
    const parameters = readLocation();
    for (const input of this.#form.querySelectorAll("input")) input.value = parameters.get(this.#getKey(input.name)) ?? "";
    [this.subscription, this.#knownTotal] = [subscription, null];
    this.#lastLoad = { timestamp: Date.now(), version: null };
    this.#render([], false, "Loading…");
    this.#applyFilters();
  }

  // Handle a new status. Reload if `version` has changed, unless that is expensive or the user is busy here.
  update({ version, total = null, isLarge = false }) {
    this.#knownTotal = total;
    const lastLoad = this.#lastLoad;
    lastLoad.version ??= version;
    if (version === lastLoad.version || Date.now() - lastLoad.timestamp < MIN_RELOAD_INTERVAL_MS) return;
    const isInUse = this.#options.isInUse?.() || this.#tableBody.matches(":focus-within, :hover");
    const isExpensive = this.#skip > 0 || this.#hasFilters || isLarge;
    if (this.#tableBody.rows.length && (isInUse || isExpensive)) return;
    this.#lastLoad = { timestamp: Date.now(), version };
    this.#loadPage(0);
  }

  async applyAction(action, query, body = null) {
    const result = await callApi("POST", `${this.#options.path}/${action}`, query, body);
    const [[field, count]] = Object.entries(result);
    showNotice(`${formatNumber(count)} ${field.replace("_", "-")}.`);
    this.#find("h3").focus(); // The reload removes the focused button.
    this.#matchCount = this.#knownTotal = null;
    await this.#loadPage(this.#skip);
  }

  get #hasFilters() {
    return Object.keys(this.#filters).length > 0;
  }

  #find(selector) {
    return this.#section.querySelector(selector);
  }

  #getKey(filterName) {
    return `${this.#options.path}.${filterName}`;
  }

  #applyFilters() {
    const entries = [...new FormData(this.#form)].map(([name, value]) => [name, value.trim()]);
    updateLocation(Object.fromEntries(entries.map(([name, value]) => [this.#getKey(name), value])));
    this.#filters = Object.fromEntries(entries.filter(([, value]) => value));
    if (this.#filters.since) this.#filters.since = normalizeTime(this.#filters.since);
    return this.#loadPage(0);
  }

  async #turnPage(offset) {
    await this.#loadPage(Math.max(0, this.#skip + offset));
    this.#find("table").focus({ preventScroll: true });
    this.#section.scrollIntoView({ block: "start" });
  }

  async #loadPage(skip) {
    const { path, field, noun } = this.#options;
    const requestId = ++this.#latestRequestId;
    const query = { subscription: this.subscription, ...this.#filters };
    if (skip === 0) this.#matchCount = null;
    try {
      const { [field]: rows, more: hasMore } = await callApi("GET", path, { ...query, skip });
      if (requestId !== this.#latestRequestId) return;
      if (skip > 0 && !rows.length) return this.#loadPage(0);
      this.#skip = skip;
      this.#render(rows, hasMore, this.#hasFilters ? `No ${noun}s match.` : `No ${noun}s.`);
      this.#renderRange(rows.length, hasMore, query, requestId);
    } catch (error) {
      if (requestId !== this.#latestRequestId) return;
      this.#render([], false, error.message);
      // Only an invalid filter would fail again.
      if (error.status !== 400) this.#lastLoad.version = "failed";
    }
  }

  #render(rows, hasMore, emptyText) {
    const { createRow, actions } = this.#options;
    this.#tableBody.replaceChildren(...rows.map((row) => createRow(this.#tableBody, row)));
    this.#find("table").hidden = this.#find(".actions").hidden = !rows.length;
    Object.assign(this.#find(".empty"), { hidden: rows.length > 0, textContent: emptyText });
    this.#find(".previous-page").hidden = this.#skip === 0;
    this.#find(".next-page").hidden = !hasMore;
    for (const button of this.#section.querySelectorAll("[data-action]")) {
      button.textContent = actions[button.dataset.action].label + (this.#hasFilters ? " matching" : "");
    }
  }

  async #renderRange(rowCount, hasMore, query, requestId) {
    const end = this.#skip + rowCount;
    const range = `${formatNumber(this.#skip + 1)}–${formatNumber(end)}`;
    this.#find(".range").textContent = range;
    let total = hasMore ? this.#matchCount ?? (this.#hasFilters ? null : this.#knownTotal) : end;
    total ??= (await callApi("GET", `${this.#options.path}/count`, query).catch(() => ({}))).count;
    if (total == null || requestId !== this.#latestRequestId) return;
    this.#matchCount = total;
    this.#find(".range").textContent = `${range} of ${formatNumber(Math.max(total, end))}`;
  }

  async #applyBulkAction(action) {
    const { path, actions } = this.#options;
    // Use the form's current values, even if they were not submitted.
    const pageLoaded = this.#applyFilters();
    // Captured before the first await, because the user can change both during the requests.
    const query = { subscription: this.subscription, ...this.#filters, all: true };
    const noun = (this.#hasFilters ? "matching " : "") + this.#options.noun;
    await pageLoaded; // RabbitMQ allows one scan at a time.
    // The snapshot limits the action to the messages that the prompt counts.
    const { count, snapshot } = await callApi("POST", `${path}/snapshot`, query);
    if (!count) return showNotice(`No ${noun}s.`);
    if (confirm(`${actions[action].verb} ${pluralize(count, noun)} of ${query.subscription}?`)) {
      await this.applyAction(action, { subscription: query.subscription, snapshot });
    }
  }
}
