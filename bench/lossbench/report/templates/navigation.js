// The contents list, links into collapsed content, and the view state of each history entry.

const detailsElements = selectAll("details");
const menuButton = document.querySelector("nav button");
const contentsLinks = selectAll("nav a");
const findTarget = hash => document.getElementById(decodeURIComponent(hash.slice(1)));

function saveState() {
  history.replaceState({
    filters: filters.map(filter => ({values: filter.getValues(), isExpanded: filter.isExpanded})),
    open: detailsElements.map(details => details.open),
  }, "");
}

function restoreState(state) {
  detailsElements.forEach((details, i) => { details.open = state?.open[i] ?? false; });
  filters.forEach((filter, i) => {
    filter.isExpanded = state?.filters[i]?.isExpanded ?? false;
    filter.setValues(state?.filters[i]?.values ?? {});
  });
}

/** Make `target` visible: open what is collapsed around it, and clear a filter that hides it. */
function revealTarget(target) {
  if (!target) return;
  for (const details of detailsElements) {
    const isSectionBody = details.parentElement === target && details.matches(":only-child");
    if (details.contains(target) || isSectionBody) details.open = true;
  }
  if (target.hidden) findFilter(target.parentElement).setValues({});
}

function highlightCurrentSection() {
  const isScrolledToEnd = scrollY > 0 && scrollY + innerHeight >= document.body.scrollHeight - 1;
  const getTop = link => findTarget(link.hash).getBoundingClientRect().top;
  // The last sections cannot reach the top of the viewport, so there the link target decides.
  const current =
    contentsLinks.find(link => isScrolledToEnd && link.hash === location.hash && getTop(link) >= 0)
    ?? contentsLinks.findLast(link => getTop(link) < 80)
    ?? contentsLinks[0];
  for (const link of contentsLinks) link.ariaCurrent = link === current ? "location" : null;
  menuButton.querySelector("span").textContent = current.textContent;
}

// Content that shrinks near the end of the page would make the browser clamp the scroll position.
for (const type of ["click", "input"]) addEventListener(type, () => {
  document.body.style.minHeight = `${scrollY + innerHeight}px`;
}, {capture: true});

addEventListener("click", event => {
  const opensMenu = menuButton.contains(event.target) && menuButton.ariaExpanded === "false";
  menuButton.ariaExpanded = String(opensMenu);

  const link = event.target.closest("a[href^='#']");
  if (link) {
    const target = findTarget(link.hash);
    revealTarget(target);
    if (link.dataset.selection) {
      const selection = JSON.parse(link.dataset.selection);
      findFilter(target).setValues(
        Object.fromEntries(FACET_NAMES.map((name, i) => [name, selection[i]])));
    }
  }
  // Deferred until after the default action, which toggles a `details` element or adds a history entry.
  setTimeout(saveState);
});
addEventListener("keydown", event => {
  if (event.key === "Escape") menuButton.ariaExpanded = "false";
});
addEventListener("input", saveState);
addEventListener("popstate", event => {
  if (event.state) restoreState(event.state);
  else revealTarget(findTarget(location.hash));
});
for (const type of ["scroll", "hashchange"]) addEventListener(type, highlightCurrentSection);

restoreState(history.state);
if (!history.state) {
  revealTarget(findTarget(location.hash));
  findTarget(location.hash)?.scrollIntoView();
  saveState();
}
highlightCurrentSection();
