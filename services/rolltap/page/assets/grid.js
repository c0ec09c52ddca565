// A map with a column for each position, and the series that fill one.

// Viridis, and blue to orange. Both keep their order under every common colour blindness.
const SEQUENTIAL = ["#440154", "#3b528b", "#21918c", "#5ec962", "#fde725"];
const DIVERGING = ["#14508f", "#74add9", "#f2f2f0", "#f5a54a", "#a34a06"];

// The least height and width of a cell whose row and column each have a label.
const LABELLED_PIXELS = 12;

// Returns a function from [0, 1] to a colour.
function scale(stops) {
  const channels = stops.map((stop) => [1, 3, 5].map((at) => parseInt(stop.slice(at, at + 2), 16)));
  const colours = Array.from({ length: 256 }, (_, step) => {
    const place = (step / 255) * (stops.length - 1);
    const below = Math.min(Math.floor(place), stops.length - 2);
    const mixed = channels[below].map((low, at) => Math.round(low + (channels[below + 1][at] - low) * (place - below)));
    return `rgb(${mixed.join()})`;
  });
  return (share) => colours[Math.round(255 * clamp(share || 0, 0, 1))];
}

// States that are not values have textures, so that none depends on colour. Each gives a pixel's colour.
const TEXTURES = {
  missing: (x, y) => ((x + y) % 4 ? "#c9cdd4" : "#4a5160"),
  dropped: (x, y) => (y % 4 ? "#3a3f4a" : "#e6e8ec"),
  // Dots of black and white, over a value of any shade.
  recomputed: (x, y) => (x % 4 === 1 && ["#000", "#fff"][y % 4]) || "transparent",
  "NaN or inf": (x, y) => ((x ^ y) & 2 ? "#ff2e9a" : "#000"),
};

function texture(state, size) {
  const canvas = Object.assign(make("canvas"), { width: size, height: size });
  const context = canvas.getContext("2d");
  for (let x = 0; x < size; x++) {
    for (let y = 0; y < size; y++) {
      context.fillStyle = TEXTURES[state](x, y);
      context.fillRect(x, y, 1, 1);
    }
  }
  return canvas;
}

// One layer's rows, in the pieces that could be read.
class Series {
  constructor({ layer, pieces, marks, heads }, Type) {
    const decode = (text) => new Type(Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer);
    Object.assign(this, { layer, marks, heads, name: layer === null ? "no layer" : `layer ${layer}` });
    this.pieces = pieces.map(({ start, end, data }) => ({ start, end, values: decode(data) }));
  }

  piece(position) {
    return this.pieces.find(({ start, end }) => start <= position && position < end);
  }

  row(position) {
    const piece = this.piece(position);
    if (!piece) return undefined;
    const width = piece.values.length / (piece.end - piece.start);
    return piece.values.subarray((position - piece.start) * width, (position - piece.start + 1) * width);
  }

  state(position) {
    return this.marks.findLast(([start, end]) => start <= position && position < end)?.[2];
  }

  // `value` in words, with the row's state.
  describe(position, value) {
    const state = this.state(position);
    if (value !== undefined) return state ? `${value} (${state})` : value;
    const last = position === data.promptLength + data.outputLength - 1;
    return state ?? (last ? "no row, as the last token is never consumed" : "not captured");
  }
}

