// The address holds all that the reader has chosen, as in `#kernel=contraction_5&launch=2&stage=tiles&sort=-time`.
// Every control only changes the address, and `render` shows what it says.
"use strict";

const [data, table, source, stages, listing, notice] =
  ["data", "launches", "source", "stages", "listing", "notice"].map(id => document.getElementById(id));
const {launches, listings} = JSON.parse(data.textContent);
const rows = [...table.tBodies[0].rows], headers = [...table.tHead.rows[0].cells];
const slowest = rows.findIndex(row => row.classList.contains("slowest"));
const pageTitle = document.title;
const sortKeys = {
  order: number => number,
  kernel: number => launches[number].kernel,
  layer: number => launches[number].label,
  time: number => launches[number].seconds,
  limit: number => launches[number].share,
};
let view = {};  // the number of the chosen launch, the stage and the order of the table
let isStepping = false;  // whether the last change came from an arrow key

function textsOf(number) {
  return new Map([...launches[number].before, ...listings[launches[number].kernel]]);
}

function defaultStage(number) {
  return textsOf(number).has("tiles") ? "tiles" : "kernels";
}

function addressOf({number, stage, sort}) {
  const {kernel, occurrence} = launches[number];
  const fields = {kernel, ...(occurrence > 1 && {launch: occurrence}), stage, ...(sort != "order" && {sort})};
  return `#${new URLSearchParams(fields)}`;
}

// Gives the view that the address names, and a sentence for each part of it that this page does not have.
function readAddress() {
  const fields = new URLSearchParams(location.hash.slice(1)), problems = [];
  const kernel = fields.get("kernel"), occurrence = fields.get("launch") ?? 1;
  let number = launches.findIndex(launch => launch.kernel == kernel && launch.occurrence == occurrence);
  if (number < 0) {
    number = launches.findIndex(launch => launch.kernel == kernel);
    if (number >= 0) problems.push(`${kernel} has no launch “${occurrence}”, so its first is shown.`);
    else if (kernel !== null) problems.push(`There is no kernel “${kernel}”, so the slowest is shown.`);
    if (number < 0) number = slowest;
  }
  const stage = fields.get("stage") ?? defaultStage(number);
  if (!textsOf(number).has(stage)) {
    problems.push(`${launches[number].kernel} has no stage “${stage}”, so ${defaultStage(number)} is shown.`);
  }
  let sort = fields.get("sort") ?? "order";
  if (!headers.some(header => header.dataset.sort == sort.replace(/^-/, ""))) {
    problems.push(`The table has no column “${sort}” to sort by.`);
    sort = "order";
  }
  if (location.hash.length > 1 && !["kernel", "stage", "sort"].some(name => fields.has(name))) {
    problems.push("The address names no kernel, so the slowest is shown.");
  }
  return [{number, stage, sort}, problems];
}

// A run of arrow keys makes one entry in the history, so that Back returns to where the run began.
function go(changes, isStep = false) {
  const address = addressOf({...view, ...changes});
  if (address == location.hash) return;
  history[isStep && isStepping ? "replaceState" : "pushState"](null, "", address);
  render();
  isStepping = isStep;
}

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), {textContent: text, className}));
}

function showNotes(launch) {
  source.replaceChildren();
  add(source, "h2", launch.label ? `${launch.kernel} in ${launch.label}` : launch.kernel);
  for (const {file, lines} of launch.excerpts) {
    add(source, "h3", file.split("/").slice(-2).join("/")).title = file;
    const block = add(source, "pre");
    lines.forEach(([number, text, isMarked], position) => {
      const line = add(block, "div", `${String(number).padStart(4)}  ${text}`, isMarked ? "marked" : "");
      line.classList.toggle("after-gap", position > 0 && lines[position - 1][0] < number - 1);
    });
  }
  for (const [heading, text] of launch.notes) {
    add(source, "h3", heading);
    add(source, "p", text);
    const fields = Object.entries(launch.fields).map(([name, value]) => `${name}=${value}`);
    if (heading == "Schedule" && fields.length) add(source, "code", fields.join(" "), "fields");
  }
}

