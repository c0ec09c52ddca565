// The tokens as running text, and the inspector's part about one of them.

const DARKEST_LOGPROB = -6;
const MAX_LISTED_READOUTS = 12;

// Each output of each readout, as { name, at(position) }.
const readouts = data.readouts.flatMap(({ name, outputs, ...rows }) => {
  const series = new Series(rows, Float32Array);
  const output = (suffix, index) => ({ name: name + suffix, at: (position) => series.row(position)?.[index] });
  return outputs === null ? [output("", 0)] : Array.from({ length: outputs }, (_, index) => output(`[${index}]`, index));
});
let shading;

function gapAt(position) {
  return data.audit?.logprob_gaps[position - data.promptLength] ?? undefined;
}

// The weight versions of the passes that consumed a position, which need not be the one that sampled its token.
function rowVersionsAt(position) {
  const versions = data.rowVersions.filter(([, start, end]) => start <= position && position < end);
  return [...new Set(versions.map(([version]) => visible(version)))].join(", ") || undefined;
}

function tokenNode(token, position) {
  // A token without text of its own is the beginning of a character, which a later token shows.
  const text = token.text === undefined ? `${token.id}` : visible(token.text).replaceAll("\n", "↵\n") || "◌";
  const node = make("span", "token", text);
  node.classList.toggle("id", token.text === undefined);
  node.classList.toggle("sampled", token.turn !== undefined);
  node.classList.toggle("parted", position === data.audit?.first_position);
  Object.assign(node, { id: `token-${position}`, role: "option", ariaSelected: "false" });
  node.addEventListener("mousemove", () => position === spot.position || spot.move(position, false));
  node.addEventListener("click", () => spot.move(position, true));
  return node;
}

// What the tokens can be shaded by: { key, name, at(position), scale(the finite values) }. A scale gives a value's
// share of full colour, which is negative for the cold colour, and its legend.
const WARM = ["transparent", "var(--warm)"];
const SHADINGS = [
  {
    key: "logprob",
    name: "logprob",
    at: (position) => tokenAt(position).logprob,
    scale: () => [(value) => value / DARKEST_LOGPROB, ramp("logprob 0", WARM, `≤ ${DARKEST_LOGPROB}`)],
  },
  ...readouts.map(({ name, at }) => ({ key: `readout:${name}`, name, at, scale: readoutScale })),
  ...(data.audit?.logprob_gaps.length ? [{ key: "gap", name: "audit gap", at: gapAt, scale: gapScale }] : []),
];

function gapScale(gaps) {
  const darkest = Math.max(0.01, ...gaps.map(Math.abs)); // the floor keeps rounding noise pale
  return [(gap) => Math.abs(gap) / darkest, ramp("gap 0", WARM, `±${figure(darkest)}`)];
}

function readoutScale(values) {
  const [low, high] = values.length ? [Math.min(...values), Math.max(...values)] : [0, 0];
  if (low >= 0 || high <= 0) return [(value) => (value - low) / (high - low), ramp(figure(low), WARM, figure(high))];
  const reach = Math.max(-low, high);
  return [(value) => value / reach, ramp(figure(-reach), ["var(--cold)", ...WARM], figure(reach))];
}

function shade(nodes, { at, scale }) {
  const values = nodes.map((_, index) => at(data.start + index));
  const [shareOf, legend] = scale(values.filter(Number.isFinite));
  nodes.forEach((node, index) => {
    const share = clamp(shareOf(Number(values[index])), -1, 1) || 0;
    const colour = `var(--${share < 0 ? "cold" : "warm"}) ${100 * Math.abs(share)}%`;
    node.classList.toggle("broken", values[index] !== undefined && !Number.isFinite(values[index]));
    node.style.backgroundColor = share ? `color-mix(in srgb, ${colour}, transparent)` : "";
  });
  const key = (kind, text) => (find(`#tokens .${kind}`) ? [make("span", `token ${kind}`, text)] : []);
  find("#text .legend").replaceChildren(
    make("span", "token", "prompt"),
    ...key("sampled", "sampled"),
    ...key("broken", "NaN or inf"),
    ...key("parted", "\u00a0first to differ"),
    legend,
  );
}

