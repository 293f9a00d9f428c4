// Renders the workers, offload tiers and totals.

import { byId, createElement, createRow, createTrack, formatBytes, formatNumber } from "./common.js";

let updatedAt = null;

/** Return a bar and the counts of blocks in use, cached and free. A key that may not see load gets empty cells. */
function getUsageCells(inUse, cached, total) {
  if (!total) return ["", "", "", ""];
  const bars = createTrack(["used", 0, inUse / total], ["cached", inUse / total, cached / total]);
  return [bars, ...[inUse, cached, total - inUse - cached].map(formatNumber)];
}

function* createRows({ workers, stores = [] }) {
  for (const node of [...workers, ...stores]) {
    const isStore = node.role === "store";
    const role = !node.alive ? createElement("span", "error", "down") : isStore ? "host tier" : node.role;
    const queues = isStore ? ["", ""] : [node.running ?? "", node.waiting ?? ""];
    const usage = getUsageCells(node.blocks_in_use, node.blocks_cached, node.blocks_total);
    yield createRow(node.id, role, ...queues, ...usage);
    if (node.disk_blocks_total) {
      const diskUsage = getUsageCells(0, node.disk_blocks_cached, node.disk_blocks_total);
      yield createRow(node.id, "disk tier", "", "", ...diskUsage);
    }
  }
}

export function showCluster(status) {
  const totals = status.cluster_totals ?? status.totals;
  const promptTokens = totals.cached_tokens + totals.remote_tokens + totals.local_tokens;
  const formatShare = (tokens) => (promptTokens ? `${Math.round((100 * tokens) / promptTokens)}%` : "–");
  const statistics = {
    Responses: formatNumber(totals.responses),
    "Hit rate": formatShare(totals.cached_tokens),
    "Prefilled remotely": formatShare(totals.remote_tokens),
    "Output tokens": formatNumber(totals.output_tokens),
    "KV transferred": formatBytes(totals.transfer_bytes),
  };
  const createCell = ([name, value]) =>
    createElement("div", "", createElement("dt", "", name), createElement("dd", "", value));
  byId("totals").replaceChildren(...Object.entries(statistics).map(createCell));
  byId("workers").replaceChildren(...createRows(status));
  byId("scope").textContent = status.cluster_totals ? "Totals of all tenants" : "Totals of your tenant";
  byId("stale").hidden = true;
  updatedAt = new Date();
}

export function markStale() {
  if (!updatedAt) return;
  byId("stale").textContent = `These statistics are stale: last updated at ${updatedAt.toLocaleTimeString()}.`;
  byId("stale").hidden = false;
}

export function clearCluster() {
  for (const id of ["totals", "workers", "scope"]) byId(id).replaceChildren();
  byId("stale").hidden = true;
  updatedAt = null;
}
