// What keys and clicks do. The next photo shows at once, and "Saved" only when it is so.

import {imageAddress, post, watch} from "./api.js";
import {$, CLASS_KEYS, count, render, say, sharpIfTiny} from "./view.js";

const ACTION_KEYS = {
  s: "skip", u: "undo", z: "zoom", g: "alike", a: "all", r: "random", n: "type",
  e: "edit", f: "finish", enter: "confirm", escape: "back",
};

const page = {
  state: null, // The server's.
  offline: "",
  unsaved: [], // Why changes failed. These stay in sight until they are dismissed.
  current: null, // It stays, with its guess, until the user acts on it.
  grid: null, // {images, chosen, reviewed}
  isRandom: false,
  pending: new Set(), // The ids of images whose change is not yet on disk.
  history: [], // {step, image, isRandom, text}, where `step` is a promise.

  get upcoming() {
    const images = this.state?.[this.isRandom ? "random" : "suggested"] ?? [];
    return images.filter(x => !this.pending.has(x.id) && x.id !== this.current?.id);
  },
  get guess() {
    const guess = this.isRandom || this.grid?.reviewed ? null : this.current?.guess;
    return this.state.classes.some(x => x.name === guess) ? guess : null;
  },
  get hasModel() {
    return this.state.classes.filter(x => x.learned).length > 1;
  },
  get canEdit() {
    return this.state?.phase === "labeling" && !this.offline && !this.state.file_fault;
  },
};

function update() {
  page.current ??= page.upcoming[0] ?? null;
  // A photo that showed before there was a model gets its first guess.
  if (page.current) page.current.guess ??= page.state.suggested?.find(x => x.id === page.current.id)?.guess;
  render(page);
}

/** Sends a change that can be undone. `images` leave the page at once. */
function change(path, body, text, images = []) {
  const image = images.find(x => x.id === page.current?.id);
  for (const x of images) page.pending.add(x.id);
  if (image) page.current = null;
  const step = post(path, () => ({...body, showing: page.isRandom ? null : page.current?.id}));
  const entry = {step, image, isRandom: page.isRandom, text};
  page.history.push(entry);
  say("Saving…");
  update();
  step.then(
    () => { if (page.history.at(-1) === entry) say(path === "skip" ? `${text}.` : `Saved: ${text}.`); },
    error => {
      page.history = page.history.filter(x => x !== entry);
      page.unsaved.push(`Not saved: ${text}. ${error.message}`);
      say(page.unsaved.at(-1), true);
    },
  ).finally(() => {
    for (const x of images) page.pending.delete(x.id);
    update();
  });
}

function attempt(path, body) {
  return post(path, body).catch(error => say(error.message, true));
}

async function openGrid(path, body, reviewed) {
  const {current} = page;
  const {images} = await attempt(path, body) ?? {};
  if (!images || page.current !== current) return;
  if (!images.length) return say("There are no such photos.");
  $("#editor").close();
  page.grid = {images, reviewed, chosen: new Set(reviewed ? [] : images)};
  update();
  if (!reviewed) {
    // Only what is in sight can be confirmed.
    const {bottom} = $("#grid").getBoundingClientRect();
    const isSeen = (_, i) => i === 0 || $("#grid").children[i].getBoundingClientRect().bottom <= bottom + 8;
    page.grid.images = images.filter(isSeen);
    page.grid.chosen = new Set(page.grid.images);
    update();
  }
  $("#grid button").focus();
}

