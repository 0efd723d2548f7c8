// The chat page: the open conversation, the list of the others, and the controls.

import * as api from "./api.js";
import { button, element } from "./dom.js";
import { ReplyView, userView } from "./messages.js";
import * as storage from "./storage.js";

const SAVE_MILLISECONDS = 1000; // A reply is saved this often as it arrives.
const PICTURE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const ui = new Proxy({}, { get: (_, id) => document.getElementById(id) });
const otherTabs = new BroadcastChannel("jmodels");

let chat; // The open conversation.
let models = [];
let pictures = []; // These go with the next message, as data URLs.
let running = null; // It aborts the reply that is arriving.
let followsEnd = true;

// Conversations

function blankChat() {
  const id = `${Date.now().toString(36)}${Math.random().toString(36).slice(2, 8)}`;
  const { model = localStorage.getItem("jmodels-model"), system = "", temperature, think = "" } = chat ?? {};
  return { id, model, system, temperature, think, messages: [] };
}

function open(chosen) {
  running?.abort();
  chat = chosen;
  history.replaceState(null, "", chat.messages.length ? `#${chat.id}` : location.pathname);
  ui.system.value = chat.system;
  ui.temperature.value = chat.temperature ?? "";
  ui.think.value = chat.think;
  showSidebar(false);
  showModels();
  showMessages();
  guarded(showChats);
}

async function save(saved) {
  if (!saved.messages.length || saved.isRemoved) return;
  saved.updated = Date.now();
  await storage.saveChat(saved);
  otherTabs.postMessage(saved.id);
}

function titleOf({ messages }) {
  return messages[0].content.trim().slice(0, 80) || "A picture";
}

async function showChats() {
  const chats = (await storage.allChats()).sort((a, b) => b.updated - a.updated);
  const rows = chats.map((each) => {
    const isOpen = each.id === chat.id;
    const choose = async () => {
      if (isOpen) showSidebar(false);
      else open((await storage.findChat(each.id)) ?? blankChat());
      ui.prompt.focus();
    };
    const title = button(titleOf(each), choose, "quiet title");
    const remove = button("×", () => guarded(() => removeChat(each)), "quiet remove");
    title.ariaCurrent = isOpen ? "true" : null;
    remove.ariaLabel = `Delete ${titleOf(each)}`;
    return element("li", {}, title, remove);
  });
  ui.chats.replaceChildren(...rows);
}

async function removeChat(removed) {
  if (!confirm(`Delete “${titleOf(removed)}”?`)) return;
  if (removed.id === chat.id) {
    chat.isRemoved = true; // A reply that is still arriving must not save it again.
    open(blankChat());
  }
  await storage.removeChat(removed.id);
  otherTabs.postMessage(removed.id);
  await showChats();
  ui.new.focus();
}

// Without this, two tabs on one conversation would write over each other's turns.
async function followOtherTab(id) {
  if (id !== chat.id || running) return showChats();
  open((await storage.findChat(id)) ?? blankChat());
}

