// The API key: asked for when the server wants one, and kept until this tab closes.

import { byId } from "./dom.js";

const STORED = "openai-frontend/key/1";

export const storedKey = () => sessionStorage.getItem(STORED);

// Resolves to whether the user gave a key.
export function askForKey(reason = "It is kept until you close this tab.") {
  const dialog = byId("key-dialog");
  byId("change-key").hidden = false;
  byId("key-reason").textContent = reason;
  byId("key").value = dialog.returnValue = "";
  if (!dialog.open) dialog.showModal();
  return new Promise((resolve) => {
    const closed = () => {
      if (dialog.returnValue) sessionStorage.setItem(STORED, byId("key").value.trim());
      resolve(Boolean(dialog.returnValue));
    };
    dialog.addEventListener("close", closed, { once: true });
  });
}
