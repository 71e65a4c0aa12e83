const table = document.getElementById("layers");
const layers = [...table.tBodies];
const filter = document.getElementById("filter");

function sortBy(heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const key = (layer) => layer.rows[0].cells[heading.cellIndex].dataset.value;
  const compare = (a, b) => {
    if (!a || !b) return !a - !b; // Empty cells come last in both directions.
    return sign * (Number.isNaN(a - b) ? a.localeCompare(b) : a - b);
  };
  table.append(...layers.toSorted((a, b) => compare(key(a), key(b))));
}

function applyFilter() {
  const words = filter.value.toLowerCase().split(/\s+/);
  for (const layer of layers) {
    const [, name, cause] = layer.rows[0].cells;
    const text = `${name.textContent} ${cause.textContent}`.toLowerCase();
    layer.hidden = !words.every((word) => text.includes(word));
  }
  const shown = layers.filter((layer) => !layer.hidden).length;
  const part = shown < layers.length ? `${shown} of ` : "";
  document.getElementById("count").textContent = `${part}${layers.length} layers`;
}

function expand(layer, open = layer.rows[1].hidden) {
  layer.rows[1].hidden = !open;
  layer.rows[0].ariaExpanded = open;
}

for (const button of table.tHead.querySelectorAll("button")) {
  button.onclick = () => sortBy(button.parentNode);
}
for (const layer of layers) {
  layer.rows[0].onclick = () => expand(layer);
  layer.rows[0].onkeydown = (event) => event.key === "Enter" && expand(layer);
}
for (const column of document.querySelectorAll("[data-position]")) {
  column.onclick = () => {
    const layer = document.getElementById(`layer-${column.dataset.position}`);
    filter.value = "";
    applyFilter();
    expand(layer, true);
    layer.scrollIntoView({ block: "center" });
  };
}
filter.oninput = applyFilter;

// A target without float layers may leave no config to offer.
document.getElementById("copy")?.addEventListener("click", (event) => {
  // The clipboard API is closed to local files and to a notebook's frames.
  getSelection().selectAllChildren(document.getElementById("config"));
  event.target.textContent = document.execCommand("copy") ? "Copied" : "Selected";
});
