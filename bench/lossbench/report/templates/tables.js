// Table sorting and layout, the copy buttons and printing.

function sortTable(header) {
  const table = header.closest("table"), [body] = table.tBodies;
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of selectAll("th", table)) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  body.append(...[...body.rows].sort((firstRow, secondRow) => {
    const a = firstRow.cells[header.cellIndex], b = secondRow.cells[header.cellIndex];
    const aIsNumeric = "sortKey" in a.dataset, bIsNumeric = "sortKey" in b.dataset;
    if (aIsNumeric && bIsNumeric) return sign * (a.dataset.sortKey - b.dataset.sortKey);
    return bIsNumeric - aIsNumeric
      || sign * a.textContent.localeCompare(b.textContent, "en", {numeric: true});
  }));
  findFilter(table.parentElement)?.apply();
}

for (const header of selectAll("th")) header.addEventListener("click", () => sortTable(header));

// Only a cell with a very long word, such as a path, may break inside a word.
for (const cell of selectAll("td, th")) {
  cell.classList.toggle("long-word", /[^\s-]{22}/.test(cell.textContent));
}

/** Open every collapsed `details` element, and return a function that closes them again. */
function expandAll() {
  const collapsed = selectAll("details:not([open])");
  for (const details of collapsed) details.open = true;
  return () => { for (const details of collapsed) details.open = false; };
}

/**
 * Stack the rows of each table that is wider than its container.
 *
 * Measuring temporarily changes the page's height, which moves the scroll position. It therefore
 * runs only on load and when the width changes, and never when a `details` element is toggled or a
 * phone's address bar changes the height.
 */
function layOutTables() {
  const containers = selectAll(".table"), isPhone = matchMedia("(max-width: 44rem)").matches;
  const truncatedRows = selectAll(".truncated");

  const restoreCollapsed = expandAll();
  for (const row of truncatedRows) row.classList.remove("truncated");
  for (const container of containers) container.classList.remove("stacked");
  const tooWide = containers.filter(container =>
    container.querySelector("table").offsetWidth > container.offsetWidth
    || (isPhone && container.querySelector("th:nth-child(4)") && !container.closest(".overview")));
  for (const container of tooWide) container.classList.add("stacked");
  for (const row of truncatedRows) row.classList.add("truncated");
  restoreCollapsed();
}

let layoutWidth = document.documentElement.clientWidth;
layOutTables();

// The first element in the viewport. It is recorded in advance, because the page has already
// reflowed when a resize event arrives.
let scrollAnchor = null;
addEventListener("scrollend", () => {
  if (document.documentElement.clientWidth !== layoutWidth) return;
  const getTop = element => element.getBoundingClientRect().top;
  const element = selectAll("main :is(h1, h2, h3, p, li, tr, summary, figure, .filter)")
    .find(element => element.checkVisibility() && getTop(element) >= 0);
  scrollAnchor = element && scrollY > 0 ? {element, top: getTop(element)} : null;
});

addEventListener("resize", () => {
  if (document.documentElement.clientWidth === layoutWidth) return;
  layoutWidth = document.documentElement.clientWidth;
  document.body.style.minHeight = "";
  layOutTables();
  if (scrollAnchor?.element.checkVisibility()) {
    scrollBy(0, scrollAnchor.element.getBoundingClientRect().top - scrollAnchor.top);
  }
});

addEventListener("beforeprint", () => addEventListener("afterprint", expandAll(), {once: true}));

for (const button of selectAll(".code button")) button.addEventListener("click", async () => {
  const code = button.parentElement.querySelector("code");
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {  // The Clipboard API is unavailable over plain HTTP.
    getSelection().selectAllChildren(code);
    button.textContent = "Selected";
  }
  setTimeout(() => { button.textContent = "Copy"; }, 2000);
});
