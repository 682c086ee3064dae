// Shows Markdown while it is being written. Elements are made one by one and text is only ever put
// in text nodes, so nothing that a model writes is parsed as HTML.
//
// A line is *settled* once the line after it has ended, since that one may make it a heading or a
// table's head. A settled line is drawn once. Only the last two lines are drawn again as text
// arrives, and the result does not depend on the pieces in which it came.

// Very long lines wait until they have grown by this share, which keeps the total work linear.
const REDRAW_GROWTH = 1 / 200;

const ONLY_MARKS = /^(?:[\s>#*_`~|:=+-]{0,200}|\s*\d{1,3}[.)]?\s*)$/;

class MarkdownView {
  #element;
  #blocks;
  #unsettled = "";
  #numUndrawn = 0;
  #takeBack = null;

  constructor(element) {
    this.#element = element;
    this.#blocks = new Blocks(element);
  }

  get isEmpty() {
    return !this.#element.hasChildNodes();
  }

  // The element in which the text now ends.
  get lastLine() {
    let element = this.#element;
    while (element.localName !== "span" && element.lastElementChild) {
      element = element.lastElementChild;
    }
    return element;
  }

  write(text) {
    this.#unsettled += text;
    this.#numUndrawn += text.length;
  }

  // Show what has been written. More may follow.
  draw() {
    if (this.#numUndrawn <= this.#unsettled.length * REDRAW_GROWTH) return;
    const lines = this.#settleAllBut(2);
    const last = lines.pop();
    // Until a word follows them, it is not known what a line's first marks will turn out to be.
    const growing = ONLY_MARKS.test(last) ? null : last;
    this.#takeBack = this.#blocks.checkpoint();
    if (lines.length) this.#blocks.addLine(lines[0], growing);
    if (growing) this.#blocks.addLine(growing, null, true);
  }

  // Show it all. Nothing more follows.
  end() {
    this.#settleAllBut(0);
  }

  // Returns the lines that are left.
  #settleAllBut(count) {
    this.#takeBack?.();
    const lines = this.#unsettled.split(/\r?\n/);
    if (!count && !lines.at(-1)) lines.pop();
    const settled = Math.max(0, lines.length - count);
    for (let at = 0; at < settled; at++) this.#blocks.addLine(lines[at], lines[at + 1] ?? "");
    const left = lines.slice(settled);
    [this.#unsettled, this.#numUndrawn, this.#takeBack] = [left.join("\n"), 0, null];
    return left;
  }
}
