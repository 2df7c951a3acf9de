// Shows Markdown as it streams in, in time linear in its length.
//
// A finished line is drawn once. The line that is still being written, the draft, is taken back
// and drawn again as it grows.

import { element } from "./dom.js";
import { inlineNodes } from "./markdown_inline.js";

const MAX_DEPTH = 12; // of quotes and lists within each other
const SHORT_DRAFT_CHARS = 1000;
const LONG_DRAFT_GROWTH = 1.1;
const TAB_COLUMNS = 4;

const QUOTE = /^ {0,3}> ?/;
const ITEM = /^[ \t]*(?:[-*+]|(\d{1,9})[.)])[ \t]{1,4}/;
const FENCE = /^[ \t]*(`{3,}(?!`)(?=[^`]*$)|~{3,})[ \t]*(\S{0,30})/;
const HEADING = /^ {0,3}(#{1,6})(?: +|$)/;

export class MarkdownView {
  #root;
  // Both are replaced and never changed, so that a draft is taken back by restoring them.
  #containers = []; // the open quotes and list items, outermost first
  #block = null; // the open paragraph, code block or table
  #line = "";
  #draft = null;

  constructor(root) {
    this.#root = root;
  }

  append(text) {
    this.#root.dir ||= directionOf(text);
    const [first, ...laterLines] = text.replaceAll("\r", "").split("\n");
    this.#line += first;
    for (const line of laterLines) {
      this.#finishLine();
      this.#line = line;
    }
    const draft = this.#draft;
    // Drawing a long line again for every token would take quadratic time.
    const isLong = draft?.numChars > SHORT_DRAFT_CHARS;
    if (isLong && this.#line.length < draft.numChars * LONG_DRAFT_GROWTH) draft.end?.append(first);
    else if (this.#line) this.#drawDraft();
  }

  finish() {
    if (this.#line) this.#finishLine();
  }

  #finishLine() {
    this.#eraseDraft();
    this.#drawLine(this.#line);
    this.#line = "";
  }

  #drawDraft() {
    this.#eraseDraft();
    const before = { containers: this.#containers, block: this.#block };
    this.#draft = { before, numChars: this.#line.length, nodes: [], end: null };
    this.#drawLine(this.#line);
    this.#draft.end?.classList.add("cursor");
  }

  #eraseDraft() {
    if (!this.#draft) return;
    for (const node of this.#draft.nodes) node.remove();
    ({ containers: this.#containers, block: this.#block } = this.#draft.before);
    this.#draft = null;
  }

  get #parent() {
    return this.#containers.at(-1)?.node ?? this.#root;
  }

  #add(parent, tag, properties, children) {
    const node = parent.appendChild(element(tag, properties, children));
    this.#draft?.nodes.push(node);
    return node;
  }

  #addLine(parent, children) {
    const span = this.#add(parent, "span", {}, parent.firstChild ? ["\n", ...children] : children);
    if (this.#draft) this.#draft.end = span;
    return span;
  }

  #addText(parent, text) {
    return this.#addLine(parent, inlineNodes(text, this.#draft !== null));
  }

  #drawLine(line) {
    const { rest, ended } = this.#continueContainers(line);
    if (this.#block?.kind === "code") this.#drawCode(rest);
    else this.#drawBlock(this.#openContainers(rest, ended));
  }

  /** Strips the marks of the containers that the line stays in, and closes the others. */
  #continueContainers(line) {
    let rest = line;
    for (const [depth, container] of this.#containers.entries()) {
      if (container.list && (!rest.trim() || indentOf(rest) >= container.leastIndent)) {
        rest = dedent(rest, container.indent);
      } else if (!container.list && QUOTE.test(rest)) {
        rest = rest.replace(QUOTE, "");
      } else {
        this.#containers = this.#containers.slice(0, depth);
        this.#block = null;
        return { rest, ended: container };
      }
    }
    return { rest, ended: null };
  }

  #openContainers(line, ended) {
    let rest = line;
    for (let list = ended?.list; this.#containers.length < MAX_DEPTH; list = null) {
      const item = !isRule(rest) && ITEM.exec(rest);
      const mark = item || QUOTE.exec(rest);
      if (!mark) break;
      const container = item
        ? this.#openItem(item, list)
        : { node: this.#add(this.#parent, "blockquote") };
      this.#containers = [...this.#containers, container];
      this.#block = null;
      rest = rest.slice(mark[0].length);
    }
    return rest;
  }

  #openItem([mark, number], listBefore) {
    const tag = number ? "ol" : "ul";
    const list =
      listBefore?.localName === tag
        ? listBefore
        : this.#add(this.#parent, tag, number ? { start: Number(number) } : {});
    return {
      node: this.#add(list, "li"),
      list,
      indent: indentOf(mark) + mark.trimStart().length,
      // Models often indent by two spaces under a number, where the standard asks for three.
      leastIndent: indentOf(mark) + 2,
    };
  }

  #drawBlock(line) {
    const before = this.#block;
    const [fence, heading] = [FENCE.exec(line), HEADING.exec(line)];
    this.#block = null;
    if (!line.trim()) return;
    if (fence) {
      const pre = this.#add(this.#parent, "pre", { dir: "ltr" });
      if (fence[2]) pre.dataset.language = fence[2];
      const node = this.#add(pre, "code");
      this.#block = { kind: "code", node, fence: fence[1], indent: indentOf(line) };
    } else if (heading) {
      // The page's own title is the h1.
      const node = this.#add(this.#parent, `h${Math.min(6, heading[1].length + 1)}`);
      this.#addText(node, line.slice(heading[0].length));
    } else if (isRule(line)) {
      this.#add(this.#parent, "hr");
    } else if (before?.kind === "table" && line.includes("|")) {
      this.#block = before;
      this.#drawRow(before.node, "td", line);
    } else if (before?.kind === "paragraph" && !this.#draft && underlines(line, before.lastLine)) {
      this.#openTable(before, line);
    } else {
      const node = before?.kind === "paragraph" ? before.node : this.#add(this.#parent, "p");
      this.#block = { kind: "paragraph", node, lastLine: line, lastSpan: this.#addText(node, line) };
    }
  }

  #drawCode(line) {
    const { node, fence, indent } = this.#block;
    const mark = line.trim();
    const isFence = mark && mark === fence[0].repeat(mark.length) && indentOf(line) < indent + 4;
    if (isFence && (this.#draft || mark.length >= fence.length)) this.#block = null;
    else this.#addLine(node, [dedent(line, indent)]);
  }

  /** The paragraph's last line turns out to be the table's header. */
  #openTable(paragraph, underline) {
    paragraph.lastSpan.remove();
    if (!paragraph.node.firstChild) paragraph.node.remove();
    const table = this.#add(this.#parent, "table");
    const head = this.#add(table, "thead");
    const node = this.#add(table, "tbody");
    this.#block = { kind: "table", node, alignments: cellsOf(underline).map(alignmentOf) };
    this.#drawRow(head, "th", paragraph.lastLine);
  }

  #drawRow(section, tag, line) {
    const row = this.#add(section, "tr");
    for (const [column, text] of cellsOf(line).entries()) {
      const cell = this.#add(row, tag, { className: this.#block.alignments[column] ?? "" });
      // Models have no other way to break a line in a cell.
      this.#addText(cell, text.replace(/<br ?\/?>/g, "\n"));
    }
  }
}

/** Empty if there is no letter. With dir="auto", Chromium would walk the answer at every change. */
function directionOf(text) {
  const letter = /\p{L}/u.exec(text);
  if (!letter) return "";
  return element("span", { dir: "auto" }, [letter[0]]).matches(":dir(rtl)") ? "rtl" : "ltr";
}

function indentOf(line) {
  return /^[ \t]*/.exec(line)[0].replaceAll("\t", " ".repeat(TAB_COLUMNS)).length;
}

function dedent(line, numColumns) {
  let start = 0;
  for (let column = 0; column < numColumns && /[ \t]/.test(line.charAt(start)); start++) {
    column += line[start] === "\t" ? TAB_COLUMNS : 1;
  }
  return line.slice(start);
}

function isRule(line) {
  return /^(?:-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""));
}

function cellsOf(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function underlines(line, header) {
  if (!line.includes("|") || !header.includes("|")) return false;
  return cellsOf(line).every((cell) => /^:?-+:?$/.test(cell));
}

function alignmentOf(underline) {
  if (!underline.endsWith(":")) return "";
  return underline.startsWith(":") ? "center" : "right";
}
