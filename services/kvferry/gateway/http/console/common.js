// API calls and DOM helpers. Text is inserted only as text nodes, never as HTML.

export const byId = (id) => document.getElementById(id);

export function createElement(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export const createRow = (...cells) => createElement("tr", "", ...cells.map((cell) => createElement("td", "", cell)));

/** Each bar is [class, start, length], as fractions of the track. */
export function createTrack(...bars) {
  const nodes = bars.map(([kind, start, length]) => {
    const bar = createElement("div", `bar ${kind}`);
    Object.assign(bar.style, { left: `${100 * start}%`, width: `${100 * length}%` });
    return bar;
  });
  return createElement("div", "track", ...nodes);
}

export const formatNumber = (value) => value.toLocaleString("en", { maximumSignificantDigits: value < 1000 ? 3 : 21 });

export function formatBytes(count) {
  const power = Math.min(Math.floor(Math.log10(count || 1) / 3), 4);
  return `${formatNumber(count / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** The gateway rejected a call, or would reject it. Any other `callApi` error means that it did not respond. */
export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

let keyController = new AbortController();

/** Abort every call that was made with the previous API key. */
export function abortCalls() {
  keyController.abort();
  keyController = new AbortController();
}

export async function callApi(path, { signal, ...options } = {}) {
  const key = byId("key").value.trim();
  if (/[^ -~]/.test(key)) throw new ApiError("The API key must be printable ASCII.", 401);
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const signals = [keyController.signal, signal].filter(Boolean);
  const response = await fetch(path, { headers, signal: AbortSignal.any(signals), ...options });
  if (response.status === 401) byId("key-field").hidden = false;
  if (response.ok) return response;
  const message = (await response.json().catch(() => null))?.error?.message; // A proxy's error page has none.
  throw message ? new ApiError(message, response.status) : new Error(`HTTP status ${response.status}`);
}

export const getJson = async (path, options) => (await callApi(path, options)).json();
