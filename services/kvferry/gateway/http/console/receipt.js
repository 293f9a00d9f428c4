// Renders one response's receipt as a waterfall chart.

import { byId, createElement, createRow, createTrack, formatBytes, formatNumber, getJson } from "./common.js";

const MAX_BARS = 60;
const OUTCOMES = { completed: "Completed", aborted: "Aborted", failed: "Failed" };
const RETRY_DELAYS_MS = [200, 1000];
let shownId = "";

function getBars({ phases, spans, transfers, migrations }) {
  const requestPhase = phases.find((phase) => phase.name === "request");
  const spanBars = spans.map((span) => ({
    ...span,
    kind: span.name,
    note: span.tokens ? `${span.worker}, ${formatNumber(span.tokens)} tokens` : span.worker,
  }));
  const transferBars = transfers.map((transfer) => ({
    name: transfer.direction.replaceAll("_", " "),
    kind: transfer.status === "ok" ? "ok" : "failed",
    note: transfer.status === "ok" ? `${formatBytes(transfer.bytes)} over ${transfer.transport}` : transfer.status,
    start_us: transfer.submit_us,
    end_us: transfer.completion_us + transfer.verify_us,
  }));
  const migrationBars = migrations.map((migration) => ({
    name: "migration",
    kind: "failed",
    note: `${migration.source_worker} to ${migration.destination_worker || "no worker"}`,
    start_us: migration.lost_us,
    end_us: migration.resumed_us || requestPhase.end_us,
  }));
  const parts = [...spanBars, ...transferBars, ...migrationBars].sort((a, b) => a.start_us - b.start_us);
  return [{ ...requestPhase, kind: "request", note: "" }, ...parts.slice(0, MAX_BARS)];
}

function createPhaseRow({ name, figures }) {
  const known = Object.entries(figures).filter(([, { value }]) => value !== null);
  const text = known.map(([label, { value, basis }]) => `${label} ${formatNumber(value)} (${basis})`).join(", ");
  return createRow(name, text || "unknown");
}

function describeMigration({ source_worker, destination_worker, output_tokens }) {
  const result = destination_worker ? `migrated to ${destination_worker}` : "found no other worker";
  return `Lost ${source_worker} after ${output_tokens} output tokens, and ${result}.`;
}

function showSummary(text) {
  byId("summary").textContent = text;
  byId("waterfall").replaceChildren();
  byId("figures").replaceChildren();
  byId("details").hidden = true;
}

function renderReceipt(receipt) {
  const bars = getBars(receipt);
  const start = Math.min(...bars.map((bar) => bar.start_us));
  const length = Math.max(...bars.map((bar) => bar.end_us)) - start || 1;
  const createBarRow = ({ name, kind, note, start_us, end_us }) =>
    createRow(
      name,
      createTrack([kind, (start_us - start) / length, (end_us - start_us) / length]),
      `${formatNumber(Math.round((end_us - start_us) / 100) / 10)} ms`,
      note,
    );
  const counts =
    `Prompt tokens: ${receipt.cached_tokens} cached, ${receipt.remote_tokens} prefilled remotely and ` +
    `${receipt.local_tokens} on the decode worker.`;
  const sentences = [
    `${OUTCOMES[receipt.outcome] ?? receipt.outcome} after ${receipt.output_tokens} output tokens.`,
    counts,
    ...receipt.migrations.map(describeMigration),
    ...receipt.fallbacks.map((reason) => `Remote prefill fell back: ${reason}.`),
    ...receipt.interventions.map((name) => `Intervention: ${name}.`),
  ];
  showSummary(sentences.join(" "));
  byId("waterfall").replaceChildren(...bars.map(createBarRow));
  byId("figures").replaceChildren(...receipt.phases.map(createPhaseRow));
  byId("details").hidden = false;
}

/** A stopped reply has no receipt until the gateway has noticed the disconnect, so a 404 is retried. */
async function fetchReceipt(id, [delayMs, ...laterDelaysMs] = RETRY_DELAYS_MS) {
  try {
    return await getJson(`v1/receipts/${encodeURIComponent(id)}?wait=true`);
  } catch (error) {
    if (error.status !== 404 || !delayMs) throw error;
    await new Promise((resolve) => setTimeout(resolve, delayMs));
    return shownId === id ? fetchReceipt(id, laterDelaysMs) : null;
  }
}

export async function showReceipt(id) {
  byId("recent").value = shownId = id;
  try {
    const receipt = await fetchReceipt(id);
    if (shownId === id) renderReceipt(receipt);
  } catch (error) {
    if (shownId === id) showSummary(error.message);
  }
}

export function clearReceipts() {
  shownId = "";
  byId("recent").replaceChildren();
  showSummary("Send a message, or choose a recent response.");
}

export function listReceipts(receipts) {
  const menu = byId("recent");
  if (document.activeElement === menu) return; // The menu may be open.
  const ids = new Set([shownId, ...receipts.map((receipt) => receipt.response_id)]);
  menu.replaceChildren(...[...ids].map((id) => createElement("option", "", id)));
}
