// Finding and filling elements. Text enters the page as text nodes only, whoever wrote it.

const byId = (id) => document.getElementById(id);
const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

// `children` are elements and strings. There may be too many to pass as arguments.
function newElement(tag, children = []) {
  const element = document.createElement(tag);
  let text = "";
  for (const child of children) {
    if (typeof child === "string") text += child;
    else {
      element.append(...(text ? [text, child] : [child]));
      text = "";
    }
  }
  if (text) element.append(text);
  return element;
}

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

const whole = (value) => Math.round(value).toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const capitalized = (text) => text[0].toUpperCase() + text.slice(1);
const sentence = (text) => capitalized(text).replace(/\.?$/, ".");

// Only on a change, so that a selection lasts and a screen reader stays quiet.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// The tone gives the colour: "good", "wary", "bad" or "plain".
function setTonedText(element, tone, text) {
  element.dataset.tone = tone;
  setText(element, text);
}

for (const form of document.forms) {
  form.addEventListener("submit", (event) => event.preventDefault());
}
