// A card for each core, with the last minute of its figures.

const HISTORY_MS = 60_000;
const MAX_GAP_MS = 5000;
const SILENT_SECONDS = 2;

const percent = (value) => `${+(100 * value).toFixed(1)}%`;

// `least` is the lowest that the top of a chart's scale may be.
const CHARTS = [
  { name: "Tokens a second", fields: ["tokens_per_second"], show: whole, least: 10 },
  { name: "Running / waiting", fields: ["running", "waiting"], show: whole, least: 2 },
  { name: "KV cache in use", fields: ["kv_cache_usage"], show: percent, least: 0.01 },
  { name: "Prefix hit rate", fields: ["prefix_cache_hit_rate"], show: percent, least: 1 },
];

// A core's condition is what it is doing if it is ready, and otherwise its state.
const conditionOf = (core) => core.activity ?? core.state;
const TONES = {
  serving: "good", down: "bad", refused: "bad", stale: "bad", unknown: "plain", unloaded: "plain",
};
// Its model takes turns in memory with others, which is no fault.
const isAway = (core) => ["unloaded", "loading"].includes(core.state);
const toneOf = (condition) => TONES[condition] ?? "wary";

class CoreCard {
  element = fromTemplate("core");
  history = [];
  core = null; // its row in the last report

  constructor({ rank }) {
    this.element.querySelector("h2").textContent = `Core ${rank}`;
    this.figures = CHARTS.map((chart) => {
      const figure = fromTemplate("chart");
      figure.querySelector(".name").textContent = chart.name;
      return figure;
    });
    this.element.querySelector(".charts").append(...this.figures);
  }

  update(core, now, owner) {
    this.core = core;
    setText(this.element.querySelector(".owner"), owner);
    const condition = conditionOf(core);
    const address = this.element.querySelector("code");
    setText(address, (address.title = core.address));
    setText(this.element.querySelector(".reason"), remark(core));
    setTonedText(this.element.querySelector(".badge"), toneOf(condition), condition);
    this.history = this.history.filter(({ time }) => now - time <= HISTORY_MS);
    this.history.push({ time: now, load: core.load });
    CHARTS.forEach((chart, at) => draw(this.figures[at], chart, this.history));
  }
}

function remark({ reason, load }) {
  if (reason) return sentence(reason);
  if (load?.age_seconds > SILENT_SECONDS) {
    return `It is in a step, so these figures are ${whole(load.age_seconds)} s old.`;
  }
  return "";
}

function draw(figure, { fields, show, least }, history) {
  const { time: now, load: latest } = history.at(-1);
  const values = history.flatMap(({ load }) => fields.map((field) => load?.[field] ?? 0));
  const top = roundUp(Math.max(least, ...values));
  const [first, second = []] = fields.map((field) => stretches(history, field, now, top));
  const outline = (points) => `M${points[0]}L${points.join("L")}`;
  const filled = (points) => `${outline(points)}V100H${points[0][0]}Z`;
  figure.querySelector(".area").setAttribute("d", first.map(filled).join(""));
  figure.querySelector(".line").setAttribute("d", first.map(outline).join(""));
  figure.querySelector(".second").setAttribute("d", second.map(outline).join(""));
  const shown = fields.map((field) => (latest?.[field] == null ? "–" : show(latest[field])));
  setText(figure.querySelector("strong"), shown.join(" / "));
  setText(figure.querySelector(".top"), `0–${show(top)}`);
}

// Runs of points. Time for which there is no figure is left as a gap.
function stretches(history, field, now, top) {
  const runs = [[]];
  let before = history[0].time;
  for (const { time, load } of history) {
    const value = load?.[field];
    if (value == null || time - before > MAX_GAP_MS) runs.push([]);
    const point = [1 - (now - time) / HISTORY_MS, 1 - value / top];
    if (value != null) runs.at(-1).push(point.map((share) => (100 * share).toFixed(2)));
    before = time;
  }
  return runs.filter((run) => run.length);
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 5].find((lead) => lead * power >= value) ?? 10);
}

const cards = new Map(); // by model and rank

const keyOf = ({ model, rank }) => `${rank} ${model}`;

function showCores(cores) {
  const named = cores.some(({ model }) => model !== cores[0].model);
  for (const [key, card] of cards) {
    if (cores.some((core) => keyOf(core) === key)) continue;
    card.element.remove();
    cards.delete(key);
  }
  cores.forEach((core, at) => {
    if (!cards.has(keyOf(core))) {
      cards.set(keyOf(core), new CoreCard(core));
      byId("cores").insertBefore(cards.get(keyOf(core)).element, byId("cores").children[at] ?? null);
    }
    cards.get(keyOf(core)).update(core, performance.now(), named ? core.model : "");
  });
}

// With no report, the last state and figures must not pass for the present ones.
function showCoresAsUnknown() {
  const known = [...cards.values()].map((card) => card.core);
  showCores(known.map(({ model, rank, address }) => ({ model, rank, address, state: "unknown" })));
}
