// Polls the page and replaces its [data-live] elements. Every page also works without JavaScript.
let isLive = true;

async function refreshLiveElements() {
  const response = await fetch(location.href, { headers: { "Carpool-Live": "1" } });
  if (!response.ok) throw new Error(response.statusText);
  const newDocument = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const element of document.querySelectorAll("[data-live]")) {
    const newElement = newDocument.getElementById(element.id);
    if (!newElement || newElement.isEqualNode(element)) continue;
    const focusedHref = element.contains(document.activeElement) && document.activeElement.href;
    element.replaceWith(newElement);
    if (focusedHref) [...newElement.querySelectorAll("a")].find((link) => link.href === focusedHref)?.focus();
  }
  isLive = newDocument.scripts.length > 0;
}

while (isLive) {
  await new Promise((resolve) => setTimeout(resolve, 1500));
  if (document.hidden) continue;
  document.getElementById("stale").hidden = await refreshLiveElements().then(() => true, () => false);
}
