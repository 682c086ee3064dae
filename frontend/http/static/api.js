// Calls to the server, and asking for its key. The scripts are joined into one module, this first.

const byId = (id) => document.getElementById(id);
const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

let authorization = null;
let unlocking = null;

// Paths are relative, so that the page also works under a proxy's prefix.
async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (authorization) headers.Authorization = authorization;
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.status === 401) unlocking ??= askForKey();
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

async function askForKey() {
  if (authorization) byId("key-note").textContent = "The server refused that key.";
  showLock(true);
  byId("key").focus();
  await new Promise((resolve) => byId("unlock").addEventListener("submit", resolve, { once: true }));
  // A header holds bytes, one to a character, and the server compares UTF-8.
  const bytes = new TextEncoder().encode(byId("key").value.trim());
  authorization = `Bearer ${String.fromCharCode(...bytes)}`;
  byId("key").value = "";
  showLock(false);
  unlocking = null;
}

function showLock(locked) {
  byId("unlock").hidden = !locked;
  byId("summary").hidden = document.querySelector("main").hidden = locked;
}

for (const form of document.forms) {
  form.addEventListener("submit", (event) => event.preventDefault());
}
