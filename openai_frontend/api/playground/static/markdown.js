// The Markdown that models write, as DOM nodes. HTML stays text, and an image becomes a link, never a request.

import { element } from "./dom.js";

const DEEPEST = 12; // levels of lists and quotes; anything deeper is plain text
const FENCE = /^\s*(`{3,}|~{3,})[^`]*$/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;

// Spans are bounded, so that a reply full of unmatched marks still takes linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]|#])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,500}?)\k<ticks>/,
    /!?\[(?<label>[^[\]\n]{0,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,100}\)){1,1000})\)/,
    /\*\*(?<strong>[^\s].{0,500}?)\*\*(?!\*)/,
    /~~(?<del>[^\s].{0,500}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_](?:.{0,500}?\S)??)\k<mark>(?![\w*])/,
  ]
    .map((part) => part.source)
    .join("|"),
  "g",
);

export function renderMarkdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

// Each reader takes the lines and a position, and gives a node and the position after it.
function blocks(lines, depth) {
  if (depth > DEEPEST) return [element("p", {}, lines.join("\n"))];
  const nodes = [];
  for (let at = 0; at < lines.length; ) {
    if (lines[at].trim()) {
      const [node, next] = (readerAt(lines, at) ?? paragraph)(lines, at, depth);
      nodes.push(node);
      at = next;
    } else at++;
  }
  return nodes;
}

function readerAt(lines, at) {
  const line = lines[at];
  if (FENCE.test(line)) return fenced;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return rule;
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  return line.includes("|") && TABLE_RULE.test(lines[at + 1] ?? "") ? table : null;
}

function skipWhile(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

const indentOf = (line) => line.length - line.trimStart().length;

function paragraph(lines, at) {
  const end = skipWhile(lines, at + 1, (line, index) => line.trim() && !readerAt(lines, index));
  return [element("p", {}, ...inline(lines.slice(at, end).join("\n"))), end];
}

// A fence that is still open runs to the end, as it does while a reply streams.
function fenced(lines, at) {
  const [, fence] = FENCE.exec(lines[at]);
  const end = skipWhile(lines, at + 1, (line) => !line.trim().startsWith(fence));
  return [element("pre", { tabIndex: 0 }, lines.slice(at + 1, end).join("\n")), end + 1];
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]);
  return [element(`h${Math.min(marks.length + 1, 6)}`, {}, ...inline(text)), at + 1];
}

function rule(_, at) {
  return [element("hr"), at + 1];
}

function quote(lines, at, depth) {
  const end = skipWhile(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", {}, ...blocks(inner, depth + 1)), end];
}

function list(lines, at, depth) {
  const [, indent, start] = ITEM.exec(lines[at]);
  const node = start ? element("ol", { start: Number(start) }) : element("ul");
  for (let item; (item = ITEM.exec(lines[at] ?? "")) && Boolean(item[2]) === Boolean(start); ) {
    const width = item[0].length;
    const end = skipWhile(lines, at + 1, (line) => !line.trim() || indentOf(line) > indent.length);
    const rest = lines.slice(at + 1, end).map((line) => line.slice(Math.min(width, indentOf(line))));
    node.append(element("li", {}, ...blocks([lines[at].slice(width), ...rest], depth + 1)));
    at = end;
  }
  return [node, at];
}

function table(lines, at) {
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", {}, ...cells.map((cell) => element(tag, {}, ...inline(cell.trim()))));
  };
  const end = skipWhile(lines, at + 2, (line) => line.includes("|"));
  const rows = lines.slice(at + 2, end).map((line) => row(line, "td"));
  return [element("table", {}, row(lines[at], "th"), ...rows), end];
}

function inline(text) {
  const nodes = [];
  let at = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(at, match.index), span(match.groups));
    at = match.index + match[0].length;
  }
  return [...nodes, text.slice(at)];
}

function span({ escaped, code, label, target, strong, del, em }) {
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (target) return link(label || target, target);
  return element(strong ? "strong" : del ? "del" : "em", {}, ...inline(strong ?? del ?? em));
}

function link(label, href) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return label;
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}
