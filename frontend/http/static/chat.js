// The chat box. Whatever a user or a model wrote enters the page as text nodes only.

let conversation = [];
let answering = null; // the AbortController of the reply that is being written

function addMessage(role, text) {
  const message = fromTemplate("message");
  message.classList.add(role);
  message.querySelector(".content").textContent = text;
  byId("messages").append(message);
  message.scrollIntoView({ block: "nearest" });
  return message;
}

// A reader who has scrolled up is left there.
function write(element, text) {
  const log = byId("messages");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  if (text) element.append(text);
  if (atEnd) log.scrollTop = log.scrollHeight;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const complete = (unread + value).split("\n\n");
    unread = complete.pop();
    for (const event of complete) {
      if (event === "data: [DONE]") return;
      yield JSON.parse(event.slice("data: ".length));
    }
  }
}

// Returns a line about how the reply went.
async function streamReply(messages, reply, signal) {
  const body = JSON.stringify({ messages, stream: true, stream_options: { include_usage: true } });
  const sentAt = performance.now();
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const firstAt = performance.now(); // the status comes with the first token
  const facts = [`first token in ${whole(firstAt - sentAt)} ms`];
  for await (const { error, usage, choices } of events(response)) {
    if (error) throw new Error(error.message);
    if (usage) facts.unshift(`${whole(usage.completion_tokens)} tokens`);
    for (const { delta, finish_reason } of choices) {
      write(reply.querySelector(".reasoning"), delta.reasoning);
      write(reply.querySelector(".content"), delta.content);
      if (finish_reason === "length") facts.push("cut off at the length limit");
    }
  }
  return facts.join(" · ");
}

async function ask(content) {
  const earlier = conversation; // which "New chat" may replace meanwhile
  const question = { role: "user", content };
  addMessage("user", content);
  const reply = addMessage("assistant", "");
  const { signal } = (answering = new AbortController());
  reply.classList.add("pending");
  byId("send").textContent = "Stop";
  const note = await streamReply([...earlier, question], reply, signal).catch((error) => {
    reply.classList.toggle("failed", !signal.aborted);
    return signal.aborted ? "Stopped" : error.message;
  });
  write(reply.querySelector(".note"), note);
  // A question that got nothing, as one that is too long, must not spoil the next.
  const answer = reply.querySelector(".content").textContent;
  if (answer) earlier.push(question, { role: "assistant", content: answer });
  reply.classList.remove("pending");
  byId("send").textContent = "Send";
  answering = null;
}

byId("compose").addEventListener("submit", () => {
  const content = byId("prompt").value.trim();
  if (answering) {
    answering.abort();
  } else if (content) {
    byId("prompt").value = "";
    ask(content);
  }
});

byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!answering) byId("compose").requestSubmit();
});

byId("clear").addEventListener("click", () => {
  answering?.abort();
  conversation = [];
  byId("messages").replaceChildren();
});
