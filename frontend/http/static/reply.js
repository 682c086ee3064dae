// A reply on screen: its thought, its answer, and a note on how it ended.

const REPLY_PARTS = ["reasoning", "content"];

class ReplyView {
  #element;
  #thought;
  #note;
  #parts = {}; // a MarkdownView for each
  #answered = false;
  #cursor = null; // the element after which it is drawn

  constructor(element) {
    this.#element = element;
    this.#thought = element.querySelector(".thought");
    this.#note = element.querySelector(".note");
    for (const part of REPLY_PARTS) {
      this.#parts[part] = new MarkdownView(element.querySelector(`.${part}`));
    }
  }

  // More of the reply, as { reasoning, content }. It is not seen until `show`.
  write(delta) {
    for (const part of REPLY_PARTS) this.#parts[part].write(delta[part] ?? "");
  }

  // `ending` is null while the reply is being written.
  show(ending) {
    for (const part of Object.values(this.#parts)) {
      if (ending) part.end();
      else part.draw();
    }
    this.#showThought(ending);
    this.#moveCursor(ending);
    const { kind, note } = ending ?? { kind: "pending", note: "" };
    this.#element.className = `message assistant ${kind}`;
    this.#element.ariaBusy = !ending; // so that a screen reader waits, and reads the reply whole
    const label = ["stopped", "failed"].includes(kind) ? "Incomplete. " : "";
    setText(this.#note, label + note);
  }

  // It folds once, as the answer begins. After that it stays as the reader leaves it.
  #showThought(ending) {
    if (!this.#answered && !this.#parts.content.isEmpty) {
      this.#answered = true;
      this.#thought.open = false;
    }
    this.#thought.hidden = this.#parts.reasoning.isEmpty;
    setText(this.#thought.firstElementChild, ending || this.#answered ? "Thought" : "Thinking…");
  }

  #moveCursor(ending) {
    const { reasoning, content } = this.#parts;
    this.#cursor?.classList.remove("cursor");
    const writing = this.#answered || reasoning.isEmpty ? content : reasoning;
    this.#cursor = ending ? null : writing.lastLine;
    this.#cursor?.classList.add("cursor");
  }
}
