"use strict";
const byId = (id) => document.getElementById(id);
// fetch refuses an address that has a user and a password in it.
const resolve = (url) => new URL(url, location.origin + location.pathname);
const TIMEOUT = 8000, LIST_INCIDENTS_EVERY = 10000;
const openedAt = Date.now();
let heardAt = openedAt, askedAt = openedAt, listedAt = openedAt, isAsking = false, problem = "";

function ago(time) {
  const s = Math.max(0, Math.floor((Date.now() - time) / 1000));
  if (s < 60) return `${s} s ago`;
  return s < 3600 ? `${Math.floor(s / 60)} min ago` : `${(s / 3600).toFixed(1)} h ago`;
}

// Only what differs is touched, so that unfolded parts, focus, typing and selections stay.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
  }
  const before = [...old.childNodes], after = [...fresh.childNodes];
  after.forEach((child, index) => (before[index] ? morph(before[index], child) : old.append(child)));
  before.slice(after.length).forEach((child) => child.remove());
}

function keepingPlace(change) {
  const marks = [...document.querySelectorAll("body > section, #evidence > *")];
  const isBelowTop = (mark) => mark.offsetHeight && mark.getBoundingClientRect().top >= 0;
  const mark = scrollY > 0 && (marks.find(isBelowTop) ?? byId("incidents"));
  const top = mark && mark.getBoundingClientRect().top;
  change();
  const moved = mark && mark.getBoundingClientRect().top - top;
  if (moved) scrollBy(0, moved);
}

function showAge() {
  const { every, title, finding } = byId("top").dataset;
  const isStale = Boolean(problem) || Date.now() - heardAt > 1000 * every + TIMEOUT;
  const why = `${problem || "The agent has not answered yet."} This is the job as it was ${ago(heardAt)}.`;
  document.body.classList.toggle("stale", isStale);
  document.title = isStale ? `out of date: ${title.replace(/^\w+: /, "")}` : title;
  byId("stale").hidden = !isStale;
  byId("stale-why").textContent = why;
  byId("age").textContent = `updated ${ago(heardAt)}`;
  if (byId("read-age")) byId("read-age").textContent = ago(openedAt);
  if (byId("outdated")) byId("outdated").hidden = [byId("evidence").dataset.finding, ""].includes(finding);
}

async function refresh() {
  const began = Date.now(), giveUp = new AbortController();
  const timer = setTimeout(() => giveUp.abort(), TIMEOUT);
  const url = resolve(byId("top").dataset.url);
  if (began - listedAt >= LIST_INCIDENTS_EVERY) {
    url.searchParams.set("incidents", "1");
    listedAt = began;
  }
  let parts = [];
  isAsking = true;
  try {
    const reply = await fetch(url, { signal: giveUp.signal });
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    parts = reply.ok ? [...page.querySelectorAll("[data-live]")] : [];
    problem = parts.length ? "" : `The agent's address answers ${reply.status}, but not with the job's status.`;
  } catch {
    problem = "The agent does not answer.";
  }
  clearTimeout(timer);
  [isAsking, askedAt] = [false, Date.now()];
  if (parts.length) heardAt = began;
  keepingPlace(() => {
    for (const part of parts) if (byId(part.id)) morph(byId(part.id), part);
    showAge();
  });
}

function tick() {
  keepingPlace(showAge);
  if (!isAsking && Math.abs(Date.now() - askedAt) >= 1000 * byId("top").dataset.every) refresh();
}

// Whatever comes of a click is said beside it. `done` gets a good reply, and returns what to say.
async function act(output, url, options, done) {
  if (output.ariaBusy) return;
  const say = (text, tone) => Object.assign(output, { textContent: text, className: tone });
  output.ariaBusy = "true";
  say("Working...", "neutral");
  try {
    const reply = await fetch(resolve(url), options);
    reply.ok ? say(...(await done(reply))) : say((await reply.text()).trim().slice(0, 1000), "bad");
  } catch {
    say("The agent does not answer.", "bad");
  }
  output.ariaBusy = null;
}

async function download(reply) {
  const link = document.createElement("a");
  link.download = /filename="(.+)"/.exec(reply.headers.get("Content-Disposition"))[1];
  link.href = URL.createObjectURL(await reply.blob());
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
  const lacks = [["No-Data", "It has no data from"], ["Empty", "It shows no torch operation of"]]
    .map(([header, text]) => [reply.headers.get(`X-Rankwatch-${header}`), text])
    .filter(([ranks]) => ranks)
    .map(([ranks, text]) => ` ${text} rank${/\D/.test(ranks) ? "s" : ""} ${ranks}.`);
  return [`Saved as ${link.download}.${lacks.join("")}`, lacks.length ? "warning" : "neutral"];
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (event.target.matches(".dense i")) {
    location.href = `${byId("grid").dataset.url}${/\d+/.exec(event.target.title)[0]}#evidence`;
  } else if (link?.matches(".reload")) {
    event.preventDefault();
    location.reload();
  } else if (link?.matches("#downloads a")) {
    event.preventDefault();
    const options = { headers: { Accept: "text/html" } };
    act(link.parentNode.querySelector("output"), link.getAttribute("href"), options, download);
  }
});

byId("save")?.addEventListener("submit", (event) => {
  event.preventDefault();
  const form = event.target, options = { method: "POST", headers: { "X-Requested-With": "rankwatch" } };
  const saved = async (reply) => {
    listedAt = 0;
    return [`Saved as ${(await reply.json()).id}.`, "neutral"];
  };
  act(form.querySelector("output"), form.getAttribute("action"), options, saved);
});

document.body.classList.add("live");
document.addEventListener("visibilitychange", tick);
addEventListener("pageshow", tick);
setInterval(tick, 500);
