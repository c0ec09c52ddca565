// The tokens as running text, and the inspector's part about one of them.

const DARKEST_LOGPROB = -6;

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

function shade(nodes, byGap) {
  const gaps = nodes.map((_, index) => Math.abs(gapAt(data.start + index))).filter(Number.isFinite);
  // The floor keeps rounding noise pale.
  const darkest = byGap ? Math.max(0.01, ...gaps) : -DARKEST_LOGPROB;
  nodes.forEach((node, index) => {
    const value = byGap ? gapAt(data.start + index) : data.tokens[index].logprob;
    const share = Math.min(1, Math.abs(value) / darkest) || 0;
    node.classList.toggle("broken", value !== undefined && !Number.isFinite(value));
    node.style.backgroundColor = share ? `color-mix(in srgb, var(--warm) ${100 * share}%, transparent)` : "";
  });
  const colours = ["transparent", "var(--warm)"];
  const key = (kind, text) => (find(`#tokens .${kind}`) ? [make("span", `token ${kind}`, text)] : []);
  find("#text .legend").replaceChildren(
    make("span", "token", "prompt"),
    ...key("sampled", "sampled"),
    ...key("broken", "NaN or inf"),
    ...key("parted", "\u00a0first to differ"),
    byGap ? ramp("gap 0", colours, `±${figure(darkest)}`) : ramp("logprob 0", colours, `≤ ${DARKEST_LOGPROB}`),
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

  shade(nodes, false);
  if (data.audit?.logprob_gaps.length) {
    const by = picker(find("#text"), "Shade by", ["logprob", "audit gap"], () => shade(nodes, by.selectedIndex === 1));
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
  if (!token.candidates) return nodes;
  const candidates = [...token.candidates];
  if (token.logprob !== undefined && !candidates.some(([id]) => id === token.id)) {
    candidates.push([token.id, token.logprob]);
  }
  const rows = candidates.map(([id, logprob]) => [spelling(id), Math.exp(logprob), figure(logprob), id === token.id]);
  return [...nodes, make("h3", "", "Candidates: probability, logprob"), Object.assign(bars(rows), { id: "candidates" })];
}
