// What outlasts a reload. It is kept in the tab's session storage, so closing the tab ends it.
// If the browser will not store something, it asks the user before it leaves the page.

const STORAGE_PREFIX = "engine-core.";

const unsaved = new Set();

function load(name, fallback) {
  try {
    return JSON.parse(sessionStorage.getItem(STORAGE_PREFIX + name)) ?? fallback;
  } catch {
    return fallback; // storage is turned off
  }
}

// `value` is a string or an array.
function save(name, value) {
  unsaved.delete(name);
  try {
    sessionStorage.removeItem(STORAGE_PREFIX + name); // or a failure would leave an older value
    if (value.length) sessionStorage.setItem(STORAGE_PREFIX + name, JSON.stringify(value));
  } catch {
    if (value.length) unsaved.add(name); // storage is full, or turned off
  }
}

function keepAcrossReloads(field) {
  field.value = load(field.id, "");
  field.addEventListener("input", () => save(field.id, field.value));
}

addEventListener("beforeunload", (event) => {
  if (unsaved.size) event.preventDefault();
});
