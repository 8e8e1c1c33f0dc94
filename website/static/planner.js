// Joins the planner's controls to labkit/widgets/page.py, and to the page's address. All arithmetic is Python's.

const form = document.querySelector(".labkit-planner form");
const answers = document.querySelector(".labkit-planner .answers");
const notice = document.querySelector("#planner-notice");
const download = document.querySelector("#planner-download");
const controls = new Map([...form.querySelectorAll("[name]")].map((control) => [control.name, control]));
// A link names these even where they are as they started, so that it survives a change of the first plan.
const ALWAYS_IN_LINK = ["model", "method", "gpu", "gpus", "strategy", "seq_len", "batch"];

const textOf = (control) => (control.type === "checkbox" ? String(control.checked) : control.value);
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
      controls.get(name).closest("details")?.setAttribute("open", "");
    }
  }
  say(refused.length ? `This plan leaves out what the link says of ${refused.join(", ")}: there is no such setting.` : "");
}

// After the #, so that a pasted config is never sent to the server.
function writeLink(shown) {
  const names = shown.filter((name) => ALWAYS_IN_LINK.includes(name) || textOf(controls.get(name)) !== firstTexts.get(name));
  history.replaceState(null, "", `#${new URLSearchParams(names.map((name) => [name, textOf(controls.get(name))]))}`);
}

// The box holds the value. The slider sets it to one of its stops, and follows a typed one to the nearest.
function moveSliders() {
  for (const slider of form.querySelectorAll("[type=range]")) {
    const value = Number(slider.previousElementSibling.value.replaceAll(",", ""));
    const distances = JSON.parse(slider.dataset.stops).map((stop) => Math.abs(stop - value));
    slider.value = Math.max(0, distances.indexOf(Math.min(...distances)));
  }
}

// Returns the names of the controls that apply.
function redraw(page) {
  moveSliders();
  let result;
  try {
    result = JSON.parse(page.redraw(settings()));
  } catch (error) {
    answers.textContent = `There is no plan: ${error.message.trim().split("\n").at(-1)}`; // the last one would be taken for it
    download.hidden = true;
    return [...controls.keys()];
  }
  answers.innerHTML = result.answers;
  for (const field of form.querySelectorAll(".field")) field.hidden = !result.shown.includes(field.dataset.name);
  for (const section of form.querySelectorAll("section")) section.hidden = !section.querySelector(".field:not([hidden])");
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
  moveSliders();
  say("Loading Python. It is about 13 MB, the first time.");
  const page = await loadPython();
  readLink();
  redraw(page);
  form.querySelector("fieldset").disabled = false;

  download.addEventListener("click", () => {
    download.href = URL.createObjectURL(new Blob([page.as_json(settings())], { type: "application/json" }));
  });
  let waitingLink;
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", ({ target }) => {
    if (target.type === "range") target.previousElementSibling.value = JSON.parse(target.dataset.stops)[target.value];
    say("");
    const shown = redraw(page);
    clearTimeout(waitingLink); // Safari allows only a few changes of the address in a second
    waitingLink = setTimeout(() => writeLink(shown), 150);
  });
  window.addEventListener("hashchange", () => {
    if (!location.hash.includes("=")) return;
    clearTimeout(waitingLink);
    readLink();
    redraw(page);
  });
}

start().catch((error) => say(`Python could not be loaded, so the controls do not work: ${error.message}`));
