// How fast a reply came, as this browser saw it.

export class Speed {
  #started = performance.now();
  #first = null;
  #last = null;

  // Call after each read of the network, with the tokens so far.
  count(tokens) {
    if (tokens <= (this.#last?.tokens ?? 0)) return;
    this.#last = { tokens, at: performance.now() };
    this.#first ??= this.#last;
  }

  get figures() {
    const [first, last] = [this.#first, this.#last];
    if (!first) return [];
    const wait = first.at - this.#started;
    const figures = [`First token in ${wait < 1000 ? `${Math.round(wait)} ms` : `${(wait / 1000).toFixed(1)} s`}`];
    // A reply that arrived all at once has no pace.
    if (last.at > first.at) {
      figures.push(`${((1000 * (last.tokens - first.tokens)) / (last.at - first.at)).toFixed(1)} tokens/s`);
    }
    return figures;
  }
}
