// The server's API, and the forms that a conversation takes outside the page.

const KEY = "jmodels-key";

export class KeyError extends Error {}

export const hasKey = () => localStorage.getItem(KEY) !== null;
export const setKey = (key) => localStorage.setItem(KEY, key);

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (hasKey()) headers.Authorization = `Bearer ${localStorage.getItem(KEY)}`;
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  if (response.status === 401) throw new KeyError("The server needs its API key.");
  const { error } = await response.json().catch(() => ({}));
  throw new Error(error?.message ?? error ?? `The server answered ${response.status}.`);
}

// Leaves out encoders, and the typed name of a model that is listed without its type too.
export async function chatModels() {
  const { data } = await (await call("v1/models")).json();
  const names = data.filter((card) => card.generates).map((card) => card.id);
  return names.filter((name) => !(name.endsWith(":Q8_0") && names.includes(name.slice(0, -5))));
}

// Yields the chunks of /api/chat for the messages.
export async function* reply(chat, messages, signal) {
  const body = {
    model: chat.model,
    messages: [...systemOf(chat), ...messages.filter(isSaid).map(forOllama)],
    options: { temperature: chat.temperature },
    think: { on: true, off: false }[chat.think],
    return_progress: true,
  };
  const response = await call("api/chat", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const chunk of lines.map((line) => JSON.parse(line))) {
      if (chunk.error) throw new Error(chunk.error);
      yield chunk;
      if (chunk.done) return;
    }
  }
  throw new Error("The connection ended before the answer did.");
}

// Returns what `/save` writes in `jmodels chat`, and what `/load` reads.
export function exported(chat) {
  const messages = [...systemOf(chat), ...chat.messages.filter(isSaid).map(forOpenAI)];
  return JSON.stringify(messages, null, 2) + "\n";
}

const systemOf = (chat) => (chat.system.trim() ? [{ role: "system", content: chat.system }] : []);
const isSaid = (message) => message.role === "user" || message.content || message.thinking;

function forOllama({ role, content, thinking, pictures }) {
  return { role, content, thinking, images: pictures?.map((url) => url.slice(url.indexOf(",") + 1)) };
}

function forOpenAI({ role, content, thinking, pictures }) {
  if (!pictures?.length) return { role, content, reasoning_content: thinking || undefined };
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...parts, { type: "text", text: content }] };
}
