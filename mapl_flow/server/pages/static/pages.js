// Every page works without this file. It adds the theme switch, keys, local times and live curves.
"use strict";

const POLL_MS = 2000;
const SETTLE_MS = 800;
const root = document.documentElement;

// A browser that blocks storage throws on any use of it.
function storedTheme(theme) {
  try {
    if (theme) localStorage.setItem("mapl-flow-theme", theme);
    return localStorage.getItem("mapl-flow-theme");
  } catch {
    return null;
  }
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
  storedTheme(root.dataset.theme);
}

function showLocalTimes(within) {
  for (const time of within.querySelectorAll("time")) {
    const moment = new Date(time.dateTime);
    const year = moment.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
    const form = { year, month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
    time.textContent = moment.toLocaleString(undefined, form);
    time.title = time.dateTime;
  }
}

function pressKey(event) {
  const isTyping = event.target.closest?.("input, textarea, select");
  if (isTyping || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  const control = [...document.querySelectorAll("[data-key]")].find(
    (one) => one.dataset.key.toLowerCase() === event.key.toLowerCase(),
  );
  if (!control) return;
  event.preventDefault();
  if (control.matches("input")) control.focus();
  else control.click();
}

// A second press before the next page has come would label a pair unseen, or pay for a replay twice.
function sendOnce(event) {
  const form = event.target;
  if (form.method !== "post") return;
  if (form.ariaBusy || event.submitter?.hasAttribute("data-settle")) return event.preventDefault();
  form.ariaBusy = "true";
  if (form.dataset.busy) form.querySelector("[role=status]").textContent = form.dataset.busy;
}

// A press that comes as soon as the page was meant for the page before it.
function settle() {
  for (const button of document.querySelectorAll("[data-settle]")) {
    button.ariaDisabled = "true";
    setTimeout(() => {
      button.ariaDisabled = null;
      button.removeAttribute("data-settle");
    }, SETTLE_MS);
  }
}

function freeForms() {
  for (const form of document.querySelectorAll("form[aria-busy]")) {
    form.ariaBusy = null;
    form.querySelector("[role=status]")?.replaceChildren();
  }
}

async function refresh(region) {
  const response = await fetch(location.href);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("live");
  if (!fresh) return;
  showLocalTimes(fresh);
  if (fresh.isEqualNode(region)) return;
  const focused = region.contains(document.activeElement) && document.activeElement.href;
  region.replaceWith(fresh);
  [...fresh.querySelectorAll("a")].find((link) => link.href === focused)?.focus({ preventScroll: true });
}

async function poll() {
  for (let region; (region = document.querySelector("#live[data-poll]")); ) {
    await new Promise((wake) => setTimeout(wake, POLL_MS));
    // The server may be restarting. The next round tries again.
    if (!document.hidden) await refresh(region).catch(() => {});
  }
}

// Before the first paint, so that a dark page does not flash white.
if (storedTheme()) root.dataset.theme = storedTheme();

addEventListener("keydown", pressKey);
addEventListener("submit", sendOnce);
addEventListener("pageshow", (event) => event.persisted && freeForms());
// The person has stopped the load.
window.navigation?.addEventListener("navigateerror", freeForms);
addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme").addEventListener("click", switchTheme);
  showLocalTimes(document);
  settle();
  poll();
});
