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
      ["Finish", data.finishReason],
      ["Sampling", sampling.join(" ") || null],
    ]),
  );
  find("#notes").append(...data.notes.map((note) => make("li", "", note)));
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
if (data.audit) showAudit(data.audit);
showText();
if (data.norms.length) showNorms();
if (data.experts.length) showExperts();
if (data.attention) showAttention();
spot.listeners.push((position) => find("#inspector").replaceChildren(...details.flatMap((each) => each(position))));
spot.move(data.promptLength, true);
