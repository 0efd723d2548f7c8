// How a message looks, whether it is finished or still arriving.

import { button, copyButton, element } from "./dom.js";
import { render } from "./markdown.js";

export function userView({ content, pictures }) {
  const images = pictures.map((src) => element("img", { src, alt: "An attached picture" }));
  const text = element("div", { className: "text", dir: "auto", hidden: !content }, content);
  return element("article", { className: "user", ariaLabel: "You" }, ...images, text);
}

export class ReplyView {
  #message;
  #summary = element("summary");
  #thought = element("div", { className: "thought", dir: "auto" });
  #thinking = element("details", {}, this.#summary, this.#thought);
  #answer = element("div", { className: "markdown", dir: "auto" });
  #bar = element("progress", { ariaLabel: "Progress" });
  #status = element("span");
  #waiting = element("div", { className: "waiting" }, this.#bar, this.#status);
  #actions = element("div", { className: "actions" });
  #speed = element("span", { className: "hint" });
  #frame = 0;

  constructor(message) {
    this.#message = message;
    this.#actions.append(this.#speed);
    const parts = [this.#waiting, this.#thinking, this.#answer, this.#actions];
    this.root = element("article", { className: "assistant", ariaLabel: "The model", ariaBusy: true }, ...parts);
    this.#draw();
  }

  // Says what the server is doing before the first token. `share` is from 0 to 1, if it is known.
  wait(text, share) {
    this.#status.textContent = text;
    if (share) this.#bar.value = share;
  }

  // Draws at most once a frame, however fast tokens come.
  update() {
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  // Only the last reply gets a `retry`.
  finish(retry) {
    const { content, error } = this.#message;
    this.root.ariaBusy = false;
    this.#draw();
    if (error) this.#actions.before(element("p", { className: "error", role: "alert" }, error));
    if (content) this.#speed.before(copyButton(content));
    if (retry) this.#speed.before(button("Retry", retry));
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    const { content, thinking, rate, remark } = this.#message;
    const isBusy = this.root.ariaBusy === "true";
    this.#waiting.hidden = !isBusy || Boolean(content || thinking);
    this.#thinking.hidden = !thinking;
    this.#summary.textContent = isBusy && !content ? "Thinking…" : "Thinking";
    if (this.#thought.textContent !== thinking) this.#thought.textContent = thinking;
    render(this.#answer, content);
    this.#speed.textContent = [rate && `${rate.toFixed(1)} tokens/s`, remark].filter(Boolean).join(" · ");
  }
}
