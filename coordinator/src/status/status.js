// Polls status.json and renders it. Data is inserted only as text nodes and attribute values, never as markup.

const POLL_INTERVAL_MS = 2000;
const TIMEOUT_MS = 15000;
const MAX_SHOWN = { tables: 200, workers: 100, aggregates: 20 };
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const STATE_ORDER = ["failed", "running", "pending", "cancelled", "superseded", "succeeded"];

const getElement = (id) => document.getElementById(id);

// DOM construction and patching

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) if (value != null) element.setAttribute(name, value);
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

const html = (tag, attributes = {}, ...children) => populateElement(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const renderInto = (id, ...children) => patchChildren(getElement(id), html("div", {}, children));

/** Keys each child by its tag and `data-key`, or else by its index among the children with that tag and first class. */
function indexChildrenByKey(parent) {
  const childrenByKey = new Map();
  for (const child of parent.childNodes) {
    let key = `${child.nodeName} ${child.dataset?.key ?? child.classList?.[0]}`;
    while (childrenByKey.has(key)) key += "\n";
    childrenByKey.set(key, child);
  }
  return childrenByKey;
}

/** Updates only the nodes that differ from `model`, to preserve selection, focus, scroll position and open details. */
function patchChildren(parent, model) {
  const currentChildren = indexChildrenByKey(parent);
  const modelChildren = indexChildrenByKey(model);
  for (const [key, child] of currentChildren) if (!modelChildren.has(key)) child.remove();
  let next = parent.firstChild;
  for (const [key, modelChild] of modelChildren) {
    const child = currentChildren.get(key);
    if (child) patchNode(child, modelChild);
    // Moving a node clears its focus and selection, so a node that has either stays in place and its siblings move.
    const staysInPlace = child && next && (child === next || (hasFocusOrSelection(child) && comesAfter(child, next)));
    if (staysInPlace) next = child.nextSibling;
    else parent.insertBefore(child ?? modelChild, next);
  }
}

function patchNode(node, model) {
  if (node.isEqualNode(model)) return;
  if (node instanceof Text) return node.replaceData(0, node.length, model.data);
  const removedNames = node.getAttributeNames().filter((name) => name !== "open" && !model.hasAttribute(name));
  for (const name of removedNames) node.removeAttribute(name);
  for (const { name, value } of model.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  patchChildren(node, model);
}

const hasFocusOrSelection = (node) => node.contains(document.activeElement) || node.contains(getSelection().anchorNode);
const comesAfter = (node, other) => other.compareDocumentPosition(node) & Node.DOCUMENT_POSITION_FOLLOWING;

// Formatting and components

const formatNumber = new Intl.NumberFormat("en").format;
const formatCompact = new Intl.NumberFormat("en", { notation: "compact" }).format;
const formatTime = (time, timeStyle = "medium") => new Date(time).toLocaleTimeString("en-GB", { timeStyle });
const formatDateTime = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "short" }).format;
const formatCount = (amount, noun, plural = `${noun}s`) => `${formatNumber(amount)} ${amount === 1 ? noun : plural}`;
const joinWithDots = (...parts) => parts.filter(Boolean).join(" · ");
const sumField = (items, field) => items.reduce((total, item) => total + item[field], 0);
const isActive = ({ state }) => state === "pending" || state === "running";

function formatDuration(seconds) {
  if (seconds < 60) return `${seconds < 10 ? seconds.toFixed(1) : Math.floor(seconds)} s`;
  const [minutes, hours, days] = [60, 3600, 86400].map((unit) => Math.floor(seconds / unit));
  if (days) return `${days} d ${hours % 24} h`;
  return hours ? `${hours} h ${minutes % 60} min` : `${minutes} min ${Math.floor(seconds % 60)} s`;
}

function formatBytes(byteCount) {
  const exponent = Math.min(Math.floor(Math.log2(Math.max(byteCount, 1)) / 10), BYTE_UNITS.length - 1);
  return `${(byteCount / 1024 ** exponent).toFixed(exponent ? 1 : 0)} ${BYTE_UNITS[exponent]}`;
}