// The token that is straight above or below another, on the nearest line.
function onNextLine(nodes, index, step) {
  const box = (at) => nodes[at].getClientRects()[0];
  let best = index;
  while (nodes[best + step] && Math.abs(box(best).top - box(index).top) < 8) best += step;
  const distance = (at) => Math.abs(box(at).left - box(index).left);
  const sameLine = (at) => nodes[at] && Math.abs(box(at).top - box(best).top) < 8;
  while (sameLine(best + step) && distance(best + step) < distance(best)) best += step;
  return best;
}

function showText() {
  const list = find("#tokens");
  const nodes = data.tokens.map((token, index) => tokenNode(token, data.start + index));
  let turn, version;
  data.tokens.forEach((token, index) => {
    if (token.turn !== undefined && token.turn !== turn && data.sessionId) {
      list.append(make("span", "boundary turn", `turn ${data.turns[token.turn].turn}`));
    }
    if (token.version !== undefined && token.version !== version) {
      list.append(make("span", "boundary version", `weights ${visible(token.version)}`));
    }
    turn = token.turn ?? turn;
    version = token.version ?? version;
    list.append(nodes[index]);
  });

  const asked = new URLSearchParams(location.hash.slice(1)).get("shade");
  shading = SHADINGS.find(({ key }) => key === asked) ?? SHADINGS[0];
  shade(nodes, shading);
  if (SHADINGS.length > 1) {
    const by = picker(find("#text"), "Shade by", SHADINGS.map(({ name }) => name), () => {
      shading = SHADINGS[by.selectedIndex];
      shade(nodes, shading);
      history.replaceState(null, "", `#shade=${encodeURIComponent(shading.key)}`);
    });
    by.selectedIndex = SHADINGS.indexOf(shading);
  }
  list.addEventListener("mouseleave", () => spot.restore());
  onArrows(list, data.start, data.end - 1, (step) =>
    spot.move(data.start + onNextLine(nodes, spot.kept - data.start, step), true),
  );
  spot.listeners.push((position, keep) => {
    const node = nodes[position - data.start];
    list.querySelector('[aria-selected="true"]')?.setAttribute("aria-selected", "false");
    node.setAttribute("aria-selected", "true");
    list.setAttribute("aria-activedescendant", node.id);
    if (keep) list.scrollTop = clamp(list.scrollTop, node.offsetTop + 30 - list.clientHeight, node.offsetTop - 6);
  });
  details.push(tokenDetails);
}

function tokenDetails(position) {
  const token = tokenAt(position);
  const about = facts([
    ["Position", position],
    ["Token id", token.id],
    ["From", token.turn === undefined ? "prompt" : data.sessionId ? `turn ${data.turns[token.turn].turn}` : "output"],
    ["Logprob", figure(token.logprob)],
    ["Weights", token.version],
    ["Rows made by", rowVersionsAt(position)],
    ["Audit gap", figure(gapAt(position))],
  ]);
  const nodes = [make("div", "spelling", spelling(token.id)), make("dl", "facts", ...about)];
  const listed = readouts.filter(({ at }, index) => index < MAX_LISTED_READOUTS || at === shading.at);
  const values = facts(listed.map(({ name, at }) => [name, figure(at(position))]));
  if (values.length) nodes.push(make("h3", "", "Readouts"), Object.assign(make("dl", "facts", ...values), { id: "readouts" }));
  if (!token.candidates) return nodes;
  const candidates = [...token.candidates];
  if (token.logprob !== undefined && !candidates.some(([id]) => id === token.id)) {
    candidates.push([token.id, token.logprob]);
  }
  const rows = candidates.map(([id, logprob]) => [spelling(id), Math.exp(logprob), figure(logprob), id === token.id]);
  return [...nodes, make("h3", "", "Candidates: probability, logprob"), Object.assign(bars(rows), { id: "candidates" })];
}
