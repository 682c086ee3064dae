// Markdown's blocks, built a line at a time. A line only ever adds nodes, so it can be taken back.
//
// Where models and CommonMark differ, this follows the models: a line break is kept, two spaces
// nest a list under any marker, a line that is not indented leaves its list, and only its closing
// fence ends the code in a list.

const MAX_DEPTH = 16; // of lists and quotes. Deeper markers stay text.
const MAX_COLUMNS = 64; // the last takes the rest of its row
const TAB_COLUMNS = 4;

const QUOTE = /^[ \t]*> ?/;
const ITEM = /^[ \t]*(?:[-*+•]|(?<number>\d{1,9})[.)])[ \t]{1,4}/;
const FENCE = /^[ \t]*(?<fence>`{3,}(?=[^`]*$)|~{3,})[ \t]*(?<language>[\w+#.-]{0,24})/;
const HEADING = /^ {0,3}(?<level>#{1,6})[ \t]/;
const UNDERLINE = /^(?:={3,}|-{3,})$/;

const isBlank = (text) => !/\S/.test(text);
const isRule = (text) => /^(?:-{3,}|\*{3,}|_{3,})$/.test(text.replace(/\s/g, ""));
const widthOf = (text) => text.replaceAll("\t", " ".repeat(TAB_COLUMNS)).length;
const indentOf = (text) => widthOf(/^[ \t]*/.exec(text)[0]);

function dedent(text, columns) {
  let at = 0;
  while (columns > 0 && (text[at] === " " || text[at] === "\t")) columns -= widthOf(text[at++]);
  return text.slice(at);
}

function cellsOf(line) {
  const row = line.trim().replace(/^\|/, "").replace(/(?<!\\)\|$/, "");
  const cells = [];
  let start = 0;
  for (const match of row.matchAll(/\\.|`[^`]*`|\|/g)) {
    if (match[0] !== "|" || cells.length === MAX_COLUMNS - 1) continue;
    cells.push(row.slice(start, match.index));
    start = match.index + 1;
  }
  cells.push(row.slice(start));
  // A cell has no other way than <br> to break a line.
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|").replace(/<br ?\/?>/g, "\n"));
}

// Each column's alignment, if this is the line under a table's head, such as |:--|--:|.
function alignmentsOf(line) {
  const cells = line.includes("|") ? cellsOf(line.replace(/^[\s>]+/, "")) : [""];
  if (!cells.every((cell) => /^:?-+:?$/.test(cell))) return null;
  return cells.map((cell) => (!cell.endsWith(":") ? "" : cell[0] === ":" ? "center" : "right"));
}

class Blocks {
  #root;
  #containers = []; // the open quotes { element } and items { element, list, indent, textIndent }
  #leaf = null; // the open block that takes text: { kind, element, ... }. It is never changed.
  #added = null; // since the checkpoint

  constructor(root) {
    this.#root = root;
  }

  // Returns a function that takes back every line added from now on.
  checkpoint() {
    const [containers, leaf, added] = [[...this.#containers], this.#leaf, (this.#added = [])];
    return () => {
      for (const node of added) node.remove();
      [this.#containers, this.#leaf, this.#added] = [containers, leaf, null];
    };
  }

  // `next` is the line after it, or null if that is yet to come.
  addLine(line, next, growing = false) {
    if (this.#leaf?.kind === "underline") {
      this.#leaf = this.#leaf.then; // the line before has used this one
      return;
    }
    let [depth, text] = this.#continueContainers(line);
    if (depth === this.#containers.length && this.#continueCode(text)) return;
    const [previous] = this.#containers.splice(depth);
    if (previous) this.#leaf = null;
    text = this.#openContainers(text, previous?.list);
    if (isBlank(text)) this.#leaf = null;
    else this.#addText(text, next, growing);
  }

  // How many of the open containers the line is in, and the line without their markers.
  #continueContainers(text) {
    let depth = 0;
    for (const { list, indent, textIndent } of this.#containers) {
      const inside = list
        ? isBlank(text) || indentOf(text) >= indent + 2 || this.#leaf?.kind === "fenced"
        : QUOTE.test(text);
      if (!inside) break;
      text = list ? dedent(text, textIndent) : text.replace(QUOTE, "");
      depth++;
    }
    return [depth, text];
  }

  // An item at the start of `text` goes on with `list`, if that is of its kind.
  #openContainers(text, list) {
    while (this.#containers.length < MAX_DEPTH && !isRule(text)) {
      const marker = QUOTE.exec(text) ?? ITEM.exec(text);
      if (!marker) break;
      if (marker.groups) {
        const { number } = marker.groups;
        const tag = number ? "ol" : "ul";
        if (list?.localName !== tag) {
          list = this.#add(tag);
          if (number) list.start = Number(number);
        }
        const indents = { indent: indentOf(text), textIndent: widthOf(marker[0]) };
        this.#containers.push({ element: this.#add("li", list), list, ...indents });
      } else this.#containers.push({ element: this.#add("blockquote") });
      [text, list, this.#leaf] = [text.slice(marker[0].length), null, null];
    }
    return text;
  }

  // Whether the open block is code, and has taken the line.
  #continueCode(text) {
    const leaf = this.#leaf;
    if (leaf?.kind === "fenced") {
      const bare = text.trim();
      const closes = bare.startsWith(leaf.fence) && !bare.replaceAll(leaf.fence[0], "");
      if (closes && indentOf(text) < leaf.indent + TAB_COLUMNS) this.#leaf = null;
      else this.#addCode(text);
      return true;
    }
    if (leaf?.kind !== "indented") return false;
    if (isBlank(text)) this.#leaf = { ...leaf, gap: `${leaf.gap}\n` };
    else if (indentOf(text) >= leaf.indent) this.#addCode(text);
    else this.#leaf = null;
    return this.#leaf !== null;
  }

  #addText(text, next, growing) {
    const fenced = FENCE.exec(text)?.groups;
    const heading = HEADING.exec(text);
    const kind = this.#leaf?.kind;
    if (fenced) {
      const { fence, language } = fenced;
      this.#openCode({ kind: "fenced", fence, indent: indentOf(text) }, language);
    } else if (heading) {
      const title = text.slice(heading[0].length).trim().replace(/ #+$/, "");
      this.#addHeading(heading.groups.level.length, title, growing);
    } else if (isRule(text)) {
      this.#add("hr");
      this.#leaf = null;
    } else if (text.includes("|") && kind === "table") {
      this.#addRow(this.#leaf.element, "td", this.#leaf.alignments, text, growing);
    } else if (text.includes("|") && (next === null ? /^\s*\|/.test(text) : alignmentsOf(next))) {
      this.#openTable(text, alignmentsOf(next ?? "") ?? [], growing);
    } else if (kind === "paragraph") {
      this.#addSpan(this.#leaf.element, inlineMarkdown(`\n${text.trimEnd()}`, growing));
    } else if (indentOf(text) >= TAB_COLUMNS) {
      this.#openCode({ kind: "indented", indent: TAB_COLUMNS });
      this.#addCode(text);
    } else if (!this.#containers.length && UNDERLINE.test(next?.trimEnd() ?? "")) {
      this.#addHeading(next[0] === "=" ? 1 : 2, text.trim(), growing);
      this.#leaf = { kind: "underline", then: null };
    } else {
      this.#leaf = { kind: "paragraph", element: this.#add("p") };
      this.#addSpan(this.#leaf.element, inlineMarkdown(text.trim(), growing));
    }
  }

  // The page's own headings are the first two levels.
  #addHeading(level, title, growing) {
    this.#addSpan(this.#add(`h${Math.min(level + 2, 6)}`), inlineMarkdown(title, growing));
    this.#leaf = null;
  }

  #openCode(leaf, language) {
    const box = this.#add("pre");
    if (language) box.dataset.language = language;
    this.#leaf = { ...leaf, element: this.#add("code", box), gap: "" };
  }

  #addCode(text) {
    const { element, gap, indent } = this.#leaf;
    this.#addSpan(element, newElement("span", [gap, dedent(text, indent)]));
    this.#leaf = { ...this.#leaf, gap: "\n" };
  }

  #openTable(head, alignments, growing) {
    const table = this.#add("table");
    this.#addRow(this.#add("thead", table), "th", alignments, head, growing);
    const then = { kind: "table", element: this.#add("tbody", table), alignments };
    this.#leaf = { kind: "underline", then };
  }

  #addRow(section, tag, alignments, text, growing) {
    const row = this.#add("tr", section);
    cellsOf(text).forEach((content, column, { length }) => {
      const cell = this.#add(tag, row);
      if (alignments[column]) cell.className = alignments[column];
      this.#addSpan(cell, inlineMarkdown(content, growing && column === length - 1));
    });
  }

  #add(tag, parent = this.#containers.at(-1)?.element ?? this.#root) {
    const element = parent.appendChild(newElement(tag));
    this.#added?.push(element);
    return element;
  }

  #addSpan(parent, span) {
    parent.append(span);
    this.#added?.push(span);
  }
}
