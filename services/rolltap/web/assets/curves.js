// The run page: fetches each run's curves, draws them, and fetches them again while the tab is in view.

import { getJson, whenWanted } from "./app.js";
import { Chart, make } from "./chart.js";

const REFRESH_SECONDS = 5;
// A slow answer waits this many times as long for the next, so that an open tab takes little of the store.
const IDLE_RATIO = 10;

const find = (selector) => document.querySelector(selector);
const runs = [...document.querySelectorAll("[data-run]")].map((node) => node.dataset.run);
const titleOf = (run) => run || "No run label";
const here = new URLSearchParams(location.search);
const charts = new Map();

function stepLink(run, step) {
  return `/step?${new URLSearchParams({ run, step, ...(here.get("reward") && { reward: here.get("reward") }) })}`;
}

function showState(title, advice) {
  find("#state").hidden = !title;
  find("#state h2").textContent = title;
  find("#state p").textContent = advice;
}

function showNotes(answers) {
  const notes = [...new Set(answers.flatMap(({ notes }) => notes))].map((note) => make("li", "", note));
  answers.forEach(({ unstepped }, index) => {
    const link = Object.assign(make("a", "", "See their groups."), { href: stepLink(runs[index], "none") });
    const count = unstepped.toLocaleString("en");
    if (unstepped) notes.push(make("li", "", `${titleOf(runs[index])}: rollouts with no integer step label: ${count}. `, link));
  });
  if (answers.some(({ steps }) => steps.length) && !answers.some(({ scores }) => scores.length)) {
    notes.push(make("li", "", "There are no scores yet. Add rewards with store.annotate(ids, reward=…)."));
  }
  // Replacing the same notes would take the focus from a link.
  if (notes.map((note) => note.textContent).join("") !== find("#notes").textContent) find("#notes").replaceChildren(...notes);
}

function offerRewards(answers) {
  const select = find("#reward select");
  const known = [...select.options].map(({ text }) => text);
  const names = new Set(answers.flatMap(({ scores }) => scores).filter((name) => !known.includes(name)));
  select.append(...[...names].map((name) => new Option(name, name)));
  find("#reward").hidden = select.length < 2;
}

function show(answers) {
  const curves = new Map(answers.flatMap(({ steps, curves }) => (steps.length ? curves : [])).map((each) => [each.key, each]));
  if (curves.size || charts.size) showState("", "");
  else showState("No steps to draw", 'Curves need sampled rollouts with labels={"run": NAME, "step": INTEGER}. They appear here as they arrive.');
  showNotes(answers);
  offerRewards(answers);
  let before = null;
  for (const [key, curve] of curves) {
    if (!charts.has(key)) {
      charts.set(key, new Chart(curve, (run, step) => location.assign(stepLink(runs[run], step))));
      if (before) before.after(charts.get(key).node);
      else find("#charts").prepend(charts.get(key).node);
    }
    before = charts.get(key).node;
  }
  for (const key of curves.keys()) {
    const series = answers.map(({ steps, curves, version_names: versions }) => ({
      steps,
      values: curves.find((each) => each.key === key)?.values ?? steps.map(() => null),
      texts: key === "versions" ? versions.map((names) => names.map((name) => `“${name}”`).join(", ") || "unknown") : null,
    }));
    charts.get(key).update(series, Number(here.get("smooth")));
  }
}

async function refresh() {
  const began = performance.now();
  try {
    const options = [...here].filter(([name]) => name !== "run");
    const ask = (run) => getJson(`/curves.json?${new URLSearchParams([...options, ["run", run]])}`);
    show(await Promise.all(runs.map(ask)));
  } catch (failure) {
    if (!failure.advice) throw failure;
    showState(failure.title, failure.advice);
  }
  setTimeout(refreshIfWatched, Math.max(1000 * REFRESH_SECONDS, IDLE_RATIO * (performance.now() - began)));
}

function refreshIfWatched() {
  if (find("#live").checked && !document.hidden) refresh();
  else setTimeout(refreshIfWatched, 500);
}

async function offerRuns(select) {
  const others = (await getJson("/runs.json").catch(() => [])).filter((run) => !runs.includes(run));
  select.append(...others.map((run) => new Option(titleOf(run), run)));
  select.addEventListener("change", () => {
    select.name = "run";
    select.form.requestSubmit();
  });
  addEventListener("pageshow", () => Object.assign(select, { name: "", selectedIndex: 0 }));
}

whenWanted(document.querySelectorAll("#add-run"), () => offerRuns(find("#add-run")));
refresh();
