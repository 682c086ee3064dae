// Calls to the server, and asking for its key. A call that fails throws a message for the user.

const UNREACHABLE = "The server does not answer. Check that engine-core serve is still running.";
const DISCONNECTED = "The connection to the server was lost.";

class ApiError extends Error {
  constructor(message, code = null) {
    super(message);
    this.code = code; // the server's, if it gave one
  }
}

let authorization = null;
let unlocking = null; // while the page asks for the key, a promise that it has been accepted

// A GET, or with a body a POST. Paths are relative, so that they work under a proxy's prefix.
async function request(path, { body, signal, credentials = authorization } = {}) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: {
      ...(body && { "Content-Type": "application/json" }),
      ...(credentials && { Authorization: credentials }),
    },
    body: body && JSON.stringify(body),
    cache: "no-store",
    signal,
  }).catch(failWith(UNREACHABLE));
  if (response.ok) return response;
  const { error } = (await response.json().catch(() => null)) ?? {}; // a proxy's may not be JSON
  const message = error?.message ?? `The server answered with status ${response.status}.`;
  throw new ApiError(message, error?.code);
}

// A browser's own words for a network failure, such as "Failed to fetch", explain nothing.
function failWith(message) {
  return () => {
    throw new ApiError(message);
  };
}

// As `request`, but a call that lacks the key also makes the page ask for it.
async function call(path, options) {
  try {
    return await request(path, options);
  } catch (error) {
    if (error.code !== "invalid_api_key") throw error;
    unlocking ??= askForKey();
    throw new ApiError("The server needed its API key.", error.code);
  }
}

async function callForJson(path, options) {
  const response = await call(path, options);
  return response.json().catch(failWith(DISCONNECTED));
}

// The objects in a stream of server-sent events.
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch(failWith(DISCONNECTED));
    if (done) throw new ApiError(DISCONNECTED);
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}

// The form stays until the server has accepted a key.
async function askForKey() {
  showLock(true);
  showKeyProblem(authorization ? "The server no longer accepts the key that you gave." : "");
  authorization = null;
  while (!authorization) {
    await new Promise((resolve) => (byId("unlock").onsubmit = resolve));
    showKeyProblem(""); // so that a second refusal is seen and heard too
    const credentials = bearer(byId("key").value.trim());
    try {
      await request("v1/models", { credentials });
      authorization = credentials;
    } catch (error) {
      const refusal = "Wrong key. Enter the one that the server was given with --api-key.";
      showKeyProblem(error.code === "invalid_api_key" ? refusal : error.message);
    }
  }
  byId("key").value = "";
  showLock(false);
  unlocking = null;
}

// A header holds bytes, one to a character, and the server compares UTF-8.
function bearer(key) {
  const bytes = new TextEncoder().encode(key);
  return `Bearer ${Array.from(bytes, (byte) => String.fromCharCode(byte)).join("")}`;
}

function showKeyProblem(text) {
  setText(byId("key-problem"), text);
  byId("key").ariaInvalid = Boolean(text);
  byId("key").select();
}

function showLock(locked) {
  byId("unlock").hidden = !locked;
  byId("summary").hidden = document.querySelector("main").hidden = locked;
  byId(locked ? "key" : "prompt").focus();
}
