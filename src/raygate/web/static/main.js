import { keepFresh, refresh } from "./live.js";
import "./log.js";

const TYPING_PAUSE = 200;

/** Applies the filters as they are typed, and keeps them in the address. */
function applyAtOnce(form) {
  let timer;
  const apply = () => {
    const address = new URL(form.action);
    address.search = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
    history.replaceState(null, "", address);
    refresh();
  };
  form.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(apply, TYPING_PAUSE);
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    apply();
  });
}

addEventListener("keydown", (event) => {
  const search = document.querySelector("[aria-keyshortcuts='/']");
  if (event.key === "/" && search && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    search.focus();
  }
});

document.querySelectorAll("form.filters").forEach(applyAtOnce);
keepFresh();
