// One question and its answer on the page, with the answer's timing.

import { $, element } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { thumbnail } from "./images.js";

export class Exchange {
  content = "";
  numTokens = 0;
  #sentAt = performance.now();
  #firstAt = null;
  #question = element("article", { className: "question", dir: "auto" });
  #answer = $("answer").content.firstElementChild.cloneNode(true);
  #reasoningView = new MarkdownView(this.#answer.querySelector(".reasoning"));
  #contentView = new MarkdownView(this.#answer.querySelector(".content"));

  constructor(text, images) {
    if (images.length) {
      this.#question.append(element("div", { className: "images" }, images.map(thumbnail)));
    }
    this.#question.append(text);
    $("transcript").append(this.#question, this.#answer);
    this.#answer.scrollIntoView();
    $("first-token").textContent = $("speed").textContent = "–";
  }

  add(delta, numTokens) {
    const now = performance.now();
    this.#firstAt ??= now;
    this.numTokens = numTokens;
    $("first-token").textContent = `${Math.round(this.#firstAt - this.#sentAt)} ms`;
    if (numTokens > 1 && now > this.#firstAt) {
      $("speed").textContent = ((1000 * (numTokens - 1)) / (now - this.#firstAt)).toFixed(1);
    }
    followEnd();
    if (delta.reasoning) {
      this.#answer.querySelector("details").hidden = false;
      this.#reasoningView.append(delta.reasoning);
    }
    if (delta.content) {
      this.content += delta.content;
      this.#contentView.append(delta.content);
    }
  }

  finish(remark) {
    followEnd();
    this.#reasoningView.finish();
    this.#contentView.finish();
    this.#answer.setAttribute("aria-busy", "false");
    const count = `${this.numTokens} ${this.numTokens === 1 ? "token" : "tokens"}`;
    this.#answer.querySelector("footer").append(remark ? `${count} · ${remark}` : count);
  }

  remove() {
    this.#question.remove();
    this.#answer.remove();
  }
}

let isScrollDue = false;

/** Keeps the end in view unless the reader has scrolled up. Costs one layout a frame. */
function followEnd() {
  if (isScrollDue) return;
  isScrollDue = true;
  const view = $("transcript");
  const wasAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 48;
  requestAnimationFrame(() => {
    isScrollDue = false;
    if (wasAtEnd) view.scrollTop = view.scrollHeight;
  });
}
