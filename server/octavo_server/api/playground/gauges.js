// Shows the whole server's load.

import { $ } from "./dom.js";

const POLL_MS = 500;
const NUM_POINTS = 60;
const series = { "batch-line": [], "kv-line": [] };

/** The line's scale is its highest point, but at least `leastTop`. */
function plot(id, value, leastTop) {
  const values = (series[id] = [...series[id], value].slice(-NUM_POINTS));
  const top = Math.max(leastTop, ...values);
  const points = values.map((each, i) => `${NUM_POINTS - values.length + i},${1 - each / top}`);
  $(id).setAttribute("points", points.join(" "));
}

/** A gauge has one value for each engine. */
function valuesOf(name, metrics) {
  const lines = metrics.split("\n").filter((line) => line.startsWith(`vllm:${name}{`));
  if (!lines.length) throw new Error(`The metrics lack ${name}.`);
  return lines.map((line) => Number(line.split(" ").at(-1)));
}

function sum(values) {
  return values.reduce((total, value) => total + value);
}

async function showLoad() {
  try {
    const text = await (await fetch("metrics", { signal: AbortSignal.timeout(5000) })).text();
    const batch = sum(valuesOf("num_requests_running", text));
    const usages = valuesOf("kv_cache_usage_perc", text);
    const kv = sum(usages) / usages.length;
    $("batch").textContent = batch;
    $("waiting").textContent = `${sum(valuesOf("num_requests_waiting", text))} waiting`;
    $("kv").textContent = `${(100 * kv).toFixed(1)}%`;
    plot("batch-line", batch, 4);
    plot("kv-line", kv, 0.01);
  } catch {
    $("batch").textContent = $("kv").textContent = "–";
    $("waiting").textContent = "offline";
  }
}

export async function watchLoad() {
  for (;;) {
    if (!document.hidden) await showLoad();
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}