function showStage(number, stage) {
  const texts = textsOf(number), shown = texts.has(stage) ? stage : defaultStage(number);
  const hadFocus = stages.contains(document.activeElement);
  stages.replaceChildren();
  for (const name of texts.keys()) {
    const button = add(stages, "button", name);
    button.setAttribute("aria-pressed", name == shown);
    button.tabIndex = name == shown ? 0 : -1;
    button.onclick = () => go({stage: name});
    if (hadFocus && name == shown) button.focus();
  }
  listing.textContent = texts.get(shown);
  listing.classList.toggle("wrapped", ["input", "linalg", "kernels"].includes(shown));  // few lines, but long ones
  listing.scrollTo(0, 0);
  document.title = `${launches[number].kernel} · ${shown} · ${pageTitle}`;
}

// A launch that has no limit comes last in either direction.
function sortTable(sort) {
  const sign = sort.startsWith("-") ? -1 : 1, column = sort.replace(/^-/, ""), key = sortKeys[column];
  const compare = (a, b) => a === null || b === null ? (a === null) - (b === null)
    : sign * (typeof a == "string" ? a.localeCompare(b, "en", {numeric: true}) : a - b);
  const focused = document.activeElement;
  table.tBodies[0].append(...[...rows.keys()].sort((a, b) => compare(key(a), key(b))).map(number => rows[number]));
  focused.focus({preventScroll: true});
  for (const header of headers) {
    header.setAttribute("aria-sort", header.dataset.sort != column ? "none" : sign < 0 ? "descending" : "ascending");
  }
}

// Scrolls the table to a row. `scrollIntoView` would move the whole page too.
function reveal(row) {
  const pane = table.parentElement;
  pane.scrollTop = Math.min(
    Math.max(pane.scrollTop, row.offsetTop + row.offsetHeight - pane.clientHeight),
    row.offsetTop - table.tHead.offsetHeight,
  );
}

function render() {
  const old = view, [next, problems] = readAddress();
  view = next;
  isStepping = false;
  notice.textContent = problems.join(" ");
  if (view.sort != old.sort) sortTable(view.sort);
  for (const item of document.querySelectorAll("[data-launch]")) {
    const number = Number(item.dataset.launch);
    item.classList.toggle("chosen", number == view.number);
    if (item.tagName == "A") item.href = addressOf({...view, number});
  }
  if (view.number != old.number) {
    // Only the chosen row is a stop for Tab, so that passing through the table chooses nothing.
    const hadFocus = table.tBodies[0].contains(document.activeElement);
    rows.forEach((row, number) => {
      const link = row.querySelector("a");
      link.tabIndex = number == view.number ? 0 : -1;
      link.setAttribute("aria-current", number == view.number);
      if (hadFocus && number == view.number) link.focus({preventScroll: true});
    });
    showNotes(launches[view.number]);
    reveal(rows[view.number]);
  } else if (view.sort != old.sort) {
    table.parentElement.scrollTop = 0;
  }
  if (view.number != old.number || view.stage != old.stage) showStage(view.number, view.stage);
}

// Calls `choose` with the item that an arrow key, Home or End leads to.
function onArrows(element, [back, forward], items, isCurrent, choose) {
  element.onkeydown = event => {
    const all = [...items()], at = all.findIndex(isCurrent);
    const to = {[back]: at - 1, [forward]: at + 1, Home: 0, End: all.length - 1}[event.key];
    if (to === undefined || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    if (all[to]) choose(all[to]);
  };
}

onArrows(
  table.tBodies[0], ["ArrowUp", "ArrowDown"], () => table.tBodies[0].rows,
  row => row == rows[view.number], row => go({number: rows.indexOf(row)}, true),
);
onArrows(
  stages, ["ArrowLeft", "ArrowRight"], () => stages.children,
  button => button.tabIndex == 0, button => go({stage: button.textContent}, true),
);
for (const header of headers) {
  const column = header.dataset.sort, first = column == "time" ? "-time" : column;
  const reversed = column == "time" ? column : `-${column}`;
  header.onclick = () => go({sort: view.sort == first ? reversed : first});
}
document.addEventListener("click", event => {
  const item = event.target.closest("[data-launch]");
  if (!item || event.ctrlKey || event.metaKey || event.shiftKey) return;  // those open a link elsewhere
  event.preventDefault();
  go({number: Number(item.dataset.launch)});
  if (table.contains(item)) rows[view.number].querySelector("a").focus({preventScroll: true});
});
addEventListener("hashchange", render);

render();
if (!location.hash) history.replaceState(null, "", addressOf(view));
