// The Markdown that models write, as DOM nodes. HTML stays text, and a picture becomes a link.

import { copyButton, element } from "./dom.js";

const MOST_DEPTH = 12;
const FENCE = /^(\s*)(`{3,}|~{3,})\s*([^`\s]*)[^`]*$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +(?=\S)/;
const TABLE_RULE = /^[\s|:]*-[\s|:-]*$/;
// Spans are bounded, so that a text full of unmatched marks takes linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!"#$%&'*+,\-./:;<=>?@\\^_`|~])/,
    /(?<!`)(?<ticks>`{1,3})(?<code>[^`][^]{0,2000}?)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<url>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /(?<bare>https?:\/\/[^\s<>"]{0,2000}[^\s<>".,;:!?)\]*_'])/,
    /\*\*\*(?=\S)(?<both>[^]{1,2000}?)(?<=\S)\*\*\*/,
    /\*\*(?=\S)(?<strong>[^]{1,2000}?)(?<=\S)\*\*(?!\*)/,
    /~~(?=\S)(?<del>[^]{1,2000}?)(?<=\S)~~/,
    /(?<![\w*])(?<mark>[*_])(?![\s*_])(?<em>[^]{1,2000}?)(?<![\s*_])\k<mark>(?![\w*])/,
  ]
    .map((part) => part.source)
    .join("|"),
  "g",
);

// Shows a text that may have grown. Blocks that are unchanged stay, and so does a selection in them.
export function render(container, text) {
  const parsed = blocks(text.replaceAll("\r\n", "\n").split("\n"), 0);
  parsed.forEach(({ source, build }, index) => {
    const old = container.children[index];
    if (old?.markdown === source) return;
    const made = Object.assign(build(), { markdown: source });
    if (old) old.replaceWith(made);
    else container.append(made);
  });
  while (container.children.length > parsed.length) container.lastChild.remove();
}

function blocks(lines, depth) {
  const readers = depth < MOST_DEPTH ? [code, heading, rule, quote, list, table] : [];
  const found = [];
  for (let at = 0; at < lines.length; ) {
    if (!lines[at].trim()) {
      at++;
      continue;
    }
    let block;
    for (const read of [...readers, paragraph]) block ??= read(lines, at, depth);
    found.push({ source: lines.slice(at, block.end).join("\n"), build: block.build });
    at = block.end;
  }
  return found;
}

const nested = (lines, depth) => blocks(lines, depth + 1).map((block) => block.build());

// Returns the index of the first line from `at` on that fails the test.
function extent(lines, at, goesOn) {
  while (at < lines.length && goesOn(lines[at], at)) at++;
  return at;
}

// Each reader returns where its block ends and how to build it, or nothing if none starts at `at`.

function code(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return;
  const closer = new RegExp(`^\\s*${fence}+\\s*$`);
  const end = extent(lines, at + 1, (line) => !closer.test(line));
  const build = () => {
    const inner = lines.slice(at + 1, end).map((line) => outdented(line, indent.length));
    const text = inner.join("\n");
    const bar = element("div", { className: "bar" }, element("span", {}, language), copyButton(text));
    const body = element("pre", { tabIndex: 0 }, element("code", {}, text));
    return element("div", { className: "code" }, bar, body);
  };
  return { end: end + 1, build };
}

function heading(lines, at) {
  const [, hashes, text] = HEADING.exec(lines[at]) ?? [];
  if (hashes) return { end: at + 1, build: () => element(`h${hashes.length}`, {}, ...inline(text)) };
}

function rule(lines, at) {
  if (RULE.test(lines[at])) return { end: at + 1, build: () => element("hr") };
}

function quote(lines, at, depth) {
  const end = extent(lines, at, (line) => QUOTE.test(line));
  if (end === at) return;
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return { end, build: () => element("blockquote", {}, ...nested(inner, depth)) };
}

function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return;
  const isOrdered = (match) => /\d/.test(match[2]);
  const isInner = (line) => !line.trim() || line.search(/\S/) > first[1].length + 1;
  const items = [];
  let end = at;
  let match = first;
  while (match && isOrdered(match) === isOrdered(first)) {
    const width = match[0].length;
    const next = extent(lines, end + 1, isInner);
    const rest = lines.slice(end + 1, next).map((line) => outdented(line, width));
    items.push([lines[end].slice(width), ...rest]);
    end = next;
    match = ITEM.exec(lines[end] ?? "");
  }
  const build = () => {
    const children = items.map((item) => element("li", {}, ...nested(item, depth)));
    if (isOrdered(first)) return element("ol", { start: parseInt(first[2]) }, ...children);
    return element("ul", {}, ...children);
  };
  return { end, build };
}

function startsTable(lines, at) {
  const below = lines[at + 1] ?? "";
  return lines[at].includes("|") && below.includes("|") && TABLE_RULE.test(below);
}

function table(lines, at) {
  if (!startsTable(lines, at)) return;
  const end = extent(lines, at + 2, (line) => line.includes("|"));
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
  const alignment = (cell) => (!cell.endsWith(":") ? "" : cell.startsWith(":") ? "center" : "right");
  const build = () => {
    const alignments = cells(lines[at + 1]).map(alignment);
    const cell = (tag, text, index) => element(tag, { className: alignments[index] ?? "" }, ...inline(text));
    const row = (tag, line) => element("tr", {}, ...cells(line).map((text, index) => cell(tag, text, index)));
    const rows = [row("th", lines[at]), ...lines.slice(at + 2, end).map((line) => row("td", line))];
    return element("div", { className: "table" }, element("table", {}, ...rows));
  };
  return { end, build };
}

function paragraph(lines, at) {
  const startsOther = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((mark) => mark.test(line));
  const goesOn = (line, index) => line.trim() && !startsOther(line) && !startsTable(lines, index);
  const end = extent(lines, at + 1, goesOn);
  return { end, build: () => element("p", {}, ...inline(lines.slice(at, end).join("\n").trim())) };
}

function outdented(line, width) {
  return line.slice(Math.min(width, line.search(/[^ ]|$/)));
}

function inline(text, depth = 0) {
  if (depth > MOST_DEPTH) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(end, match.index), span(match, depth + 1));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span(match, depth) {
  const { escaped, code, label, url, bare, both, strong, del, em } = match.groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (both) return element("strong", {}, element("em", {}, ...inline(both, depth)));
  if (!(url ?? bare)) {
    const tag = strong ? "strong" : del ? "del" : "em";
    return element(tag, {}, ...inline(strong ?? del ?? em, depth));
  }
  const href = url ?? bare;
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return match[0];
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label || href);
}
