// Follows GET /status, and says in the header and beside the message box how the engine is.

const POLL_MS = 500;
const PATIENCE_MS = 5000;

// The badge is about every core, and the note about those that the chat needs.
function showReport({ models, cores }) {
  const name = coresName(chosenModel());
  const own = cores.filter(({ model }) => model === name);
  const waiting = models.find((model) => model.name === name)?.waiting;
  showCores(cores);
  setTonedText(byId("summary"), ...summarize(cores));
  setTonedText(byId("engine-note"), "wary", obstacles(own, waiting).join(" "));
}

// A tone and a text, such as "1 of 2 serving" or "Paused".
function summarize(all) {
  const cores = all.every(isAway) ? all : all.filter((core) => !isAway(core));
  const conditions = cores.map(conditionOf);
  const serving = conditions.filter((condition) => condition === "serving").length;
  if (!serving && new Set(conditions).size === 1) {
    return [toneOf(conditions[0]), capitalized(conditions[0])];
  }
  const tone = !serving ? "bad" : serving < cores.length ? "wary" : "good";
  return [tone, `${serving} of ${cores.length} serving`];
}

// Sentences about whatever would keep a message from being answered now.
function obstacles(cores, waiting) {
  const found = [];
  if (!canChat(chosenModel())) {
    found.push("This model does not write text, so it cannot chat.");
  }
  if (cores.some(isAway)) {
    found.push(sentence(cores.find(isAway).reason));
  } else if (!cores.some((core) => conditionOf(core) === "serving")) {
    found.push("No core is serving.");
    const example = cores.find((core) => core.reason);
    if (example) found.push(sentence(`Core ${example.rank}: ${example.reason}`));
  }
  if (waiting) found.push(`${counted(waiting, "request")} waiting for a core.`);
  return found;
}

function showNoReport(error) {
  showCoresAsUnknown();
  setTonedText(byId("summary"), "bad", "No answer");
  setTonedText(byId("engine-note"), "bad", `${error.message} The page keeps trying.`);
}

async function refresh() {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  try {
    const report = await callForJson("status", { signal });
    const names = report.models.map(({ name }) => name);
    if (names.join("\n") !== modelNames?.join("\n")) {
      modelNames = names;
      await describeModel(signal);
    }
    showReport(report);
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    modelNames = null; // the server may come back with others
    if (!unlocking) showNoReport(error);
  }
}

for (;;) {
  if (!document.hidden) await refresh();
  await (unlocking ?? sleep(POLL_MS));
}
