// Not a module, which would run only after the page had been painted in the wrong theme.
try {
  document.documentElement.dataset.theme = JSON.parse(localStorage.getItem("muster.v1.theme")) ?? "system";
} catch {
  // Storage is blocked, so no theme was chosen.
}