const renderMuted = (...text) => html("p", { class: "muted" }, text);
const renderBadge = (state) => html("span", { class: `badge ${state}` }, state);
const renderProgress = (value, max, label) => html("progress", { value, max: max || 1, "aria-label": label });
const renderMetric = (amount, caption) =>
  html("p", { class: "figure" }, html("strong", {}, formatNumber(amount)), ` ${caption}`);
const renderNumberCell = (...content) => html("td", { class: "number" }, content);
const buildRunFragment = (run) => `#${new URLSearchParams({ run: run.run_id })}`;
const renderRunLink = (run) => html("a", { href: buildRunFragment(run) }, run.run_id);
const renderOmittedCount = (items, limit) =>
  items.length > limit && renderMuted(`and ${formatNumber(items.length - limit)} more`);

function renderMessage(kind, text) {
  const label = text?.startsWith(`${kind} `) ? `${kind} ` : `${kind}: `;
  const body = text?.startsWith(label) ? text.slice(label.length) : text;
  return text && html("p", { class: `${kind} message` }, html("b", {}, label), body);
}

/** Takes [name, value] pairs, and omits those whose value is falsy. */
function renderFields(fields) {
  const renderField = ([name, value]) =>
    value && html("div", { "data-key": name }, html("dt", {}, name), html("dd", {}, value));
  return html("dl", {}, fields.map(renderField));
}

/** A name that starts with # marks a numeric column. */
function renderTableHead(...names) {
  const renderCell = (name) =>
    html("th", { scope: "col", class: name[0] === "#" ? "number" : null }, name.replace("#", ""));
  return html("thead", {}, html("tr", {}, names.map(renderCell)));
}

// Sections

function renderRunList(runs, selected) {
  if (!runs.length) return renderMuted("No runs yet. Start one with ", html("code", {}, "tailrace submit"), ".");
  const renderItem = (run) =>
    html("li", { "data-key": run.run_id },
      html("a", { href: buildRunFragment(run), "aria-current": run.run_id === selected ? "true" : null },
        html("span", { class: "line" }, html("b", {}, run.run_id), renderBadge(run.state)),
        html("span", { class: "muted" },
          joinWithDots(formatDateTime(new Date(run.started_at)), formatDuration(run.seconds))),
        html("span", { class: "muted" }, joinWithDots(run.job, formatCount(run.rows, "row")))));
  return html("ul", { class: "scrolls" }, runs.toSorted((a, b) => isActive(b) - isActive(a)).map(renderItem));
}

function renderWorkerList(workers) {
  if (!workers.length) return renderMuted("No worker has joined.");
  const renderItem = ({ id, name, slots, busy, draining, tasks }) =>
    html("li", { "data-key": id },
      html("details", {},
        html("summary", {}, html("b", {}, name), draining && renderBadge("draining"),
          html("span", { class: "muted" }, `${busy} of ${slots}`), renderProgress(busy, slots, "Busy slots")),
        tasks.length ? tasks.map((task) => renderMuted(task)) : renderMuted("Idle")));
  const sorted = workers.toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  const slots = formatCount(sumField(workers, "slots"), "slot");
  return [
    renderMetric(sumField(workers, "busy"), `of ${slots} busy on ${formatCount(workers.length, "worker")}`),
    html("ul", { class: "scrolls" }, sorted.slice(0, MAX_SHOWN.workers).map(renderItem)),
    renderOmittedCount(workers, MAX_SHOWN.workers),
  ];
}

