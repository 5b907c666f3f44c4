// A reply's tokens, coloured by probability, with the alternatives to the one that is pointed at.

import { element } from "./dom.js";

const ARROWS = { ArrowLeft: -1, ArrowRight: 1 };

export class TokenView {
  #entries = new WeakMap();
  #decoder = new TextDecoder(); // Tokens can end in the middle of a character.
  #chosen = null;
  #text = element("div", { className: "tokens", tabIndex: 0, role: "group", ariaLabel: "Tokens" });
  #odds = element(
    "div",
    { className: "odds", ariaLive: "polite" },
    "Green is likely and red is not. Point at a token, or use the arrow keys, to see its alternatives.",
  );
  node = element("div", {}, this.#text, this.#odds);

  constructor() {
    this.#text.addEventListener("pointerover", (event) => this.#choose(event.target));
    this.#text.addEventListener("keydown", ({ key }) => {
      if (!ARROWS[key]) return;
      const neighbour = ARROWS[key] > 0 ? this.#chosen?.nextSibling : this.#chosen?.previousSibling;
      this.#choose(this.#chosen ? neighbour : this.#text.firstChild);
    });
  }

  add(entry) {
    const span = element("span", {}, this.#decoder.decode(Uint8Array.from(entry.bytes), { stream: true }));
    span.style.setProperty("--p", Math.exp(entry.logprob).toFixed(3));
    this.#entries.set(span, entry);
    this.#text.append(span);
  }

  #choose(span) {
    const entry = this.#entries.get(span);
    if (!entry) return;
    this.#chosen?.classList.remove("chosen");
    this.#chosen = span;
    span.classList.add("chosen");
    const others = entry.top_logprobs.filter((other) => other.token !== entry.token);
    this.#odds.replaceChildren(odds(entry, "taken"), ...others.map((other) => odds(other, "")));
  }
}

function odds({ token, logprob }, className) {
  const percent = (100 * Math.exp(logprob)).toFixed(1);
  return element("span", { className }, element("code", {}, JSON.stringify(token)), ` ${percent}%`);
}