function exportChat() {
  const href = URL.createObjectURL(new Blob([api.exported(chat)], { type: "application/json" }));
  const name = titleOf(chat).replace(/[^\p{L}\p{N}]+/gu, "-").replace(/^-|-$/g, "") || "chat";
  element("a", { href, download: `${name}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// Messages

function showMessages() {
  const views = chat.messages.map((message) => {
    if (message.role === "user") return userView(message);
    const view = new ReplyView(message);
    view.finish(message === chat.messages.at(-1) && retry);
    return view.root;
  });
  ui.messages.replaceChildren(...views);
  ui.welcome.hidden = views.length > 0;
  ui.export.disabled = views.length === 0;
  followsEnd = true;
}

function send() {
  const content = ui.prompt.value;
  if (running || !(content.trim() || pictures.length)) return;
  if (!ui.temperature.validity.valid) return notify("The temperature must be from 0 to 2.");
  if (!chat.model) return guarded(loadModels);
  chat.messages.push({ role: "user", content, pictures });
  setDraft("", []);
  answer();
}

function retry() {
  if (running) return;
  const earlier = chat.messages.pop();
  answer(earlier);
  ui.prompt.focus();
}

async function answer(earlier) {
  const own = chat; // The user may open another meanwhile.
  const message = { role: "assistant", content: "", thinking: "" };
  const view = new ReplyView(message);
  const controller = (running = new AbortController());
  notify("");
  showMessages();
  showRunning();
  history.replaceState(null, "", `#${own.id}`);
  own.messages.push(message);
  ui.messages.append(view.root);
  view.wait(`Waiting for ${own.model}…`);
  if (!earlier) guarded(() => save(own).then(showChats));
  try {
    await receive(own, message, view, controller.signal);
  } catch (error) {
    if (controller.signal.aborted) message.remark = "stopped";
    else message.error = explained(error);
  }
  running = null;
  showRunning();
  const isEmpty = !(message.content || message.thinking);
  if (isEmpty && message.error && !earlier && own === chat && !ui.prompt.value && !pictures.length) {
    return takeBack(message.error);
  }
  if (isEmpty && earlier?.content) {
    own.messages.splice(-1, 1, earlier); // A retry that gave nothing loses nothing.
    notify(message.error ?? "");
    if (own === chat) showMessages();
  } else {
    view.finish(retry);
    ui.announcer.textContent = message.content;
  }
  await guarded(() => save(own));
}

// A message that was refused goes back to the composer, since it could spoil every later one.
async function takeBack(reason) {
  const [refused] = chat.messages.splice(-2);
  setDraft(refused.content, refused.pictures);
  notify(reason);
  showMessages();
  await guarded(() => (chat.messages.length ? save(chat) : storage.removeChat(chat.id)).then(showChats));
}

async function receive(own, message, view, signal) {
  let firstTime;
  let pieces = 0;
  let savedTime = performance.now();
  for await (const chunk of api.reply(own, own.messages.slice(0, -1), signal)) {
    const now = performance.now();
    if (chunk.prompt_progress) {
      const { processed, total } = chunk.prompt_progress;
      view.wait(`Reading the prompt: ${processed.toLocaleString()} of ${total.toLocaleString()} tokens`, processed / total);
    } else if (chunk.done) {
      message.rate = chunk.eval_count > 1 ? (chunk.eval_count / chunk.eval_duration) * 1e9 : undefined;
      message.remark = ending(chunk);
    } else {
      message.content += chunk.message.content;
      message.thinking += chunk.message.thinking ?? "";
      firstTime ??= now;
      // Until the server says, a piece counts as a token.
      if (now - firstTime > 500) message.rate = (pieces / (now - firstTime)) * 1000;
      pieces++;
    }
    view.update();
    if (pieces && now - savedTime > SAVE_MILLISECONDS) {
      savedTime = now;
      guarded(() => save(own));
    }
  }
}

function ending({ eval_count: count, done_reason: reason, dropped_turns: dropped }) {
  const remarks = [`${count.toLocaleString()} ${count === 1 ? "token" : "tokens"}`];
  if (reason === "length") remarks.push("cut off at the limit");
  if (dropped) remarks.push(`the context is full, so the model did not see the oldest ${dropped > 1 ? `${dropped} turns` : "turn"}`);
  return remarks.join(" · ");
}

// The composer

function setDraft(text, attached) {
  ui.prompt.value = text;
  pictures = attached;
  const previews = pictures.map((src, index) => {
    const remove = button("×", () => setDraft(ui.prompt.value, pictures.toSpliced(index, 1)), "");
    remove.ariaLabel = "Remove the picture";
    return element("div", {}, element("img", { src, alt: "A picture to send" }), remove);
  });
  ui.attachments.replaceChildren(...previews);
  fitPrompt();
}

function fitPrompt() {
  ui.prompt.style.height = "auto";
  ui.prompt.style.height = `${ui.prompt.scrollHeight}px`;
}

// The file goes as it is, since the server's decoding gives the same pixels to every client.
async function attach(files) {
  for (const file of files) {
    if (!PICTURE_TYPES.includes(file.type)) throw new Error(`${file.name} is not a PNG, JPEG, WebP or GIF picture.`);
    const url = await new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = () => reject(reader.error);
      reader.readAsDataURL(file);
    });
    setDraft(ui.prompt.value, [...pictures, url]);
  }
}

// The rest of the page

async function loadModels() {
  models = await api.chatModels();
  showModels();
}

function showModels() {
  // A conversation keeps its model even if that has gone, so that none answers in its place unseen.
  if (!chat.messages.length && models.length && !models.includes(chat.model)) chat.model = models[0];
  const names = [...new Set([...models, chat.model])].filter(Boolean);
  if (names.join("\n") !== [...ui.model.options].map((option) => option.value).join("\n")) {
    ui.model.replaceChildren(...names.map((name) => new Option(labelOf(name, names), name)));
  }
  ui.model.value = chat.model;
  ui["welcome-hint"].textContent = models.length
    ? "The model runs on this server's CPU."
    : "There are no models yet. Run “jmodels pull HuggingFaceTB/SmolLM2-135M-Instruct” to get a small one.";
}

