// The Markdown within one line: emphasis, code and links. What is not understood stays as it was
// written, and that includes HTML. The work is linear in the line's length.

const MAX_OPEN_MARKS = 16; // beyond this the oldest stays text, which bounds searching and nesting
const LINK_PROTOCOLS = ["http:", "https:", "mailto:"];

const INLINE_MARKS = [
  /\\(?<escaped>[*_`~|#<>.+$-])/, // not brackets, which models escape to write LaTeX
  /(?<!`)(?<ticks>`{1,4})(?!`)(?<code>.*?[^`])\k<ticks>(?!`)/,
  /(?<run>\*+|_+|~+)/,
  /(?<bracket>!?\[)/,
  /\]\(<?(?<target>(?:[^\s()<>]|\([^\s()]*\))+)>?(?: "[^"]*")?\)/,
  /<(?<angled>(?:https?:\/\/|mailto:)[^\s<>]+)>/,
  /(?<bare>\bhttps?:\/\/(?:[^\s<>()[\]*`"\u3000-\u303f\uff00-\uffef]|\([^\s()]*\))+(?<![.,;:!?'_~]))/,
];
const UNFINISHED_MARKS = [
  /(?<!`)`+(?<unfinishedCode>[^`].*)$/,
  /(?<unfinishedTarget>\]\([^\s()]*)$/,
];

const anyMark = (marks) => new RegExp([...marks, /\]/].map((each) => each.source).join("|"), "gs");
const MARK = anyMark(INLINE_MARKS);
const MARK_WHILE_GROWING = anyMark([...INLINE_MARKS, ...UNFINISHED_MARKS]);

// A line that is `growing` is shown as it will be once the marks that it has opened are closed.
function inlineMarkdown(line, growing) {
  const text = growing ? line.replace(/[*_~`]{1,3}$/, "") : line;
  const spans = new Spans();
  let read = 0;
  for (const match of text.matchAll(growing ? MARK_WHILE_GROWING : MARK)) {
    spans.add(text.slice(read, match.index));
    read = match.index + match[0].length;
    const { escaped, code, unfinishedCode, run, bracket, target, angled, bare } = match.groups;
    if (escaped) spans.add(escaped);
    else if (code ?? unfinishedCode) spans.add(codeSpan(code ?? unfinishedCode));
    else if (run) spans.addRun(run, text[match.index - 1], text[read]);
    else if (bracket) spans.open(bracket);
    else if (angled ?? bare) spans.add(link(angled ?? bare, [angled ?? bare]) ?? match[0]);
    else spans.closeBracket(match[0], target, Boolean(match.groups.unfinishedTarget));
  }
  spans.add(text.slice(read));
  if (growing) spans.closeEmphasis();
  return newElement("span", spans.nodes);
}

const codeSpan = (code) => newElement("code", [code.replace(/^ (.+) $/s, "$1")]);

// Null unless the browser itself reads the address as one of the web or of mail.
function link(address, label) {
  let url;
  try {
    url = new URL(address);
  } catch {
    return null;
  }
  if (!LINK_PROTOCOLS.includes(url.protocol)) return null;
  const anchor = newElement("a", label.some(Boolean) ? label : [address]);
  for (const inner of anchor.querySelectorAll("a")) inner.replaceWith(inner.textContent);
  const { href } = url;
  return Object.assign(anchor, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

// Emphasis opens towards the neighbour of more weight, and closes away from it. Scripts without
// spaces weigh as punctuation does, so that it can begin and end anywhere in them.
const [SPACE, PUNCTUATION, LETTER] = [0, 1, 2];

function weightOf(character = " ") {
  if (/\s/.test(character)) return SPACE;
  return /[\d\p{sc=Latin}\p{sc=Greek}\p{sc=Cyrillic}]/u.test(character) ? LETTER : PUNCTUATION;
}

// Whether a run of *, _ or ~ belongs to a name or a formula: a_b, 2*3, x**2, ~5, a_{i}.
function isLiteralRun(run, before, after) {
  if (run.length > 3 || (run[0] === "~" && run !== "~~") || (run === "_" && after === "{")) {
    return true;
  }
  const inWord = weightOf(before) === LETTER && weightOf(after) === LETTER;
  return inWord && (run !== "**" || /\d/.test(after));
}

// A line's strings and elements so far. A mark that opens is added as text, and is taken out
// again if something closes it.
class Spans {
  nodes = [];
  #openers = []; // each with its place in `nodes`

  add(node) {
    this.nodes.push(node);
  }

  open(mark) {
    if (this.#openers.length === MAX_OPEN_MARKS) this.#openers.shift();
    this.#openers.push({ mark, at: this.nodes.length });
    this.add(mark);
  }

  addRun(run, before, after) {
    if (isLiteralRun(run, before, after)) return this.add(run);
    const [left, right] = [weightOf(before), weightOf(after)];
    const rest = left !== SPACE && left >= right ? this.#closeRun(run) : run;
    if (rest && right !== SPACE && right >= left) this.open(rest);
    else this.add(rest);
  }

  // An image becomes a link to it, since showing it would call another server.
  closeBracket(written, target, unfinished) {
    const opener = this.#openers.findLast(({ mark }) => mark.endsWith("["));
    if (!opener) return this.add(written);
    this.#openers = this.#openers.filter((each) => each !== opener);
    const anchor = target && link(target, this.nodes.slice(opener.at + 1));
    if (anchor) {
      this.#openers = this.#openers.filter(({ at }) => at < opener.at);
      this.nodes.splice(opener.at, Infinity, anchor);
    } else if (unfinished) this.nodes[opener.at] = "";
    else this.add(written);
  }

  closeEmphasis() {
    const marks = this.#openers.map(({ mark }) => mark).filter((mark) => !mark.endsWith("["));
    for (const mark of marks.reverse()) this.#closeRun(mark);
  }

  // Returns the part of the run that closed nothing.
  #closeRun(run) {
    while (run) {
      const opener =
        this.#openers.findLast(({ mark }) => mark === run) ??
        this.#openers.findLast(({ mark }) => mark[0] === run[0]);
      if (!opener) break;
      const used = Math.min(2, run.length, opener.mark.length);
      const tag = run === "~~" ? "s" : used === 2 ? "strong" : "em";
      this.add(newElement(tag, this.nodes.splice(opener.at + 1)));
      this.nodes[opener.at] = opener.mark = opener.mark.slice(used);
      this.#openers = this.#openers.filter(({ mark, at }) => mark && at <= opener.at);
      run = run.slice(used);
    }
    return run;
  }
}
