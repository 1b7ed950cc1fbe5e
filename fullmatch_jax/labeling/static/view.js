// Shows the page's state. Users' text only ever goes into textContent and attributes.

import {imageAddress} from "./api.js";

// The letters that no action has.
export const CLASS_KEYS = [..."1234567890bcdhijklmopqtvwxy"];
const PRELOADED = 4;
const TINY_PIXELS = 64;
const ENOUGH_RANDOM = 30;

export const $ = selector => document.querySelector(selector);
export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const percent = x => `${Math.round(x)}%`;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function setText(selector, text) {
  if ($(selector).textContent !== text) $(selector).textContent = text;
}

function notice(selector, text, inner = "") {
  $(selector).hidden = !text;
  setText(`${selector} ${inner}`, text || "");
}

/** Rebuilds a list only if `key` has changed, and then keeps the focus in its place. */
function fill(selector, key, makeChildren) {
  const list = $(selector), text = JSON.stringify(key);
  if (list.shownKey === text) return;
  const place = [...list.children].findIndex(x => x.contains(document.activeElement));
  list.shownKey = text;
  list.replaceChildren(...makeChildren());
  const child = list.children[Math.min(place, list.children.length - 1)];
  (child?.querySelector("input") ?? child)?.focus();
}

export function say(text, isBad = false) {
  for (const selector of ["#status", "#editor-status"]) {
    setText(selector, text);
    $(selector).classList.toggle("bad", isBad);
  }
}

export function render(page) {
  const {state} = page;
  notice("#offline", page.offline);
  notice("#unsaved", page.unsaved.slice(-3).join(" "), "span");
  if (!state) return;
  notice("#file-fault", state.file_fault && `${state.file_fault} Labeling goes on once the file is mended.`);
  notice("#overwritten", state.overwritten && `An edit of the file changed or removed ${count(state.overwritten, "label")} that you gave here.`, "span");
  const folders = (state.folders ?? []).map(([name, n]) => `${name} (${n})`);
  notice("#folders", folders.length && `The subfolders look like classes: ${folders.slice(0, 8).join(", ")}${folders.length > 8 ? " and more" : ""}.`, "span");

  const shown = {preparing: "waiting", fitting: "waiting"}[state.phase] ?? state.phase;
  const views = {waiting: renderWaiting, failed: renderFailed, finished: renderFinished, labeling: renderLabeling};
  const isNew = $(`#${shown}`).hidden;
  for (const id in views) $(`#${id}`).hidden = id !== shown;
  views[shown](page);
  if (isNew && shown !== "labeling") $(`#${shown} button`)?.focus();
  if (isNew && shown === "labeling" && !state.classes.length) $("#name").focus();
}

function renderWaiting({state}) {
  const isFitting = state.phase === "fitting", bar = $("progress"), task = state.progress;
  setText("#waiting h1", isFitting ? "Fitting the model" : "Getting ready");
  if (!task?.total) {
    bar.removeAttribute("value");
    setText("#task", isFitting ? "Learning from all the photos." : "Opening the photos and the backbone. The first time, that is a download.");
    return;
  }
  Object.assign(bar, {max: task.total, value: task.done});
  const seconds = task.seconds * (task.total / task.done - 1);
  const left = task.seconds > 5 && task.done ? `, about ${seconds < 90 ? `${Math.ceil(seconds / 5) * 5} s` : `${Math.round(seconds / 60)} min`} left` : "";
  setText("#task", `${task.title}: ${task.done.toLocaleString("en")} of ${count(task.total, "photo")}${left}`);
}

function renderFailed({state}) {
  setText("#fault", state.fault);
}

function describeScore(accuracy, [low, high]) {
  return `${percent(accuracy)} balanced accuracy (95% interval: ${Math.round(low)} to ${percent(high)})`;
}

function renderFinished({state: {result}}) {
  const isScored = ["validation", "test"].includes(result.scored_on);
  setText("#score", isScored
    ? `It has ${describeScore(result.balanced_accuracy, result.balanced_interval)} on held-out photos.`
    : "Its accuracy is not known, since suggested photos are no fair test. To measure it, label more and choose “Check on random photos”.");
  const warnings = isScored ? result.warnings : [];
  fill("#warnings", warnings, () => warnings.map(x => element("li", {textContent: x})));
  fill("#commands", result.commands, () => result.commands.map(x => element("pre", {textContent: x})));
}

function renderLabeling(page) {
  const {state, current, grid, guess} = page;
  const [question, hint] = describeTask(page);
  setText("#question", question);
  setText("#hint", hint);
  $("#single").hidden = Boolean(grid || !current);
  $("#grid").hidden = !grid;
  notice("#empty", !grid && !current && describeEnd(page));
  if (grid) renderGrid(grid);
  else if (current) renderPhoto(current);
  for (const image of page.upcoming.slice(0, PRELOADED)) preload(image);

  $("#confirm").hidden = !guess;
  setText("#confirm span", grid ? `${grid.chosen.size} are ${guess}` : `Yes, ${guess}`);
  for (const id of ["#skip", "#alike"]) $(id).hidden = Boolean(grid || !current);
  $("#alike").disabled = page.isRandom;
  for (const id of ["#all", "#back"]) $(id).hidden = !grid;
  $("#zoom").hidden = !grid && !current;
  $("#undo").disabled = !page.history.length;
  renderClasses(state.classes, guess);
  renderVerdicts(page);
}