/** Uses pixel coordinates, because scaling a viewBox would also scale the text. */
function renderChart(samples, width) {
  if (!samples.length) return renderMuted("No samples yet.");
  const [end, latest] = samples.at(-1);
  const peak = Math.max(...samples.map(([, rate]) => rate));
  const left = 44;
  const right = width - 2;
  const top = 24;
  const bottom = 140;
  const span = Math.max(end - samples[0][0], 120);
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(peak / 4, 1)));
  const rateStep = [1, 2, 5, 10].map((factor) => factor * magnitude).find((step) => step * 4 >= peak);
  const steps = Math.max(Math.ceil(peak / rateStep), 1);
  const timeStep = [60, 120, 300, 600].find((step) => (step / span) * (right - left) >= 64) ?? 900;
  const toX = (time) => (right - ((end - time) / span) * (right - left)).toFixed(1);
  const toY = (rate) => (bottom - (rate / (steps * rateStep)) * (bottom - top)).toFixed(1);

  const axisElements = [svg("text", { x: 0, y: 10 }, "rows/s")];
  for (let rate = 0; rate <= steps * rateStep; rate += rateStep) {
    axisElements.push(svg("line", { x1: left, x2: right, y1: toY(rate), y2: toY(rate) }));
    axisElements.push(svg("text", { class: "rate", x: left - 6, y: toY(rate), dy: 4 }, formatCompact(rate)));
  }
  for (let time = end - (end % timeStep); time >= end - span; time -= timeStep) {
    axisElements.push(svg("line", { x1: toX(time), x2: toX(time), y1: bottom, y2: bottom + 5 }));
    axisElements.push(svg("text", { class: "time", x: toX(time), y: bottom + 18 }, formatTime(time * 1000, "short")));
  }
  const points = samples.map(([time, rate]) => `${toX(time)},${toY(rate)}`).join(" ");
  const rateSummary = `${formatNumber(latest)} now, ${formatNumber(peak)} at the peak`;
  const label = `Rows a second in the last ${formatDuration(span)}: ${rateSummary}`;
  return [
    renderMetric(latest, joinWithDots("rows/s", `peak ${formatNumber(peak)}`)),
    svg("svg", { role: "img", "aria-label": label, width: "100%", height: bottom + 22 }, axisElements,
      svg("polygon", { points: `${toX(samples[0][0])},${bottom} ${points} ${right},${bottom}` }),
      svg("polyline", { points })),
  ];
}

function renderTopicLag(run) {
  const { name, partitions } = run.topic;
  const maxLag = Math.max(...partitions.map(({ lag }) => lag));
  const renderRow = ({ partition, offset, end, lag }) =>
    html("tr", { "data-key": partition }, html("th", { scope: "row" }, String(partition)),
      [offset, end, lag].map((value) => renderNumberCell(formatNumber(value))),
      html("td", {}, renderProgress(lag, maxLag, "Share of the worst lag")));
  return html("div", { "data-key": run.run_id },
    partitions.length > 0 &&
      renderMetric(sumField(partitions, "lag"), isActive(run) ? "to load" : "left when the run ended"),
    renderMuted("Topic ", html("b", {}, name), ", run ", renderRunLink(run)),
    partitions.length
      ? html("table", {}, renderTableHead("Partition", "#Offset", "#End", "#Lag"),
        html("tbody", {}, partitions.map(renderRow)))
      : renderMuted("No offsets yet."));
}

/** `name` is empty until a table is ready for batches, and `position` is null until the first batch. */
function renderCaptureLag(run) {
  const { name, position, lag_bytes: lagBytes, lag_seconds: lagSeconds, retained_bytes: retainedBytes } = run.capture;
  const fields = [
    ["Position", position],
    [isActive(run) ? "Lag" : "Lag when the run ended", joinWithDots(formatBytes(lagBytes), formatDuration(lagSeconds))],
    ["Retained log", formatBytes(retainedBytes)],
  ];
  return html("div", { "data-key": run.run_id },
    renderMuted(name ? ["Capture ", html("b", {}, name), ", run "] : "Run ", renderRunLink(run)),
    position ? renderFields(fields) : renderMuted("No position yet."));
}

function renderRunSummary(run) {
  const states = STATE_ORDER.map((state) => [state, run.tables.filter((table) => table.state === state).length]);
  const unrouted = Object.entries(run.topic?.unrouted ?? {}).sort(([, a], [, b]) => b - a);
  const fields = [
    ["Job", run.job],
    ["Started", formatDateTime(new Date(run.started_at))],
    ["Time", formatDuration(run.seconds)],
    ["Rows", formatNumber(run.rows)],
    ["Tables", joinWithDots(...states.map(([state, amount]) => amount && `${formatNumber(amount)} ${state}`))],
    ["Topic", run.topic && joinWithDots(run.topic.name, run.topic.follow && "followed")],
    ["Capture", run.capture && joinWithDots(run.capture.name, run.capture.follow && "followed")],
    ["Unreadable messages", run.topic?.rejected && formatNumber(run.topic.rejected)],
    ["Unrouted messages", unrouted.length && [
      unrouted.slice(0, MAX_SHOWN.aggregates)
        .map(([name, amount]) => html("p", {}, `${name}: ${formatNumber(amount)}`)),
      renderOmittedCount(unrouted, MAX_SHOWN.aggregates),
    ]],
  ];
  return [
    html("div", { class: "title" }, html("h3", {}, run.run_id), renderBadge(run.state)),
    renderFields(fields),
    renderMessage(isActive(run) ? "waiting" : "error", run.error),
  ];
}

