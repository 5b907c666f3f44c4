// The server's public API.

import { askForKey, storedKey } from "./key.js";

// Found from this file's address, so that the page works under any prefix.
export const ROOT = new URL("../", import.meta.url);

async function call(path, body, signal) {
  const key = storedKey();
  const response = await fetch(new URL(path, ROOT), {
    method: body ? "POST" : "GET",
    headers: { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  if (response.status === 401 && (await askForKey(key ? "That key was refused." : undefined))) {
    return call(path, body, signal);
  }
  const refusal = await response.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `The server answered ${response.status}.`);
}

export async function listModels() {
  return (await (await call("v1/models")).json()).data;
}

// What the chat template makes of a request, and how many tokens that is.
export async function exactPrompt({ model, messages, tools, reasoning_effort }, signal) {
  const counted = await call("tokenize", { model, messages, tools, reasoning_effort }, signal);
  const { tokens, count } = await counted.json();
  const { prompt } = await (await call("detokenize", { model, tokens }, signal)).json();
  return { prompt, count };
}

// Resolves, once the server accepts the request, to the reply's chunks: a list for each read of the network.
export async function startChat(request, signal) {
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  return readChunks(await call("v1/chat/completions", { ...request, stream: true, stream_options }, signal));
}

async function* readChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply was complete.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    const data = lines.filter((line) => line.startsWith("data: ")).map((line) => line.slice(6));
    const chunks = data.filter((text) => text !== "[DONE]").map((text) => JSON.parse(text));
    yield chunks.filter((chunk) => !chunk.error);
    const failure = chunks.find((chunk) => chunk.error);
    if (failure) throw new Error(failure.error.message);
    if (data.includes("[DONE]")) return;
  }
}
