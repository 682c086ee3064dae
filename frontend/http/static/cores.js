// A card for each core, with the last minute of its figures.

const POLL_MS = 500;
const PATIENCE_MS = 5000;
const HISTORY_MS = 60_000;
const SILENT_SECONDS = 2;

const whole = (value) => Math.round(value).toLocaleString("en");
const percent = (value) => `${+(100 * value).toFixed(1)}%`;

// `least` is the lowest that the top of a chart's scale may be.
const CHARTS = [
  { name: "Tokens a second", fields: ["tokens_per_second"], show: whole, least: 10 },
  { name: "Running / waiting", fields: ["running", "waiting"], show: whole, least: 2 },
  { name: "KV cache in use", fields: ["kv_cache_usage"], show: percent, least: 0.01 },
  { name: "Prefix hit rate", fields: ["prefix_cache_hit_rate"], show: percent, least: 1 },
];

class CoreCard {
  element = fromTemplate("core");
  history = [];

  constructor(rank) {
    this.element.querySelector("h2").textContent = `Core ${rank}`;
    this.figures = CHARTS.map((chart) => {
      const figure = fromTemplate("chart");
      figure.querySelector(".name").textContent = chart.name;
      return figure;
    });
    this.element.querySelector(".charts").append(...this.figures);
  }

  update(core, now) {
    const address = this.element.querySelector("code");
    setText(address, (address.title = core.address));
    setText(this.element.querySelector(".reason"), remark(core));
    setBadge(this.element.querySelector(".badge"), core.state, core.state);
    this.history = this.history.filter(({ time }) => now - time <= HISTORY_MS);
    this.history.push({ time: now, load: core.load });
    CHARTS.forEach((chart, at) => draw(this.figures[at], chart, this.history));
  }
}

function remark({ reason, load }) {
  if (reason) return `${reason[0].toUpperCase()}${reason.slice(1)}.`;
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
    if (value == null || time - before > PATIENCE_MS) runs.push([]);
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

// Only on a change, so that a selection lasts and a screen reader stays quiet.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function setBadge(badge, state, text) {
  badge.dataset.state = state;
  setText(badge, text);
}

const cards = new Map();

function showReport({ model, cores }) {
  setText(byId("model"), model);
  for (const core of cores) {
    if (!cards.has(core.rank)) {
      cards.set(core.rank, new CoreCard(core.rank));
      byId("cores").append(cards.get(core.rank).element);
    }
    cards.get(core.rank).update(core, performance.now());
  }
  for (const [rank, card] of cards) {
    card.element.hidden = !cores.some((core) => core.rank === rank);
  }
  const ready = cores.filter((core) => core.state === "ready").length;
  const state = ready === cores.length ? "ready" : ready ? "partial" : "down";
  setBadge(byId("summary"), state, `${ready} of ${cores.length} ready`);
}

async function followCores() {
  for (;;) {
    if (!document.hidden) {
      const report = await call("status", { signal: AbortSignal.timeout(PATIENCE_MS) })
        .then((response) => response.json())
        .catch(() => null);
      byId("cores").classList.toggle("stale", !report);
      if (report) showReport(report);
      else if (!unlocking) setBadge(byId("summary"), "down", "No answer");
    }
    await (unlocking ?? new Promise((resolve) => setTimeout(resolve, POLL_MS)));
  }
}

followCores();
