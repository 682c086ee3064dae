// From a conversation to a reply: which turns fit the model's context, and how the reply ended.
//
// A turn is a question with its reply: { question, reasoning, content, ending, leftOut }. The
// ending is null while the reply is being written, and then { kind, note }. Its kind is "complete",
// "stopped" (by the user or a limit) or "failed". A turn is left out once it no longer fits.

const REPLY_TOKENS = 512; // the room kept for a reply, but at most a quarter of the context
const TOO_LONG_CODES = ["context_length_exceeded", "request_too_large"];

const STOPPED = { kind: "stopped", note: "Stopped." };
const INTERRUPTED = { kind: "stopped", note: "The page was reloaded before the reply ended." };
const failure = (note) => ({ kind: "failed", note });

function messagesFor(system, earlier, question) {
  return [
    ...(system ? [{ role: "system", content: system }] : []),
    ...earlier.flatMap((turn) => [
      { role: "user", content: turn.question },
      { role: "assistant", content: turn.content, reasoning_content: turn.reasoning || undefined },
    ]),
    { role: "user", content: question },
  ];
}

async function leavesRoomForReply(model, messages, signal) {
  try {
    const body = { model, messages };
    const { count, max_model_len } = await callForJson("tokenize", { body, signal });
    return count + Math.min(REPLY_TOKENS, max_model_len / 4) <= max_model_len;
  } catch (error) {
    if (TOO_LONG_CODES.includes(error.code)) return false;
    throw error;
  }
}

// The fewest of the oldest turns that must be left out, by bisection. It tries none first.
async function countLeftOut(model, system, earlier, question, signal) {
  let [fewest, most] = [0, earlier.length];
  for (let tried = 0; fewest < most; tried = Math.floor((fewest + most) / 2)) {
    const messages = messagesFor(system, earlier.slice(tried), question);
    if (await leavesRoomForReply(model, messages, signal)) most = tried;
    else fewest = tried + 1;
  }
  return fewest;
}

// Returns the reply's ending. Meanwhile it calls `onAccepted` with the number of turns that were
// left out, and then `onDelta` with each piece of the reply.
async function answer(earlier, question, { signal, onAccepted, onDelta }) {
  const system = readSystemPrompt();
  try {
    const model = await describeModel(signal);
    const sampling = readSampling(model);
    const leftOut = await countLeftOut(model.id, system, earlier, question, signal);
    const body = {
      model: model.id,
      messages: messagesFor(system, earlier.slice(leftOut), question),
      ...sampling,
      stream: true,
      stream_options: { include_usage: true },
    };
    const sentAt = performance.now();
    const response = await call("v1/chat/completions", { body, signal });
    onAccepted(leftOut);
    return endingOf(await readReply(response, onDelta), sentAt);
  } catch (error) {
    if (signal.aborted) return STOPPED;
    const shared = system && TOO_LONG_CODES.includes(error.code);
    return failure(error.message + (shared ? " The system prompt in Settings counts too." : ""));
  }
}

async function readReply(response, onDelta) {
  const reply = { finishReason: null, tokens: 0, firstTokenAt: null };
  for await (const { error, usage, choices } of events(response)) {
    if (error) throw new ApiError(error.message, error.code);
    if (usage) reply.tokens = usage.completion_tokens;
    for (const { delta, finish_reason } of choices ?? []) {
      reply.firstTokenAt ??= performance.now();
      onDelta(delta);
      reply.finishReason ??= finish_reason;
    }
  }
  return reply;
}

// Only a reply that the model itself ended is complete.
function endingOf({ finishReason, tokens, firstTokenAt }, sentAt) {
  const firstTokenMs = firstTokenAt - sentAt;
  const length = counted(tokens, "token");
  switch (finishReason) {
    case "stop":
      return { kind: "complete", note: `${length} · first token in ${whole(firstTokenMs)} ms` };
    case "length":
      return { kind: "stopped", note: `The reply reached the length limit after ${length}.` };
    case "abort":
      return failure("The server aborted the reply, as it does when it is paused or put to sleep.");
    default:
      return failure("The server did not finish the reply.");
  }
}