/** `expected_rows` may be stale, so progress is the greater of the row fraction and the finished split fraction. */
function renderTableProgress({ state, rows, expected_rows: expected, splits, splits_done: done }) {
  const fraction = Math.min(Math.max(expected ? rows / expected : 0, splits ? done / splits : 0), 1);
  return [
    renderBadge(state),
    state === "running" && (expected > 0 || splits > 1) && renderProgress(fraction, 1, "Progress"),
    splits > 1 && renderMuted(state === "succeeded" ? formatCount(splits, "split") : `${done} of ${splits} splits`),
  ];
}

function renderTableRows({ table, index }) {
  const { rows, expected_rows: expected, rejected, deleted, retries, bottleneck } = table;
  const pathSummary = joinWithDots(table.load_path, bottleneck && `limited by the ${bottleneck}`);
  const messages = [
    renderMessage("error", table.error),
    renderMessage("waiting", table.waiting),
    table.notes.map((note) => renderMessage("note", note)),
  ].flat().filter(Boolean);
  return html("tbody", { "data-key": index },
    html("tr", {},
      html("th", { scope: "row" }, html("b", {}, table.into), table.from && renderMuted(`from ${table.from}`)),
      html("td", {}, renderTableProgress(table)),
      renderNumberCell(formatNumber(rows), html("span", { class: "unit" }, rows === 1 ? " row" : " rows"),
        isActive(table) && expected > 0 && renderMuted(`of about ${formatNumber(expected)}`),
        rejected && renderMuted(`${formatNumber(rejected)} rejected`),
        deleted && renderMuted(`${formatNumber(deleted)} deleted`)),
      renderNumberCell(table.state !== "pending" && formatDuration(table.seconds),
        retries && renderMuted(formatCount(retries, "retry", "retries"))),
      html("td", {}, [pathSummary, table.workers.join(", ")].map((text) => text && renderMuted(text)))),
    messages.length && html("tr", { class: "messages" }, html("td", { colspan: 5 }, messages)));
}

function renderTables(tables) {
  const words = getElement("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matchesFilter = ({ table: { from, into, state, error, waiting, notes } }) => {
    const text = [from, into, state, error, waiting && `waiting ${waiting}`, notes].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  };
  const getRank = ({ table }) => STATE_ORDER.indexOf(table.waiting && isActive(table) ? "running" : table.state);
  const matchingTables = tables.map((table, index) => ({ table, index }))
    .filter(matchesFilter)
    .sort((a, b) => getRank(a) - getRank(b));
  const tableCount = formatCount(tables.length, "table");
  const countLabel = words.length ? `${formatNumber(matchingTables.length)} matching among ${tableCount}` : tableCount;
  getElement("tables-part").hidden = !tables.length;
  renderInto("table-count",
    matchingTables.length > MAX_SHOWN.tables ? `The first ${MAX_SHOWN.tables} of ${countLabel}` : countLabel);
  renderInto("tables", matchingTables.length && html("table", {},
    renderTableHead("Table", "State", "#Rows", "#Time", "Path and workers"),
    matchingTables.slice(0, MAX_SHOWN.tables).map(renderTableRows)));
}

// State and polling

/** The last status.json response. `overview.requestedRunId` is the run id for which `overview.run` was fetched. */
let overview;
let defaultRunId;
let pollTimer;
let abortController;
let isPaused;

const getSelectedRunId = () => new URLSearchParams(location.hash.slice(1)).get("run") || defaultRunId;

/** Returns the active runs that have `field`, preceded by `selectedRun` if it has `field` and is not among them. */
function listStreamRuns(field, selectedRun) {
  const runs = overview.runs.filter((summary) => summary[field] && isActive(summary));
  const isMissing = selectedRun?.[field] && !runs.some((summary) => summary.run_id === selectedRun.run_id);
  return isMissing ? [selectedRun, ...runs] : runs;
}

