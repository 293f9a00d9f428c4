import { clearChat, handleKeyDown, handleSendClick } from "./chat.js";
import { clearCluster, markStale, showCluster } from "./cluster.js";
import { ApiError, abortCalls, byId, getJson } from "./common.js";
import { clearReceipts, listReceipts, showReceipt } from "./receipt.js";

const REFRESH_INTERVAL_MS = 1000;
const REFRESH_TIMEOUT_MS = 3000;
let runId = null; // A restarted server may serve another model.

function showState(text, isError) {
  Object.assign(byId("state"), { textContent: text, className: isError ? "error" : "" });
}

async function refresh() {
  try {
    if (!document.hidden) {
      const signal = AbortSignal.timeout(REFRESH_TIMEOUT_MS);
      const status = await getJson("v1/cluster", { signal });
      if (status.run_id !== runId) {
        byId("model").textContent = (await getJson("v1/models", { signal })).data[0].id;
        runId = status.run_id;
      }
      showCluster(status);
      listReceipts(status.recent_receipts);
      showState(status.ready ? "ready" : "not ready", !status.ready);
    }
  } catch (error) {
    if (error.name !== "AbortError") {
      showState(error instanceof ApiError ? error.message : "Not responding", true);
      markStale();
    }
  }
  setTimeout(refresh, REFRESH_INTERVAL_MS);
}

/** Clear all state, so that one tenant's data is never shown or sent under another tenant's key. */
function handleKeyChange() {
  abortCalls();
  clearChat();
  clearCluster();
  clearReceipts();
  showState("", false);
}

byId("key").addEventListener("input", handleKeyChange);
byId("text").addEventListener("keydown", handleKeyDown);
byId("send").addEventListener("click", handleSendClick);
byId("clear").addEventListener("click", clearChat);
byId("recent").addEventListener("change", ({ target }) => target.value && showReceipt(target.value));
clearChat();
clearReceipts();
refresh();
