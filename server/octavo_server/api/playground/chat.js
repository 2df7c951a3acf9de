// Keeps the conversation, and sends the next message.

import { $ } from "./dom.js";
import { Exchange } from "./exchange.js";
import { imagesRead, putBackImages, takeImages } from "./images.js";
import { call, readEvents, showError } from "./server.js";

let turns = [];
let running = null; // the AbortController of the answer that is streaming

function userMessage(text, images) {
  if (!images.length) return { role: "user", content: text };
  const content = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  if (text) content.push({ type: "text", text });
  return { role: "user", content };
}

function requestBody(question) {
  const system = $("system").value.trim();
  const body = {
    messages: [...(system ? [{ role: "system", content: system }] : []), ...turns, question],
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
  for (const input of document.querySelectorAll("input[type=number]")) {
    if (input.validity.badInput) throw new Error(`${input.name} must be a number.`);
    if (input.value) body[input.name] = input.valueAsNumber;
  }
  const thinking = $("thinking").value;
  if (thinking) body.chat_template_kwargs = { enable_thinking: thinking === "on" };
  return body;
}

async function ask(text, images) {
  const question = userMessage(text, images);
  const conversation = turns; // "New chat" may replace it before the answer ends
  const exchange = new Exchange(text, images);
  const { signal } = (running = new AbortController());
  $("send").textContent = "Stop";
  showError(null);
  let remark = "";
  try {
    const body = JSON.stringify(requestBody(question));
    const response = await call("v1/chat/completions", { method: "POST", body, signal });
    for await (const { choices: [choice], usage } of readEvents(response)) {
      if (choice) exchange.add(choice.delta, usage.completion_tokens);
      if (choice?.finish_reason === "length") remark = "reached the token limit";
    }
  } catch (error) {
    remark = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) showError(error);
  }
  if (exchange.numTokens) {
    exchange.finish(remark);
    conversation.push(question, { role: "assistant", content: exchange.content });
  } else {
    // A refused message stays out of the conversation, or every later turn would be refused too.
    exchange.remove();
    putBackImages(images);
    $("prompt").value ||= text;
  }
  running = null;
  $("send").textContent = "Send";
}

async function send() {
  await imagesRead();
  if (running) return; // Enter was pressed twice while an image was being read
  const [text, images] = [$("prompt").value.trim(), takeImages()];
  if (!text && !images.length) return;
  $("prompt").value = "";
  ask(text, images);
}

export function startChat() {
  $("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    $("prompt").focus();
    if (running) running.abort();
    else send();
  });
  $("prompt").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) $("composer").requestSubmit();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) running?.abort();
  });
  $("clear").addEventListener("click", () => {
    running?.abort();
    turns = [];
    $("transcript").replaceChildren();
    showError(null);
    $("prompt").focus();
  });
}
