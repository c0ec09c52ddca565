// The heading and the audit. This script comes last, and starts the others.

function showHeading() {
  document.title = `${data.requestId} · rolltap`;
  find("#request").textContent = data.requestId;
  const sampling = Object.entries(data.sampling).map(([name, value]) => `${name}=${value}`);
  const session = data.sessionId && `${data.sessionId}, turn ${data.turns.at(-1).turn}`;
  find("#facts").append(
    ...facts([
      ["Model", data.model],
      ["Began", data.time],
      ["Session", session],
      ["Prompt + output", `${data.promptLength} + ${data.outputLength} tokens`],
      ["Finish", data.scored ? "scored, not sampled" : data.finishReason],
      ["Sampling", sampling.join(" ") || null],
    ]),
  );
  const labels = Object.entries(data.labels).map(([name, value]) => visible(`${name}=${value}`));
  find("#results").append(
    ...facts([
      ...Object.entries(data.scores).map(([name, value]) => [visible(name), figure(value)]),
      ["Labels", labels.join(" · ") || null],
      ["Edits", data.edits.map(visible).join("; ") || null],
    ]),
  );
  find("#notes").append(...data.notes.map((note) => make("li", "", note)));
}

// Only the page that `rolltap ui` serves has links.
function showLinks({ trail, neighbours, search }) {
  const link = ([text, href]) => Object.assign(make("a", "", visible(text)), { href });
  find(".top").hidden = false;
  find(".trail").append(...trail.map(link), make("span", "", "Request"));
  find("h1 span").replaceWith("Request");
  find("#neighbours").append(...neighbours.map(link));
  find("#search").href = search;
  addEventListener("keydown", (event) => event.key === "/" && find("#search").click());
}

function showAudit(audit) {
  const named = (name, value) => (value === null ? null : `${name} ${value}`);
  const place = [audit.first_hook, named("layer", audit.first_layer), named("position", audit.first_position)];
  find("#audit").hidden = false;
  find("#verdict").textContent = audit.verdict;
  find("#remarks").append(...audit.remarks.map((text) => make("li", "", text)));
  find("#audit .facts").append(
    ...facts([
      ["Activations first differ at", place.filter(Boolean).join(", ") || "none found"],
      ["Largest logprob gap", figure(audit.max_logprob_gap)],
      ["KL estimate", figure(audit.kl)],
      ["Expert choices flipped", audit.expert_flip_share === null ? null : percent(audit.expert_flip_share)],
    ]),
  );
}

showHeading();
if (data.links) showLinks(data.links);
if (data.audit) showAudit(data.audit);
showText();
if (data.norms.length) showNorms();
if (data.experts.length) showExperts();
if (data.attention) showAttention();
spot.listeners.push((position) => find("#inspector").replaceChildren(...details.flatMap((each) => each(position))));
spot.move(data.promptLength, true);
