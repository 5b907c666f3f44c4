// The route that serves a model, with a sample request for a model that cannot chat.

export const CHAT = "v1/chat/completions";

export function routeOf({ id: model, task, features }) {
  if (task === "embed") return { path: "v1/embeddings", sample: { model, input: "Hello" } };
  if (task === "rerank") {
    const documents = ["Paris is in France.", "Cats sleep a lot."];
    return { path: "v1/rerank", sample: { model, query: "Where is Paris?", documents } };
  }
  if (features.includes("chat")) return { path: CHAT };
  return { path: "v1/completions", sample: { model, prompt: "Once upon a time" } };
}
