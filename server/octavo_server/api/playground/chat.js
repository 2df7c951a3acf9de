// Keeps the conversation, and sends the next message.

import { $ } from "./dom.js";
import { Exchange } from "./exchange.js";
import { picturesRead, putBackPictures, takePictures } from "./pictures.js";
import { call, readEvents, showError } from "./server.js";

let turns = [];
let running = null; // the AbortController of the answer that is streaming

function userMessage(text, pictures) {
  if (!pictures.length) return { role: "user", content: text };
  const content = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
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

async function ask(text, pictures) {
  const question = userMessage(text, pictures);
  const conversation = turns; // "New chat" may replace it before the answer ends
  const exchange = new Exchange(text, pictures);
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
    putBackPictures(pictures);
    $("prompt").value ||= text;
  }
  running = null;
  $("send").textContent = "Send";
}

async function send() {
  await picturesRead();
  if (running) return; // Enter was pressed twice while a picture was being read
  const [text, pictures] = [$("prompt").value.trim(), takePictures()];
  if (!text && !pictures.length) return;
  $("prompt").value = "";
  ask(text, pictures);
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
