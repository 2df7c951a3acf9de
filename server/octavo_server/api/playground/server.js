// Talks to the server. Paths are relative, so that the page also works under a proxy's prefix.

import { $ } from "./dom.js";

export async function call(path, options = {}) {
  // The second header shows the server that this is its own page, whatever a proxy does to Host.
  const headers = new Headers({ "content-type": "application/json", "x-octavo-playground": "1" });
  const key = $("key").value.trim();
  // A header holds bytes, one to a character.
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(key));
  if (key) headers.set("authorization", `Bearer ${keyBytes}`);
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    $("settings").open = true;
    $("key").focus();
    throw new Error(key ? "The server refused this API key." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

export async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (pending + read.value).split("\n");
    pending = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The answer broke off.");
}

export function showError(error) {
  $("error").hidden = !error;
  // A TypeError is all that fetch says of a network failure.
  $("error").textContent =
    error instanceof TypeError ? "The server cannot be reached." : (error?.message ?? "");
}

export async function showModel() {
  try {
    $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    showError(null);
  } catch (error) {
    showError(error);
  }
}
