// The maps of norms, experts and attention.

const BROKEN = "NaN or inf";

function positiveValues(series) {
  return Float32Array.from(series.pieces.flatMap(({ values }) => [...values]))
    .filter((value) => value > 0 && value < Infinity)
    .sort();
}

function showNorms() {
  const section = find("#norms");
  const grid = new Grid(section, "Norms by layer and position", data.start, data.end, () => {
    const layers = data.norms[hook.selectedIndex].layers.map((layer) => new Series(layer, Float32Array));
    const sorted = layers.map(positiveValues);
    const medians = sorted.map((values) => values[values.length >> 1]);
    const ends = sorted.flatMap((values) => (values.length ? [values[0], values.at(-1)] : []));
    const [low, high] = ends.length ? [Math.min(...ends), Math.max(...ends)] : [0, 0];
    const relative = mode.selectedIndex === 0;
    const colour = scale(relative ? DIVERGING : SEQUENTIAL);
    const share = (row, norm) =>
      relative ? 0.5 + Math.log2(norm / medians[row]) / 2 : Math.log(norm / low) / Math.log(high / low);
    return {
      labels: layers.map(({ name }) => name),
      height: 240,
      legend: relative ? ramp("≤ ½×", DIVERGING, "≥ 2× median") : ramp(figure(low), SEQUENTIAL, figure(high)),
      cell(row, position) {
        const norm = layers[row].row(position)?.[0];
        if (norm !== undefined && !Number.isFinite(norm)) return { state: BROKEN };
        return { colour: norm === undefined ? null : colour(share(row, norm)), state: layers[row].state(position) };
      },
      read(row, position) {
        const norm = layers[row].row(position)?.[0];
        const value = norm === undefined ? undefined : `L2 norm ${figure(norm)}`;
        return `Position ${located(position)}, ${layers[row].name}: ${layers[row].describe(position, value)}`;
      },
    };
  });
  const hook = picker(section, "Hook", data.norms.map(({ hook }) => hook), () => grid.draw());
  const mode = picker(section, "Scale", ["by layer", "absolute, log"], () => grid.draw());
  grid.draw();
}

function showExperts() {
  const section = find("#experts");
  const layers = data.experts.map((layer) => new Series(layer, Int32Array));
  const choices = (series, position) => series.describe(position, series.row(position)?.join(" "));
  const grid = new Grid(section, "Chosen experts by position", data.start, data.end, () => {
    const series = layers[layer.selectedIndex];
    const counts = new Map();
    for (const { values } of series.pieces) {
      for (const expert of values) if (expert >= 0) counts.set(expert, (counts.get(expert) ?? 0) + 1);
    }
    const experts = [...counts.keys()].sort((a, b) => a - b);
    const rows = series.pieces.reduce((sum, { start, end }) => sum + end - start, 0);
    const [chosen, other] = [themed("accent"), themed("page")];
    return {
      labels: experts.length ? experts.map((expert) => `expert ${expert}`) : ["no rows"],
      height: 260,
      legend: make("span", "", make("span", "swatch"), "chosen"),
      cell(row, position) {
        const found = series.row(position);
        return { colour: found && (found.includes(experts[row]) ? chosen : other), state: series.state(position) };
      },
      read(row, position) {
        const load = rows ? ` Expert ${experts[row]} takes ${percent(counts.get(experts[row]) / rows)} of tokens.` : "";
        return `Position ${located(position)}, experts: ${choices(series, position)}.${load}`;
      },
    };
  });
  const layer = picker(section, "Layer", layers.map(({ layer }) => layer), () => grid.draw());
  grid.draw();
  details.push((position) => {
    if (!layers.some((series) => series.row(position))) return [];
    const lines = layers.map((series) => `${String(series.layer).padStart(2)}: ${choices(series, position)}`);
    return [make("h3", "", "Experts by layer"), make("p", "choices", lines.join("\n"))];
  });
}

function onAxis(position) {
  const letters = [...spelling(tokenAt(position).id)];
  return letters.length > 13 ? `${letters.slice(0, 12).join("")}…` : letters.join("");
}

function showAttention() {
  const section = find("#attention");
  const { start, end, layers } = data.attention;
  const heads = Array.from({ length: Math.max(...layers.map(({ heads }) => heads)) }, (_, head) => head);
  const colour = scale(SEQUENTIAL);
  let series;

  // A piece holds each head's lower triangle, as 254 sqrt(weight), or 255 for NaN.
  function weight(query, key) {
    const piece = series.piece(query);
    const chosen = head.selectedIndex ? [head.selectedIndex - 1] : heads.slice(0, series.heads);
    if (!piece || key < piece.start || key > query || chosen[0] >= series.heads) return undefined;
    const at = ((query - piece.start) * (query - piece.start + 1)) / 2 + key - piece.start;
    const codes = chosen.map((each) => piece.values[(each * piece.values.length) / series.heads + at]);
    return codes.reduce((sum, code) => sum + (code === 255 ? NaN : (code / 254) ** 2), 0) / codes.length;
  }

  // Rows are keys, so that a column is the position in focus, as in the other maps.
  const grid = new Grid(section, "Attention by key and query", start, end, () => {
    series = new Series(layers[layer.selectedIndex], Uint8Array);
    const spelled = axes.selectedIndex === 0;
    return {
      labels: Array.from({ length: end - start }, (_, row) => (spelled ? onAxis(start + row) : `key ${start + row}`)),
      column: spelled ? onAxis : null,
      height: 360,
      legend: ramp("weight 0", SEQUENTIAL, "1 (square-root scale)"),
      cell(row, query) {
        if (start + row > query) return {};
        const value = weight(query, start + row);
        if (Number.isNaN(value)) return { state: BROKEN };
        return { colour: value === undefined ? null : colour(Math.sqrt(value)), state: series.state(query) };
      },
      read(row, query) {
        const value = weight(query, start + row);
        const otherwise = start + row > query ? "a later key" : series.piece(query) && "not shown";
        const text = series.describe(query, value === undefined ? otherwise : percent(value));
        return `Query ${located(query)}, key ${located(start + row)}: ${text}`;
      },
    };
  });
  const layer = picker(section, "Layer", layers.map(({ layer }) => layer), () => grid.draw());
  const head = picker(section, "Head", ["mean", ...heads], () => grid.draw());
  const axes = picker(section, "Axes", ["tokens", "positions"], () => grid.draw());
  grid.draw();
  details.push((query) => {
    const keys = Array.from({ length: end - start }, (_, row) => [start + row, weight(query, start + row)]);
    const best = keys.filter(([, value]) => value > 0).sort((a, b) => b[1] - a[1]).slice(0, 5);
    const title = `Attends to: ${series.name}, ${head.selectedIndex ? `head ${head.value}` : "mean of heads"}`;
    const table = Object.assign(bars(best.map(([key, value]) => [located(key), value])), { id: "keys" });
    return best.length ? [make("h3", "", title), table] : [];
  });
}
