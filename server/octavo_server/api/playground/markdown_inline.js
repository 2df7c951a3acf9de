// The Markdown within one line: code, emphasis and links. Anything else stays as it was written.

import { element } from "./dom.js";

// The oldest opener is forgotten beyond this, which bounds both nesting and the search for a match.
const MAX_OPENERS = 16;
const TOKEN = /\\[^\w\s]|\\_|`+|\*+|_+|~~+|!?\[|\]|\bhttps?:\/\/(?:[^\s<>()[\]`*"]|\(\w*\)){1,2000}/g;
const DESTINATION = /\(((?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/y;
// Brackets and backslashes keep their backslash, because models write TeX with them.
const ESCAPABLE = "*_`~|#>!+-.$";
const LINK_PROTOCOLS = ["http:", "https:", "mailto:"];

/** Returns strings and elements. In a draft, code and emphasis that are still open run to the end. */
export function inlineNodes(text, isDraft) {
  return new InlineParser(text, isDraft).parse();
}

function isSafeUrl(url) {
  return URL.canParse(url) && LINK_PROTOCOLS.includes(new URL(url).protocol);
}

function link(url, children) {
  const { href } = new URL(url);
  return element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, children);
}

class InlineParser {
  #text;
  #isDraft;
  #position = 0;
  #nodes = [];
  #openers = []; // each has its mark, and the index in #nodes where the mark stands as text
  #lastTicksAt = new Map(); // by the run's length, so that no search for a closing run can fail

  constructor(text, isDraft) {
    this.#text = text;
    this.#isDraft = isDraft;
    for (const run of text.matchAll(/`+/g)) this.#lastTicksAt.set(run[0].length, run.index);
  }

  parse() {
    for (let match; (match = this.#find(TOKEN)); ) {
      const [token] = match;
      this.#nodes.push(this.#text.slice(this.#position, match.index));
      this.#position = match.index + token.length;
      if (token[0] === "\\") this.#nodes.push(ESCAPABLE.includes(token[1]) ? token[1] : token);
      else if (token[0] === "`") this.#code(token);
      else if (token[0] === "h") this.#bareUrl(token);
      else if (token === "]") this.#closeLink();
      else if (token.endsWith("[")) this.#open(token);
      else this.#emphasis(token, this.#text[match.index - 1] ?? " ");
    }
    this.#nodes.push(this.#text.slice(this.#position));
    while (this.#isDraft && this.#openers.length) {
      const opener = this.#openers.at(-1);
      if (opener.mark.endsWith("[")) this.#openers.pop();
      else this.#closeEmphasis(opener, opener.mark);
    }
    return this.#nodes.filter((node) => node !== "");
  }

  #find(pattern) {
    pattern.lastIndex = this.#position;
    return pattern.exec(this.#text);
  }

  #open(mark) {
    this.#openers.push({ mark, index: this.#nodes.length });
    this.#nodes.push(mark);
    if (this.#openers.length > MAX_OPENERS) this.#openers.shift();
  }

  /** Forgets the opener and all later ones, and takes out the nodes that follow it. */
  #takeFrom(opener) {
    this.#openers.length = this.#openers.indexOf(opener);
    return this.#nodes.splice(opener.index).slice(1);
  }

  #code(ticks) {
    const start = this.#position;
    let end = this.#text.length;
    if (this.#lastTicksAt.get(ticks.length) > start) {
      let run;
      do {
        run = this.#find(/`+/g);
        this.#position = run.index + run[0].length;
      } while (run[0] !== ticks);
      end = run.index;
    } else if (this.#isDraft) {
      this.#position = end;
    } else {
      this.#nodes.push(ticks);
      return;
    }
    const code = this.#text.slice(start, end).replace(/^ (.+) $/, "$1");
    this.#nodes.push(element("code", {}, [code]));
  }

  #emphasis(run, before) {
    const after = this.#text[this.#position] ?? " ";
    const isUnderscore = run[0] === "_";
    // No emphasis starts inside a word, so snake_case and 2*3*4 stay as they are.
    const letter = isUnderscore ? /[\p{L}\p{N}]/u : /[a-z\d]/i;
    const canOpen = /\S/.test(after) && !letter.test(before);
    const canClose = /\S/.test(before) && !(isUnderscore && letter.test(after));
    // A run that could do either closes only its exact twin.
    const matches = ({ mark }) => (canOpen ? mark === run : mark[0] === run[0]);
    for (let opener; run && canClose && (opener = this.#openers.findLast(matches)); ) {
      run = this.#closeEmphasis(opener, run);
    }
    if (run && canOpen && run.length <= 3) this.#open(run);
    else this.#nodes.push(run);
  }

  /** Returns what is left of the closing run. */
  #closeEmphasis(opener, run) {
    const length = Math.min(2, opener.mark.length, run.length);
    const tag = run[0] === "~" ? "del" : length === 2 ? "strong" : "em";
    const node = element(tag, {}, this.#takeFrom(opener));
    if (opener.mark.length > length) this.#open(opener.mark.slice(length));
    this.#nodes.push(node);
    return run.slice(length);
  }

  /** An image becomes a link too, since showing it would fetch it. */
  #closeLink() {
    const opener = this.#openers.findLast(({ mark }) => mark.endsWith("["));
    const destination = opener && this.#find(DESTINATION);
    if (destination && isSafeUrl(destination[1])) {
      const label = this.#takeFrom(opener).filter((node) => node !== "");
      this.#nodes.push(link(destination[1], label.length ? label : [destination[1]]));
      this.#position += destination[0].length;
      // Links do not nest.
      this.#openers = this.#openers.filter(({ mark }) => !mark.endsWith("["));
    } else {
      this.#nodes.push("]");
      this.#openers = this.#openers.filter((each) => each !== opener);
    }
  }

  #bareUrl(token) {
    let length = token.length;
    while (".,;:!?'_~".includes(token[length - 1])) length--;
    const url = token.slice(0, length);
    const isInLabel = this.#openers.some(({ mark }) => mark.endsWith("["));
    this.#nodes.push(isSafeUrl(url) && !isInLabel ? link(url, [url]) : url);
    this.#position -= token.length - length;
  }
}
