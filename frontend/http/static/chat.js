// The chat box. It keeps two things true:
//
// - No message is lost. It is in the box or in the conversation, and both outlast a reload. One
//   that gets no reply at all goes back to the box.
// - The model is sent the conversation that is on screen, but for the turns marked as left out.

const NEAR_END_PIXELS = 40;
const REST_PER_DRAWING = 4; // how many times as long as it took
const MAX_REST_MS = 2000; // a frame seems to take very long if the tab is suspended in it

const messageBox = byId("prompt");
const log = byId("messages");

let turns = []; // as conversation.js describes them
let clearedTurns = []; // those that "New chat" removed, until the next message
let answering = null; // while a reply is being written, its { controller, finished }
let undrawn = null; // the turn that has text to show
let drawing = false;

const views = new WeakMap(); // each turn's { element, reply }

function addTurn(turn) {
  const element = fromTemplate("turn");
  element.querySelector(".user .content").textContent = turn.question;
  element.querySelector(".retry").addEventListener("click", retry);
  const reply = new ReplyView(element.querySelector(".assistant"));
  reply.write(turn);
  views.set(turn, { element, reply });
  turns.push(turn);
  log.append(element);
  showReply(turn);
}

function removeLastTurn() {
  const turn = turns.pop();
  views.get(turn).element.remove();
  return turn;
}

const showReply = (turn) => views.get(turn).reply.show(turn.ending);

function setLeftOut(count) {
  turns.forEach((turn, at) => {
    turn.leftOut = at < count;
    views.get(turn).element.classList.toggle("left-out", turn.leftOut);
  });
  const messages = counted(2 * count, "message");
  const note = `The model's context is full, so it no longer sees the first ${messages}.`;
  setText(byId("context-note"), count ? note : "");
}

function showTurns(shown) {
  turns = [];
  log.replaceChildren();
  shown.forEach(addTurn);
  setLeftOut(shown.filter((turn) => turn.leftOut).length);
  save("turns", turns);
  scrollToEnd();
}

const distanceFromEnd = () => log.scrollHeight - log.scrollTop - log.clientHeight;

function scrollToEnd() {
  log.scrollTop = log.scrollHeight;
}

// Makes a change to the log and follows it down, unless the reader has scrolled up.
function following(change) {
  const atEnd = distanceFromEnd() < NEAR_END_PIXELS;
  change();
  if (atEnd) scrollToEnd();
}

// A notice, a growing message box or a phone's keyboard takes height from the log.
function followResizing() {
  let height = log.clientHeight;
  new ResizeObserver(() => {
    if (distanceFromEnd() < NEAR_END_PIXELS + height - log.clientHeight) scrollToEnd();
    height = log.clientHeight;
  }).observe(log);
}

function write(turn, delta) {
  for (const part of REPLY_PARTS) turn[part] += delta[part] ?? "";
  views.get(turn).reply.write(delta);
  undrawn = turn;
  if (!drawing) keepDrawing();
}

// The browser lays out a whole table or block of code again for each change to it. So a rest
// follows each frame, and drawing takes a fixed share of the time however long the reply is.
async function keepDrawing() {
  drawing = true;
  while (undrawn) {
    await new Promise(requestAnimationFrame);
    const began = performance.now();
    following(() => showReply(undrawn));
    undrawn = null;
    await sleep(0); // until the frame has been painted
    await sleep(Math.min(MAX_REST_MS, REST_PER_DRAWING * (performance.now() - began)));
  }
  drawing = false;
}

function setDraft(text) {
  messageBox.value = text;
  save(messageBox.id, text);
}

function endLastTurn(ending) {
  const turn = turns.at(-1);
  if (turn.content || turn.reasoning) {
    turn.ending = ending;
    showReply(turn);
  } else {
    removeLastTurn();
    // Ahead of anything that was typed meanwhile, which is kept too.
    setDraft([turn.question, messageBox.value].filter(Boolean).join("\n\n"));
    const cause = ending.kind === "complete" ? "The model wrote nothing." : ending.note;
    const tone = ending.kind === "failed" ? "bad" : "wary";
    setTonedText(byId("problem"), tone, `${cause} Your message is back in the box.`);
  }
  save("turns", turns);
}

function ask(question) {
  const earlier = [...turns];
  const turn = { question, reasoning: "", content: "", ending: null, leftOut: false };
  addTurn(turn);
  save("turns", turns);
  setText(byId("problem"), "");
  setClearedTurns([]);
  const controller = new AbortController();
  const finished = answer(earlier, question, {
    signal: controller.signal,
    onAccepted: (leftOut) => following(() => setLeftOut(leftOut)),
    onDelta: (delta) => write(turn, delta),
  }).then((ending) => {
    following(() => endLastTurn(ending));
    setAnswering(null);
  });
  setAnswering({ controller, finished });
  scrollToEnd();
}

// Stop is a button of its own, beside Send, so that a double click on either does one thing.
function setAnswering(value) {
  answering = value;
  if (document.activeElement === byId("stop")) messageBox.focus();
  byId("stop").hidden = !answering;
  byId("send").ariaDisabled = Boolean(answering); // `disabled` would drop the keyboard's focus
}

function setClearedTurns(value) {
  clearedTurns = value;
  byId("restore").hidden = !clearedTurns.length;
}

function send() {
  const question = messageBox.value; // as it is, since its indent may be code's
  if (answering || !question.trim() || !checkSettings()) return;
  setDraft("");
  ask(question);
}

function retry() {
  if (answering || !checkSettings()) return;
  log.focus(); // its button is about to go
  ask(removeLastTurn().question);
}

async function stop() {
  answering?.controller.abort();
  await answering?.finished;
}

async function newChat() {
  await stop();
  if (turns.length) setClearedTurns(turns);
  showTurns([]);
  setText(byId("problem"), "");
  messageBox.focus();
}

function restoreChat() {
  showTurns(clearedTurns);
  setClearedTurns([]);
  messageBox.focus();
}

function sendOnEnter(event) {
  // A touch screen's keyboard has no Shift+Enter, so there Enter begins a line.
  const touch = matchMedia("(pointer: coarse)").matches;
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || touch) return;
  event.preventDefault();
  send();
}

byId("compose").addEventListener("submit", send);
byId("stop").addEventListener("click", stop);
byId("clear").addEventListener("click", newChat);
byId("restore").addEventListener("click", restoreChat);
messageBox.addEventListener("keydown", sendOnEnter);
// For the reply so far. A page is hidden before it is reloaded, and before a phone discards it.
document.addEventListener("visibilitychange", () => save("turns", turns));

followResizing();
keepAcrossReloads(messageBox);
messageBox.focus();
showTurns(load("turns", []));
if (turns.at(-1)?.ending === null) endLastTurn(INTERRUPTED);
