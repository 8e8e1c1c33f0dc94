// Joins the planner's controls to labkit/widgets/page.py, and to the page's address. All arithmetic is Python's.

const form = document.querySelector(".labkit-planner form");
const answers = document.querySelector(".labkit-planner .answers");
const notice = document.querySelector("#planner-notice");
const download = document.querySelector("#planner-download");
const controls = new Map([...form.querySelectorAll("[name]")].map((control) => [control.name, control]));
// A link names these even where they are as they started, so that it survives a change of the first plan.
const ALWAYS_IN_LINK = ["model", "method", "gpu", "gpus", "strategy", "seq_len", "batch"];

const textOf = (control) => (control.type === "checkbox" ? String(control.checked) : control.value);
const reveal = (control) => control.closest("details")?.setAttribute("open", ""); // opens "More settings"
const firstTexts = new Map([...controls].map(([name, control]) => [name, textOf(control)]));
const settings = () => JSON.stringify(Object.fromEntries([...controls].map(([name, control]) => [name, textOf(control)])));

function say(words) {
  notice.textContent = words;
  notice.hidden = !words;
}

// Returns false, and changes nothing, for a value that the control cannot hold.
function set(control, text) {
  if (control.type === "checkbox") {
    if (!["true", "false"].includes(text.toLowerCase())) return false;
    control.checked = text.toLowerCase() === "true";
  } else if (control.options) {
    const option = [...control.options].find((option) => option.value.toLowerCase() === text.toLowerCase());
    if (!option) return false;
    control.value = option.value;
  } else {
    control.value = text;
  }
  return true;
}

function readLink() {
  const refused = [];
  for (const [name, text] of firstTexts) set(controls.get(name), text);
  for (const [name, text] of new URLSearchParams(location.hash.includes("=") ? location.hash.slice(1) : "")) {
    if (!controls.has(name) || !set(controls.get(name), text)) {
      refused.push(`${name}=${text}`.slice(0, 60));
    } else if (text !== firstTexts.get(name)) {
      reveal(controls.get(name));
    }
  }
  say(refused.length ? `This plan leaves out what the link says of ${refused.join(", ")}: there is no such setting.` : "");
}

// After the #, so that a pasted config is never sent to the server.
function writeLink(shown) {
  const names = shown.filter((name) => ALWAYS_IN_LINK.includes(name) || textOf(controls.get(name)) !== firstTexts.get(name));
  history.replaceState(null, "", `#${new URLSearchParams(names.map((name) => [name, textOf(controls.get(name))]))}`);
}

// "Back to top" and a heading's anchor put a fragment of their own into the address. Put the plan back.
function keepPlanInLink({ oldURL }) {
  if (!location.hash.includes("=") && new URL(oldURL).hash.includes("=")) history.replaceState(null, "", oldURL);
}

function showControls({ shown, at_fault, sliders }) {
  for (const [name, control] of controls) {
    const field = control.closest(".field");
    field.hidden = !shown.includes(name);
    field.classList.toggle("at-fault", at_fault.includes(name));
    control.setAttribute("aria-invalid", at_fault.includes(name));
    if (at_fault.includes(name)) reveal(control);
    // The box holds the value. The slider sets it to one of its stops, and follows a typed one to the nearest.
    if (Number.isInteger(sliders[name])) control.nextElementSibling.value = sliders[name];
  }
  for (const section of form.querySelectorAll("section")) section.hidden = !section.querySelector(".field:not([hidden])");
}

// The search for set-ups that fit can take a second, so it waits until the controls have stopped moving.
let waitingSearch;
function offerSoon(page) {
  const offer = () => answers.querySelector(".tiles").insertAdjacentHTML("afterend", page.offers_html(settings()));
  waitingSearch = setTimeout(offer, 250);
}

// Returns the names of the controls that apply.
function redraw(page) {
  clearTimeout(waitingSearch);
  let result;
  try {
    result = JSON.parse(page.redraw(settings()));
  } catch (error) {
    answers.textContent = `There is no plan: ${error.message.trim().split("\n").at(-1)}`; // the last one would be taken for it
    download.hidden = true;
    return [...controls.keys()];
  }
  answers.innerHTML = result.answers;
  showControls(result);
  offerSoon(page);
  download.hidden = Boolean(answers.querySelector("[role=alert]"));
  return result.shown;
}

async function loadPython() {
  const { loadPyodide } = await import("./pyodide/pyodide.js");
  const [pyodide, archive] = await Promise.all([
    loadPyodide({ indexURL: new URL("pyodide/", import.meta.url).href }),
    fetch(new URL("labkit.zip", import.meta.url), { cache: "no-cache" }).then((response) => response.arrayBuffer()),
  ]);
  pyodide.unpackArchive(archive, "zip");
  return pyodide.pyimport("labkit.widgets.page");
}

async function start() {
  if (location.hash.includes("=")) answers.replaceChildren(); // what the page came with is not the link's plan
  window.addEventListener("hashchange", keepPlanInLink);
  say("Loading Python. It is about 13 MB, the first time.");
  const page = await loadPython();
  readLink();
  let shown = redraw(page);
  form.querySelector("fieldset").disabled = false;

  download.addEventListener("click", () => {
    download.href = URL.createObjectURL(new Blob([page.as_json(settings())], { type: "application/json" }));
  });
  let waitingLink;
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", ({ target }) => {
    if (target.type === "range") target.previousElementSibling.value = JSON.parse(target.dataset.stops)[target.value];
    say("");
    shown = redraw(page);
    clearTimeout(waitingLink); // Safari allows only a few changes of the address in a second
    waitingLink = setTimeout(() => writeLink(shown), 150);
  });
  answers.addEventListener("click", ({ target }) => {
    if (!target.dataset.controls) return;
    clearTimeout(waitingLink);
    writeLink(shown); // so that the browser's Back button returns to the plan that did not fit
    history.pushState(null, "", location.href);
    for (const [name, text] of Object.entries(JSON.parse(target.dataset.controls))) {
      if (text !== textOf(controls.get(name))) reveal(controls.get(name));
      set(controls.get(name), text);
    }
    shown = redraw(page);
    writeLink(shown);
  });
  window.addEventListener("hashchange", ({ newURL }) => {
    if (!new URL(newURL).hash.includes("=")) return;
    clearTimeout(waitingLink);
    readLink();
    shown = redraw(page);
  });
}

start().catch((error) => say(`Python could not be loaded, so the controls do not work: ${error.message}`));
