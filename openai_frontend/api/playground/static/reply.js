// One reply of the model: it gathers the chunks, and shows them as they come.

import { CallsView } from "./calls.js";
import { element, updateChildren } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import { Speed } from "./speed.js";
import { TokenView } from "./tokens.js";

export class Reply {
  #text = "";
  #reasoning = "";
  #usage = null;
  #finish = null;
  #isJson;
  #frame = 0;
  #speed = new Speed();
  #tokens = new TokenView();
  #thoughts = element("div");
  #thinking = element(
    "details",
    { className: "reasoning", open: true, hidden: true },
    element("summary", {}, "Reasoning"),
    this.#thoughts,
  );
  #answer = element("div", { className: "markdown" });
  #toggle = element("button");
  #footer = element("footer");
  calls = new CallsView();
  node = element("article", { className: "reply", ariaBusy: "true" });

  constructor(request) {
    this.#isJson = Boolean(request.response_format);
    this.node.append(this.#thinking, this.#answer, this.#tokens.node, this.calls.node, this.#footer);
    this.#toggle.hidden = !request.logprobs;
    this.#toggle.addEventListener("click", () => this.#showTokens(this.#tokens.node.hidden));
    this.#showTokens(Boolean(request.logprobs));
  }

  read(chunks) {
    for (const { choices, usage } of chunks) {
      this.#usage = usage ?? this.#usage;
      for (const { delta, logprobs, finish_reason } of choices) {
        this.#text += delta.content ?? "";
        this.#reasoning += delta.reasoning ?? delta.reasoning_content ?? "";
        this.#finish = finish_reason ?? this.#finish;
        delta.tool_calls?.forEach((call) => this.calls.add(call));
        logprobs?.content.forEach((entry) => this.#tokens.add(entry));
      }
    }
    this.#speed.count(this.#usage?.completion_tokens ?? 0);
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  // `error` is why the reply ended early, if it did.
  end(error) {
    cancelAnimationFrame(this.#frame);
    this.#draw();
    if (error?.name === "AbortError") this.#footer.append(element("b", {}, "Stopped"));
    else if (error) this.#footer.before(element("p", { className: "error", role: "alert" }, error.message));
    else if (this.#finish === "length") this.#footer.append(element("b", {}, "Cut short"));
    this.#footer.append(this.#toggle);
    this.node.ariaBusy = "false";
  }

  // For the history. Calls that were cut short are left out, since nobody should run them.
  get message() {
    return {
      role: "assistant",
      content: this.#text,
      ...(this.#reasoning && { reasoning: this.#reasoning }),
      ...(this.#finish === "tool_calls" && { tool_calls: this.calls.calls }),
    };
  }

  #showTokens(show) {
    this.#tokens.node.hidden = !show;
    this.#answer.hidden = show;
    this.#toggle.textContent = show ? "Show text" : "Show tokens";
  }

  #draw() {
    this.#frame = 0;
    this.#thinking.hidden = !this.#reasoning;
    updateChildren(this.#thoughts, [new Text(this.#reasoning)]);
    const json = this.#isJson && this.#text;
    updateChildren(this.#answer, json ? [element("pre", { className: "json" }, json)] : renderMarkdown(this.#text));
    const counts = this.#usage ? [`${this.#usage.prompt_tokens} in, ${this.#usage.completion_tokens} out`] : [];
    this.#footer.replaceChildren(...[...this.#speed.figures, ...counts].map((text) => element("span", {}, text)));
  }
}
