// What every page has: keys, forms that apply at once, and menus that are filled later. Data is only ever set as text.

const all = (selector) => [...document.querySelectorAll(selector)];

// Resolves to the JSON at `path`, or rejects with an error that has a `title` and `advice`.
export async function getJson(path) {
  let response, body;
  try {
    response = await fetch(path);
    body = await response.json();
  } catch {
    throw { title: "The UI does not answer", advice: "Check that `rolltap ui` is still running." };
  }
  if (!response.ok) throw body;
  return body;
}

function moveFocus(step) {
  const items = all("[data-item]");
  const at = items.indexOf(document.activeElement);
  items[Math.min(items.length - 1, Math.max(0, at + step))]?.focus();
}

const KEYS = {
  "/": () => (document.getElementById("words") ?? document.getElementById("search").click())?.focus(),
  j: () => moveFocus(1),
  k: () => moveFocus(-1),
  "[": () => document.querySelector("a[rel=prev]")?.click(),
  "]": () => document.querySelector("a[rel=next]")?.click(),
};
addEventListener("keydown", (event) => {
  const typing = event.target.matches("input:not([type=checkbox]), select");
  if (typing || event.ctrlKey || event.metaKey || !Object.hasOwn(KEYS, event.key)) return;
  event.preventDefault();
  KEYS[event.key]();
});

// A menu applies its form at once, and has the focus again on the next page.
for (const select of all("select[name]:not([data-waits])")) {
  select.addEventListener("change", () => {
    sessionStorage.focus = select.name;
    select.form.requestSubmit();
  });
  if (sessionStorage.focus === select.name) select.focus();
}
delete sessionStorage.focus;

// Empty fields stay out of the address. An empty `run` has a meaning: the rollouts with no run label.
for (const form of all("form:not([method])")) {
  form.addEventListener("formdata", ({ formData }) => {
    const unused = formData.get("value") ? [] : ["by", "sign"];
    const fields = [...formData];
    for (const [name] of fields) formData.delete(name);
    for (const [name, value] of fields) {
      if ((value || name === "run") && !unused.includes(name)) formData.append(name, value);
    }
  });
}

const overlay = document.getElementById("overlay-runs");
if (overlay) {
  const update = () => (overlay.disabled = all("#overlay :checked").length < 2);
  addEventListener("change", update);
  addEventListener("pageshow", update);
  update();
}

// Calls `fill` once, when one of the menus is first pointed at or focused, since its options cost a query.
export function whenWanted(menus, fill) {
  let filling;
  for (const menu of menus) {
    for (const name of ["focus", "pointerenter"]) menu.addEventListener(name, () => (filling ??= fill()));
  }
}

// The search page knows only its own rows' scores and readouts.
async function addMeasures() {
  const measures = await getJson(`/measures.json${location.search}`).catch(() => []);
  for (const select of all("[data-measures]")) {
    const known = new Set([...select.options].map(({ value }) => value));
    select.append(...measures.filter(([key]) => !known.has(key)).map(([key, title]) => new Option(title, key)));
  }
}
whenWanted(all("[data-measures]"), addMeasures);
if (!location.search) document.getElementById("words")?.focus();
