// Finding and filling elements. Text enters the page as text nodes only, whoever wrote it.

const byId = (id) => document.getElementById(id);
const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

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