const actions = {
  label(name) {
    const images = page.grid ? [...page.grid.chosen] : [page.current].filter(Boolean);
    if (!page.canEdit || !name || !images.length) return;
    const pictures = document.querySelectorAll(page.grid ? '#grid [aria-pressed="true"] img' : "#photo");
    if (![...pictures].every(x => x.naturalWidth)) return say("A photo has not loaded, so nothing was labeled.", true);
    const seen = Object.fromEntries(images.map(x => [x.id, x.label ?? null]));
    const body = {images: seen, name, is_random: page.isRandom && !page.grid};
    const what = page.grid ? count(images.length, "photo") : images[0].name;
    page.grid = null;
    change("label", body, `${what} as ${name}`, images);
  },
  confirm: () => actions.label(page.guess),
  skip() {
    const image = page.current;
    if (page.canEdit && image && !page.grid) change("skip", {image: image.id}, `Skipped ${image.name}`, [image]);
  },
  async undo() {
    const entry = page.canEdit && page.history.pop();
    const done = entry && await entry.step.catch(() => null);
    const showing = done && !entry.isRandom ? entry.image?.id : null;
    if (!done || !await attempt("undo", {step: done.step, showing})) return;
    if (entry.image) Object.assign(page, {current: entry.image, isRandom: entry.isRandom, grid: null});
    say(`Undone: ${entry.text}.`);
    update();
  },
  zoom() {
    const image = page.grid ? page.grid.images[document.activeElement.dataset.value] : page.current;
    if (!image) return;
    const picture = sharpIfTiny(Object.assign(new Image(), {src: imageAddress(image, "full"), alt: image.name}));
    picture.addEventListener("load", () => picture.scrollIntoView({block: "center", inline: "center"}));
    $("#zoomed img").replaceWith(picture);
    $("#zoomed").showModal();
  },
  alike() {
    if (page.current && !page.isRandom && !page.grid) openGrid("alike", {image: page.current.id});
  },
  review: name => openGrid("labeled", {name}, name),
  toggle(place) {
    const {images, chosen} = page.grid;
    if (!chosen.delete(images[place])) chosen.add(images[place]);
  },
  all() {
    if (page.grid) page.grid.chosen = new Set(page.grid.chosen.size ? [] : page.grid.images);
  },
  back() { page.grid = null; },
  random() {
    if (page.hasModel || page.isRandom) Object.assign(page, {isRandom: !page.isRandom, current: null, grid: null});
  },
  type: () => $("#name").focus(),
  edit() {
    say("");
    $("#editor").showModal();
  },
  close: () => $("dialog[open]").close(),
  finish() { if (page.canEdit && page.hasModel) attempt("finish"); },
  resume: () => attempt("resume"),
  adopt: () => change("adopt", {}, "the subfolders as labels", [page.current].filter(Boolean)),
  restore: () => change("restore", {}, "your earlier labels"),
  dismiss() { page.unsaved = []; },
  accept: () => attempt("accept"),
};

function act(name, value) {
  actions[name](value);
  update();
}

function moveInGrid(key) {
  const tiles = [...$("#grid").children];
  const columns = tiles.filter(x => x.offsetTop === tiles[0].offsetTop).length;
  const by = {arrowleft: -1, arrowright: 1, arrowup: -columns, arrowdown: columns}[key];
  const place = tiles.indexOf(document.activeElement);
  tiles[place < 0 ? 0 : place + by]?.focus();
}

document.addEventListener("keydown", event => {
  const key = event.key?.toLowerCase(), {target} = event;
  if (event.ctrlKey || event.metaKey || event.altKey || page.state?.phase !== "labeling") return;
  if ($("dialog[open]")) {
    if (key === "z") $("#zoomed").close();
    return;
  }
  if (target.matches("#name")) {
    if (key === "escape") target.blur();
    return;
  }
  // Enter presses a button that was reached with Tab, but not one of the grid.
  if (key === "enter" && target.matches("button") && !target.closest("#grid, dialog")) return;
  // By its place, a digit's key works on a keyboard that needs Shift for digits.
  const digit = event.code.match(/^Digit(\d)$/)?.[1];
  const name = page.state.classes[CLASS_KEYS.indexOf(digit ?? key)]?.name;
  if (page.grid && key.startsWith("arrow")) moveInGrid(key);
  else if (!name && !ACTION_KEYS[key]) return;
  else if (!event.repeat) act(name ? "label" : ACTION_KEYS[key], name); // A held key labels one photo.
  event.preventDefault();
});

document.addEventListener("click", event => {
  const source = event.target.closest("[data-action]");
  if (!source) return;
  // After a click with the mouse, Enter still confirms the guess.
  if (event.detail && !source.closest("#grid")) source.blur();
  act(source.dataset.action, source.dataset.value);
});

document.addEventListener("submit", event => {
  event.preventDefault();
  const form = event.target, input = form.querySelector("input"), name = input.value.trim();
  const {old} = form.dataset;
  if (form.id === "naming") {
    input.blur();
    act("label", name);
  } else if (form.id === "adding") {
    attempt("add", {name}).then(done => done && say(`Added ${name}.`));
  } else if (name !== old) {
    const isMerge = page.state.classes.some(x => x.name === name);
    change("rename", {old, name}, `${old} ${isMerge ? "merged into" : "renamed to"} ${name}`);
  }
  form.reset();
});

addEventListener("beforeunload", event => {
  if (page.pending.size) event.preventDefault();
});

watch(({state, offline}) => {
  page.offline = offline;
  // Answers can overtake each other.
  if (state && state.serial > (page.state?.serial ?? -1)) page.state = state;
  update();
});
