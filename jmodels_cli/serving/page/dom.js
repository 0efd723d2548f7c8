// Builds elements. A string only ever becomes a text node, so nothing that is shown can be markup.

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function button(label, onclick, className = "quiet") {
  return element("button", { type: "button", className, onclick }, label);
}

export function copyButton(text) {
  const made = button("Copy", async () => {
    await copy(text);
    made.focus();
    made.textContent = "Copied";
    setTimeout(() => (made.textContent = "Copy"), 1500);
  });
  return made;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page that another machine serves over plain HTTP has no clipboard API.
  const holder = element("textarea", { value: text, className: "unseen" });
  document.body.append(holder);
  holder.select();
  document.execCommand("copy");
  holder.remove();
}