function describeTask({state, current, grid, guess, isRandom}) {
  if (grid?.reviewed) return [`Labeled ${grid.reviewed}`, "Pick any wrong ones with the arrows and Space, then press their class's key."];
  if (grid) return [guess ? `Are these all ${guess}?` : "Which class are these?", "Drop any that differ with the arrows and Space. A class's key labels the rest."];
  if (!current) return ["Label photos", ""];
  if (!state.classes.length) return ["What is this?", "Type the name of its class, and press Enter. Each class then gets a key."];
  if (isRandom) return ["Which class is this?", "A random photo, with the guess hidden. It is held out to test the model, unless it is the first of its class."];
  return [guess ? `Is this ${guess}?` : "Which class is this?", "Press a class's key, or N to type a new class."];
}

function describeEnd({state, isRandom, pending}) {
  if (pending.size || (!isRandom && !state.is_current)) return "Choosing the next photo…";
  if (isRandom) return "No photo is left of those kept for testing. Press R for suggestions, or F to fit the model.";
  if (state.random.length) return "Nothing is left to suggest. Press R to test the model on the photos kept for that, or F to fit it.";
  return "Every photo is labeled, skipped, or a near-duplicate of one that is. Press F to fit the model.";
}

const loaded = new Map();

function preload(image) {
  if (loaded.has(image.id)) return;
  loaded.set(image.id, element("img", {src: imageAddress(image, "large")}));
  if (loaded.size > 10 * PRELOADED) loaded.delete(loaded.keys().next().value);
}

function renderPhoto(image) {
  const photo = $("#photo");
  if (photo.dataset.id === image.id) return;
  // A new element, since a browser shows the old picture until the new one has loaded.
  const next = element("img", {id: "photo", alt: image.name, src: imageAddress(image, "large")});
  Object.assign(next.dataset, {id: image.id, action: "zoom"});
  next.onerror = () => { next.alt = "This file cannot be read any more. Press S to skip it."; };
  photo.replaceWith(sharpIfTiny(next));
  setText("#caption", image.name);
}

export function sharpIfTiny(picture) {
  picture.onload = () => picture.classList.toggle("tiny", picture.naturalWidth <= TINY_PIXELS);
  return picture;
}

function renderGrid({images, chosen, reviewed}) {
  fill("#grid", images, () => images.map((image, place) => {
    const picture = element("img", {alt: image.name, loading: "lazy", src: imageAddress(image, "small")});
    const tile = element("button", {title: image.name}, sharpIfTiny(picture));
    Object.assign(tile.dataset, {action: "toggle", value: place});
    return tile;
  }));
  $("#grid").classList.toggle("chosen", !reviewed);
  images.forEach((image, i) => $("#grid").children[i].setAttribute("aria-pressed", chosen.has(image)));
}

function renderClasses(classes, guess) {
  fill("#classes", [classes, guess], () => classes.map(({name, learned, held_out}, i) => {
    const button = element("button", {className: name === guess ? "guess" : ""},
      element("kbd", {textContent: CLASS_KEYS[i]?.toUpperCase() ?? ""}),
      element("span", {className: "name", textContent: name}),
      element("span", {className: "note", textContent: held_out ? `${learned} + ${held_out} held out` : learned}));
    Object.assign(button.dataset, {action: "label", value: name});
    return button;
  }));
  const names = classes.map(x => x.name);
  fill("#names", names, () => names.map(value => element("option", {value})));
  fill("#renames", names, () => names.map(name => {
    const review = element("button", {type: "button", textContent: "See its photos"});
    Object.assign(review.dataset, {action: "review", value: name});
    const form = element("form", {}, element("input", {defaultValue: name, ariaLabel: `Rename ${name}`, maxLength: 100}),
      element("button", {textContent: "Rename"}), review);
    form.dataset.old = name;
    return form;
  }));
}

function renderVerdicts({state, isRandom, hasModel}) {
  const {estimate, trend} = state;
  if (estimate) {
    setText("#estimate", `${describeScore(estimate.balanced_accuracy, estimate.interval)}.`);
    setText("#estimate-note", [
      `Right on ${estimate.right} of ${count(estimate.count, "held-out photo")}.`,
      estimate.count < ENOUGH_RANDOM ? "More would narrow the interval." : "",
      estimate.absent.length ? `Not yet tested: ${estimate.absent.slice(0, 5).join(", ")}${estimate.absent.length > 5 ? " and more" : ""}.` : "",
    ].join(" "));
  } else {
    setText("#estimate", hasModel ? "Not known yet." : "There is no model until two classes have a label.");
    setText("#estimate-note", hasModel ? `Suggested photos are no fair test. About ${ENOUGH_RANDOM} random ones give a first estimate.` : "");
  }
  setText("#random span", isRandom ? "Back to suggestions" : "Check on random photos");
  setText("#trend", trend
    ? `${trend.is_settled ? "Little now" : "Probably"}: your last ${trend.recent} changed ${trend.changed.toFixed(1)}% of the guesses.`
    : state.suggested.length ? "Yes. Start with about four for each class." : "Nothing is left to suggest.");
  $("#random").disabled = $("#finish").disabled = !hasModel;
  const labels = state.classes.reduce((sum, x) => sum + x.learned + x.held_out, 0);
  setText("#totals", [
    `${count(labels, "label")} for ${count(state.num_listed, "photo")}, in ${state.file}.`,
    state.num_unreadable ? `The terminal lists ${count(state.num_unreadable, "unreadable file")}.` : "",
  ].join(" "));
}