// Draws what `view()` returns: { labels, height, legend, cell(row, position) -> { colour, state }, read(row, position) }.
// With `column(position)`, that text is above each column, in place of the numbers below.
class Grid {
  constructor(section, label, start, end, view) {
    Object.assign(this, { section, start, end, view, row: 0 });
    this.canvas = make("canvas");
    this.cell = make("div", "cell");
    this.cursor = make("div", "cursor", this.cell);
    this.plot = make("div", "plot", this.canvas, this.cursor);
    this.labels = make("div", "rows");
    this.ticks = make("div", "ticks");
    this.scroll = make("div", "scroll", make("div", "grid", this.labels, make("div", "columns", this.plot, this.ticks)));
    this.readout = make("p", "readout");
    Object.assign(this.scroll, { tabIndex: 0, role: "application", ariaLabel: label });
    section.append(this.scroll, this.readout);
    section.hidden = false;

    const point = (event) => {
      this.row = clamp(Math.floor(event.offsetY / this.height), 0, this.shown.labels.length - 1);
      spot.move(clamp(start + Math.floor(event.offsetX / this.width), start, end - 1), event.type === "click");
    };
    this.canvas.addEventListener("mousemove", point);
    this.canvas.addEventListener("click", point);
    this.canvas.addEventListener("mouseleave", () => spot.restore());
    this.scroll.addEventListener("focus", () => (this.readout.ariaLive = "polite"));
    this.scroll.addEventListener("blur", () => (this.readout.ariaLive = "off"));
    onArrows(this.scroll, start, end - 1, (step) => {
      this.row = clamp(this.row + step, 0, this.shown.labels.length - 1);
      spot.restore();
      this.cell.scrollIntoView({ block: "nearest", inline: "nearest" });
    });
    spot.listeners.push((position, keep) => this.follow(position, keep));
    const redraw = () => {
      this.draw();
      spot.restore();
    };
    addEventListener("resize", redraw);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  }

  draw() {
    const { labels, height, legend, cell } = (this.shown = this.view());
    const columns = this.end - this.start;
    // Never under 3 pixels, so that one bad cell stays visible. A wide map scrolls.
    const least = this.shown.column ? LABELLED_PIXELS : 3;
    this.section.classList.toggle("spelled", Boolean(this.shown.column));
    this.width = clamp((this.scroll.clientWidth - this.labels.offsetWidth) / columns, least, 28);
    this.height = clamp(Math.floor(height / labels.length), least, 18);
    this.row = clamp(this.row, 0, Math.max(0, labels.length - 1));
    Object.assign(this.canvas, { width: Math.floor(columns * this.width), height: labels.length * this.height });

    const context = this.canvas.getContext("2d");
    const patterns = new Map();
    for (let row = 0; row < labels.length; row++) {
      for (let column = 0; column < columns; column++) {
        const { colour, state } = cell(row, this.start + column);
        if (state && !patterns.has(state)) patterns.set(state, context.createPattern(texture(state, 4), "repeat"));
        const left = Math.floor(column * this.width);
        for (const fill of [colour, patterns.get(state)].filter(Boolean)) {
          context.fillStyle = fill;
          context.fillRect(left, row * this.height, Math.floor((column + 1) * this.width) - left, this.height);
        }
      }
    }
    const keys = [...patterns.keys()].map((state) => make("span", "", texture(state, 12), state));
    this.section.querySelector(".legend").replaceChildren(...keys, legend);
    this.drawAxes(labels);
  }

  drawAxes(labels) {
    const placed = (node, style) => (Object.assign(node.style, style), node);
    const { column } = this.shown;
    const every = column ? 1 : Math.ceil(16 / this.height);
    this.labels.replaceChildren(
      ...labels.flatMap((label, row) =>
        row % every ? [] : [placed(make("span", "", label), { top: `${(row + 0.5) * this.height}px` })],
      ),
    );
    const step = column ? 1 : [2, 5, 10, 20].find((each) => each * this.width >= 50);
    const ticks = [];
    for (let position = Math.ceil(this.start / step) * step; position < this.end; position += step) {
      const left = (position - this.start) * this.width;
      if (column) ticks.push(placed(make("span", "tick", column(position)), { left: `${left + this.width / 2}px` }));
      else if (left + 30 < this.canvas.width) ticks.push(placed(make("span", "tick", position), { left: `${left}px` }));
    }
    this.ticks.replaceChildren(...ticks);
  }

  follow(position, keep) {
    this.cursor.hidden = position < this.start || position >= this.end;
    this.readout.textContent = this.cursor.hidden ? "" : this.shown.read(this.row, position);
    const left = (position - this.start) * this.width;
    Object.assign(this.cursor.style, { left: `${left}px`, width: `${this.width - 1}px` });
    Object.assign(this.cell.style, { top: `${this.row * this.height}px`, height: `${this.height}px` });
    const [{ scrollLeft }, clientWidth] = [this.scroll, this.scroll.clientWidth - this.labels.offsetWidth];
    if (keep && (left < scrollLeft || left >= scrollLeft + clientWidth)) this.scroll.scrollLeft = left - clientWidth / 2;
  }
}