// On a phone, an owner's name would leave no room for the model's.
function labelOf(name, names) {
  const short = (each) => each.slice(each.lastIndexOf("/") + 1);
  return names.some((other) => other !== name && short(other) === short(name)) ? name : short(name);
}

function showRunning() {
  const hadFocus = [ui.send, ui.stop].includes(document.activeElement);
  ui.send.hidden = Boolean(running);
  ui.stop.hidden = !running;
  if (hadFocus) (running ? ui.stop : ui.prompt).focus();
}

function showSidebar(shows) {
  document.body.classList.toggle("shows-sidebar", shows);
  ui.menu.ariaExpanded = shows;
}

function notify(text) {
  ui.notice.textContent = text;
  ui.notice.hidden = !text;
}

function explained(error) {
  if (error instanceof api.KeyError) askForKey();
  return error instanceof TypeError ? "The server cannot be reached." : error.message;
}

async function guarded(act) {
  try {
    await act();
  } catch (error) {
    notify(explained(error));
  }
}

function askForKey() {
  ui["key-hint"].textContent = api.hasKey() ? "That key was not accepted." : "It is the server's --api-key. This browser will keep it.";
  if (!ui["key-dialog"].open) ui["key-dialog"].showModal();
}

function changeSettings() {
  chat.model = ui.model.value;
  chat.system = ui.system.value;
  chat.temperature = ui.temperature.value ? ui.temperature.valueAsNumber : undefined;
  chat.think = ui.think.value;
  localStorage.setItem("jmodels-model", chat.model);
  guarded(() => save(chat));
}

function startNew() {
  open(blankChat());
  ui.prompt.focus();
}

for (const control of [ui.model, ui.system, ui.temperature, ui.think]) control.oninput = changeSettings;
ui.new.onclick = startNew;
ui.export.onclick = exportChat;
ui.stop.onclick = () => running?.abort();
ui.attach.onclick = () => ui.files.click();
ui.files.onchange = () => guarded(() => attach([...ui.files.files])).then(() => (ui.files.value = ""));
ui.prompt.oninput = fitPrompt;
ui.menu.onclick = () => {
  showSidebar(true);
  ui.new.focus();
};
ui["close-sidebar"].onclick = () => {
  showSidebar(false);
  ui.menu.focus();
};
ui["settings-toggle"].onclick = () => {
  ui.settings.hidden = !ui.settings.hidden;
  ui["settings-toggle"].ariaExpanded = !ui.settings.hidden;
};
ui.composer.onsubmit = (event) => {
  event.preventDefault();
  send();
};
ui.prompt.onkeydown = (event) => {
  // With an input method, Enter ends a word.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  send();
};
ui["key-form"].onsubmit = (event) => {
  event.preventDefault();
  api.setKey(ui.key.value.trim());
  ui.key.value = "";
  ui["key-dialog"].close();
  notify("");
  guarded(loadModels);
};
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
  if ((event.ctrlKey || event.metaKey) && event.shiftKey && event.key.toLowerCase() === "o") {
    event.preventDefault();
    startNew();
  }
};
document.onpaste = (event) => {
  // Text that is copied from an office program comes with a picture of itself.
  if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/rtf")) return;
  event.preventDefault();
  guarded(() => attach([...event.clipboardData.files]));
};
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  guarded(() => attach([...event.dataTransfer.files]));
};
otherTabs.onmessage = (event) => guarded(() => followOtherTab(event.data));
window.onfocus = () => loadModels().catch(() => {}); // The next message will show any failure.

// The view follows a growing reply, until the user scrolls up.
let lastTop = 0;
ui.scroller.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = ui.scroller;
  if (scrollHeight - scrollTop - clientHeight < 8) followsEnd = true;
  else if (scrollTop < lastTop) followsEnd = false;
  lastTop = scrollTop;
};
const follower = new ResizeObserver(() => {
  if (followsEnd) ui.scroller.scrollTop = ui.scroller.scrollHeight;
});
follower.observe(ui.messages);
follower.observe(ui.scroller);

open((await storage.findChat(location.hash.slice(1)).catch(() => null)) ?? blankChat());
await guarded(loadModels);
