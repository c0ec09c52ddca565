// One chart: a curve for each run, by step. All charts share the cursor and the zoom.

const HEIGHT = 170;
const MAX_MARKED_POINTS = 60;
const charts = new Set();
let zoom = null; // [first step, last step]
const within = (step) => !zoom || (zoom[0] <= step && step <= zoom[1]);

export function make(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const colourOf = (index) => getComputedStyle(document.querySelector(`.run.series${index}`), "::before").color;

function figure(value, unit, digits) {
  if (unit === "share") return `${Number((100 * value).toFixed(1))}%`;
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e9)) return value.toExponential(1);
  return value.toLocaleString("en", size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits });
}

// An exponential moving average, corrected so that its start is not pulled toward 0.
function smoothed(values, points) {
  let [sum, weight] = [0, 0];
  return values.map((value) => {
    if (value === null) return null;
    [sum, weight] = [sum * (1 - 1 / points) + value, weight * (1 - 1 / points) + 1];
    return sum / weight;
  });
}

function setZoom(range) {
  zoom = range;
  for (const chart of charts) chart.draw();
}

export class Chart {
  // `open(run's index, step)` leads to a step.
  constructor({ key, title, meaning, unit }, open) {
    Object.assign(this, { unit, open, run: 0 });
    this.reading = make("p", "reading");
    this.canvas = make("div", "canvas");
    this.node = make("section", "chart", make("h2", "", title, make("span", "", meaning)), this.reading, this.canvas);
    Object.assign(this.node, { tabIndex: 0, role: "application", ariaLabel: `${title} by step` });
    this.node.dataset.key = key;
    this.node.addEventListener("keydown", (event) => this.press(event));
    this.node.addEventListener("focus", () => (this.reading.ariaLive = "polite"));
    this.node.addEventListener("blur", () => (this.reading.ariaLive = "off"));
    new ResizeObserver(() => this.plot?.setSize({ width: this.canvas.clientWidth, height: HEIGHT })).observe(this.canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
      this.plot?.destroy();
      this.plot = null;
      this.draw();
    });
    charts.add(this);
  }

  // Each of `runs` is { steps, values }, and may have `texts` to show in place of the values.
  // With `smoothing`, each curve is faint, under its moving average over about that many points.
  update(runs, smoothing) {
    Object.assign(this, { runs, smoothing: this.unit === "count" ? 0 : smoothing });
    const averages = this.smoothing ? runs.map(({ steps, values }) => [steps, smoothed(values, smoothing)]) : [];
    this.data = uPlot.join([...runs.map(({ steps, values }) => [steps, values]), ...averages]);
    this.draw();
  }

  draw() {
    if (this.plot) this.plot.setData(this.data);
    else this.plot = new uPlot(this.options(), this.data, this.canvas);
    this.read(this.plot.cursor.idx);
  }

  options() {
    const line = { stroke: themed("line"), width: 1 };
    const axis = { stroke: themed("quiet"), font: "11px system-ui", grid: line, ticks: { show: false }, gap: 4 };
    const whole = [1, 2, 5].flatMap((digit) => Array.from({ length: 19 }, (_, power) => digit * 10 ** power));
    whole.sort((a, b) => a - b);
    const fromZero = (_, low, high) => [0, 1.05 * high || 1];
    const curve = (_, run) => ({ stroke: colourOf(run), width: 1.5, spanGaps: true, points: { show: false } });
    const inView = (run) => this.runs[run].steps.filter((step, at) => this.runs[run].values[at] !== null && within(step));
    const raw = (_, run) => ({
      ...curve(_, run),
      alpha: this.smoothing ? 0.25 : 1,
      points: { size: 4, fill: colourOf(run), show: () => inView(run).length <= MAX_MARKED_POINTS },
    });
    return {
      width: this.canvas.clientWidth,
      height: HEIGHT,
      padding: [8, 14, 0, 0],
      legend: { show: false },
      scales: {
        x: { time: false, range: (_, low, high) => zoom ?? (low === high ? [low - 1, high + 1] : [low, high]) },
        y: this.unit ? { range: fromZero } : {},
      },
      axes: [
        { ...axis, size: 22, incrs: whole },
        {
          ...axis,
          size: 50,
          space: 26,
          values: (_, ticks) => ticks.map((tick) => figure(tick, this.unit, 5)),
          ...(this.unit === "count" && { incrs: whole }),
        },
      ],
      series: [{}, ...this.runs.map(raw), ...(this.smoothing ? this.runs.map(curve) : [])],
      cursor: {
        y: false,
        sync: { key: "steps" },
        drag: { setScale: false, dist: 6 },
        points: { size: 8 },
        dataIdx: (plot, series, index) => (series > this.runs.length || plot.data[series][index] === undefined ? null : index),
      },
      hooks: { setCursor: [(plot) => this.read(plot.cursor.idx)], ready: [(plot) => this.listen(plot)] },
    };
  }

  listen(plot) {
    let pressedAt, opening;
    plot.over.addEventListener("mousedown", (event) => (pressedAt = event.offsetX));
    plot.over.addEventListener("mouseup", (event) => {
      if (event.button || pressedAt === undefined) return;
      const ends = [pressedAt, event.offsetX].map((left) => plot.posToVal(left, "x")).sort((a, b) => a - b);
      const dragged = Math.abs(event.offsetX - pressedAt) >= 6;
      pressedAt = undefined;
      clearTimeout(opening);
      if (dragged) setZoom([Math.floor(ends[0]), Math.ceil(ends[1])]);
      else if (event.detail < 2) {
        const point = this.nearest(plot.posToIdx(event.offsetX), event.offsetY);
        // While zoomed, a click may be the first half of a double click.
        if (point) opening = setTimeout(() => this.open(...point), zoom ? 300 : 0);
      }
    });
    plot.hooks.setSelect = [() => plot.setSelect({ width: 0, height: 0 }, false)];
    plot.over.addEventListener("dblclick", () => setZoom(null));
  }

  // The run whose curve is nearest to the pointer at a step, and that step.
  nearest(index, top) {
    const step = this.data[0][index];
    const distance = (run) => Math.abs(this.plot.valToPos(this.data[run + 1][index] ?? NaN, "y") - top) || Infinity;
    const runs = this.runs.map((_, run) => run).filter((run) => this.runs[run].steps.includes(step));
    const run = runs.reduce((best, each) => (distance(each) < distance(best) ? each : best), runs[0]);
    return run === undefined ? null : [run, step];
  }

  press(event) {
    const last = this.data[0].length - 1;
    const at = this.plot.cursor.idx ?? last;
    const index = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: last, ArrowUp: at, ArrowDown: at }[event.key];
    if (event.key === "Enter") this.open(this.run, this.data[0][at]);
    if (event.key === "Escape") setZoom(null);
    if (index === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.run = (this.run + ({ ArrowUp: -1, ArrowDown: 1 }[event.key] ?? 0) + this.runs.length) % this.runs.length;
    const step = this.data[0][Math.min(last, Math.max(0, index))];
    if (!within(step)) setZoom(null);
    queueMicrotask(() => {
      for (const { plot } of charts) plot.setCursor({ left: plot.valToPos(step, "x"), top: 10 });
    });
  }

  // Writes the values at the cursor or, without one, each run's latest.
  read(index) {
    const pointed = index === null || index === undefined ? undefined : this.data[0][index];
    const values = this.runs.map(({ steps, values, texts }, run) => {
      const at = pointed === undefined ? values.findLastIndex((value) => value !== null) : steps.indexOf(pointed);
      const known = at >= 0 && values[at] !== null;
      const node = make("b", `series${run}`, known ? (texts?.[at] ?? figure(values[at], this.unit, 4)) : "–");
      const chosen = this.runs.length > 1 && run === this.run && this.node.matches(":focus-visible");
      node.style.textDecoration = chosen ? "underline" : "";
      return node;
    });
    this.reading.replaceChildren(make("span", "", pointed === undefined ? "latest" : `step ${pointed}`), ...values);
  }
}
