// The chat's settings: a system prompt and sampling parameters. An empty field means the default.

const SAMPLING_FIELDS = ["temperature", "repetition_penalty"]; // their ids are the API's names

// For a model that advises no temperature. At the API's 1 a small model strays into nonsense, and
// at a low one it loops unless it has a penalty.
const STEADY_SAMPLING = { temperature: 0.3, repetition_penalty: 1.1 };

function defaultSampling({ sampling_defaults: advice }) {
  return { repetition_penalty: 1, ...(!("temperature" in advice) && STEADY_SAMPLING), ...advice };
}

function showDefaults(model) {
  for (const name of SAMPLING_FIELDS) byId(name).placeholder = defaultSampling(model)[name];
}

function readSampling(model) {
  const read = (name) => Number(byId(name).value || defaultSampling(model)[name]);
  return Object.fromEntries(SAMPLING_FIELDS.map((name) => [name, read(name)]));
}

const readSystemPrompt = () => (byId("system").value.trim() ? byId("system").value : null);

// Whether the settings can be used. If not, the browser points at the field and says why.
function checkSettings() {
  if (!byId("settings").checkValidity()) showSettings(true);
  return byId("settings").reportValidity();
}

function showSettings(shown) {
  byId("settings").hidden = !shown;
  byId("show-settings").ariaExpanded = shown;
}

for (const field of byId("settings").elements) keepAcrossReloads(field);
byId("show-settings").addEventListener("click", () => showSettings(byId("settings").hidden));
