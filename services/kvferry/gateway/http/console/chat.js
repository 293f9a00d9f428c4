// A conversation in which the user also supplies the tools' results.

import { byId, callApi, createElement } from "./common.js";
import { showReceipt } from "./receipt.js";
import { getToolFields } from "./tools.js";

const MAX_TOKENS = 2048;
const TOKEN_LIMIT_NOTE = `Reached the token limit: ${MAX_TOKENS} output tokens, or the end of the context window.`;
// `clearChat` replaces this object, so a request that ends later cannot write to the new conversation.
let conversation = createConversation();

function createConversation() {
  return { messages: [], pendingCalls: [], controller: null, turn: Promise.resolve() };
}

function showMessage(role, ...children) {
  const item = createElement("li", role, createElement("span", "role", role), ...children);
  byId("messages").append(item);
  item.scrollIntoView({ block: "nearest" });
  return item;
}

function updateComposer() {
  const [nextCall] = conversation.pendingCalls;
  byId("text").placeholder = nextCall ? `The result of ${nextCall.function.name}` : "A message";
  byId("send").textContent = conversation.controller ? "Stop" : "Send";
}

async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
  }
}

/** An assistant message, displayed while it streams. */
class Reply {
  id = null;
  finishReason = null;
  #calls = [];
  #reasoning = createElement("span", "reasoning");
  #content = createElement("span", "content");
  #item = null;

  addEvent(event) {
    if (event.error) throw new Error(event.error.message);
    const { delta, finish_reason } = event.choices[0];
    this.id = event.id;
    this.finishReason ??= finish_reason;
    this.#reasoning.append(delta.reasoning_content ?? "");
    this.#content.append(delta.content ?? "");
    const item = this.#getItem();
    for (const part of delta.tool_calls ?? []) {
      if (part.id) {
        this.#calls.push({ id: part.id, type: "function", function: { name: part.function.name, arguments: "" } });
        item.append(createElement("span", "call", `${part.function.name} `));
      }
      this.#calls[part.index].function.arguments += part.function.arguments ?? "";
      item.lastChild.append(part.function.arguments ?? "");
    }
    item.scrollIntoView({ block: "nearest" });
  }

  addNote(text) {
    const note = createElement("span", "note", text);
    this.#getItem().append(note);
    note.scrollIntoView({ block: "nearest" });
  }

  /** A truncated call cannot be answered, so it is not part of the history. */
  get completeCalls() {
    return this.finishReason === "tool_calls" ? [...this.#calls] : [];
  }

  toMessage() {
    const message = { role: "assistant", content: this.#content.textContent };
    if (this.#reasoning.textContent) message.reasoning_content = this.#reasoning.textContent;
    if (this.completeCalls.length) message.tool_calls = this.completeCalls;
    return message;
  }

  #getItem() {
    return (this.#item ??= showMessage("assistant", this.#reasoning, this.#content));
  }
}

async function streamReply(reply, messages, signal) {
  const isAfterResult = messages.at(-1).role === "tool";
  const toolChoice = isAfterResult && byId("choice").value === "required" ? "none" : byId("choice").value;
  const toolFields = getToolFields(byId("tools").value, toolChoice);
  const body = JSON.stringify({ messages, stream: true, max_tokens: MAX_TOKENS, ...toolFields });
  const response = await callApi("v1/chat/completions", { method: "POST", body, signal });
  for await (const event of readEvents(response)) {
    signal.throwIfAborted();
    reply.addEvent(event);
  }
  if (!reply.finishReason) throw new Error("The connection closed before the reply ended.");
}

async function sendMessage(chat, content) {
  if (chat !== conversation) return;
  const [answeredCall] = chat.pendingCalls;
  const message = answeredCall ? { role: "tool", tool_call_id: answeredCall.id, content } : { role: "user", content };
  const item = showMessage(message.role, content);
  if (chat.pendingCalls.length > 1) {
    chat.messages.push(message);
    chat.pendingCalls.shift();
    return updateComposer();
  }
  const reply = new Reply();
  chat.controller = new AbortController();
  updateComposer();
  const error = await streamReply(reply, [...chat.messages, message], chat.controller.signal).catch((error) => error);
  chat.controller = null;
  if (chat !== conversation) return;
  const isStopped = error?.name === "AbortError";
  if (error && !isStopped && !reply.id) {
    // Nothing was generated, so the message goes back into the text box.
    item.remove();
    byId("text").value = [content, byId("text").value].filter(Boolean).join("\n");
  } else {
    chat.messages.push(message, ...(reply.id ? [reply.toMessage()] : []));
    chat.pendingCalls = reply.completeCalls;
  }
  if (isStopped) reply.addNote("Stopped.");
  else if (error) showMessage("error", error.message);
  else if (reply.finishReason === "length") reply.addNote(TOKEN_LIMIT_NOTE);
  if (reply.id) showReceipt(reply.id);
  updateComposer();
}

/** Send the text box's content. A reply that is still streaming is stopped first, and kept. */
function submitText() {
  const [chat, content] = [conversation, byId("text").value];
  if (!content.trim()) return;
  byId("text").value = "";
  chat.controller?.abort();
  chat.turn = chat.turn.then(() => sendMessage(chat, content));
}

export function handleSendClick() {
  if (conversation.controller) conversation.controller.abort();
  else submitText();
}

export function handleKeyDown(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  submitText();
}

export function clearChat() {
  if (conversation.messages.length || conversation.controller) byId("text").value = "";
  conversation.controller?.abort();
  conversation = createConversation();
  byId("messages").replaceChildren();
  updateComposer();
}