function renderPage() {
  if (!overview) return;
  const selected = getSelectedRunId();
  const run = overview.requestedRunId === selected ? overview.run : undefined;
  const topics = listStreamRuns("topic", run);
  const captures = listStreamRuns("capture", run);
  const placeholder = run === null ? `There is no run ${selected}.` : "Loading…";
  getElement("lag-section").hidden = !topics.length;
  getElement("capture-section").hidden = !captures.length;
  renderInto("runs", renderRunList(overview.runs, selected));
  renderInto("workers", renderWorkerList(overview.workers));
  renderInto("lag", topics.map(renderTopicLag));
  renderInto("captures", captures.map(renderCaptureLag));
  renderInto("run", run ? renderRunSummary(run) : renderMuted(selected ? placeholder : "Nothing to show yet."));
  renderTables(run?.tables ?? []);
  renderInto("throughput", renderChart(overview.throughput, getElement("throughput").clientWidth));
}

/** A report can be several megabytes, so a finished run's report is fetched again only if its summary changes. */
function isReportCached(id) {
  const summary = overview?.runs.find((run) => run.run_id === id);
  const isSame = (field) => summary[field] === overview.run?.[field];
  return summary && !isActive(summary) && ["run_id", "state", "started_at", "seconds"].every(isSame);
}

async function fetchOverview(requestedRunId, signal) {
  const cachedRun = isReportCached(requestedRunId) ? overview.run : null;
  // fetch rejects a URL that contains credentials, and a relative URL would inherit them from the page's URL.
  const url = new URL("status.json", location.origin + location.pathname);
  if (requestedRunId && !cachedRun) url.searchParams.set("run", requestedRunId);
  const response = await fetch(url, { signal: AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]) });
  if (response.ok) return { ...(await response.json()), requestedRunId, ...(cachedRun && { run: cachedRun }) };
  // Pauses polling after a 401, because each retry would prompt for the password again.
  if (response.status === 401) setPaused(true);
  const isPlainText = response.headers.get("content-type")?.startsWith("text/plain");
  const text = isPlainText ? await response.text() : response.statusText;
  throw Object.assign(new Error(), { serverMessage: `The server answered ${response.status}: ${text}.` });
}

async function refreshPage() {
  clearTimeout(pollTimer);
  abortController?.abort();
  const { signal } = (abortController = new AbortController());
  try {
    overview = await fetchOverview(getSelectedRunId(), signal);
    defaultRunId ??= (overview.runs.find(isActive) ?? overview.runs[0])?.run_id;
    renderInto("updated", `Updated ${formatTime(Date.now())}`);
    renderInto("trouble");
  } catch (error) {
    if (signal.aborted) return;
    const retryHint = isPaused ? "Resume to try again." : "Trying again.";
    const cause = error.serverMessage ?? "The coordinator does not answer.";
    renderInto("trouble", [cause, overview && "The data below is old.", retryHint].filter(Boolean).join(" "));
    if (!overview) renderInto("updated", "No data yet");
    scheduleRefresh();
    return renderPage();
  }
  if (overview.requestedRunId === getSelectedRunId()) scheduleRefresh();
  else refreshPage();
  renderPage();
}

function scheduleRefresh() {
  if (!isPaused) pollTimer = setTimeout(() => document.hidden || refreshPage(), POLL_INTERVAL_MS);
}

function setPaused(paused) {
  isPaused = paused;
  renderInto("pause", paused ? "Resume" : "Pause");
  clearTimeout(pollTimer);
}

getElement("pause").addEventListener("click", () => {
  setPaused(!isPaused);
  if (isPaused) abortController.abort();
  else refreshPage();
});
getElement("filter").addEventListener("input", renderPage);
addEventListener("resize", renderPage);
addEventListener("hashchange", async () => {
  getElement("filter").value = "";
  await refreshPage();
  const { top } = getElement("run-section").getBoundingClientRect();
  if (top < 0 || top > innerHeight - 100) getElement("run-section").scrollIntoView();
});
document.addEventListener("visibilitychange", () => document.hidden || isPaused || refreshPage());
refreshPage();
