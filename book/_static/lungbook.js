// A click or Enter toggles a figure's zoom.
function toggleFigure(event) {
  event.target.closest?.(".lungbook-figure, article figure")?.classList.toggle("enlarged");
}
document.addEventListener("click", toggleFigure);
document.addEventListener("keydown", (event) => event.key === "Enter" && toggleFigure(event));

// On file:// URLs a browser ignores `download` and displays the raw JSON. Instead, load a script
// that passes the notebook to lungbookSave.
document.addEventListener("click", (event) => {
  const link = event.target.closest?.('a[href*="_sources/"][href$=".ipynb"]');
  if (!link) return;
  event.preventDefault();
  const script = document.createElement("script");
  script.src = link.href.replace(/\.ipynb$/, ".js");
  document.head.append(script);
});

function lungbookSave(name, text) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "application/x-ipynb+json" }));
  link.download = name;
  link.click();
}
