// The selects and the search field above a table or a list of entries.

const selectAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const readFacets = element => JSON.parse(element.dataset.facets ?? "[]");

/** Return the text of `element` without its code blocks, with a space between text nodes. */
function readText(element) {
  if (element.nodeType === Node.TEXT_NODE) return element.data;
  return element.matches(".code") ? "" : [...element.childNodes].map(readText).join(" ");
}

function indexItem(element) {
  const facets = readFacets(element);
  const values = [...new Set(facets.flat())];
  const aliases = values.map(value => LOSS_ALIASES.get(value) ?? "");
  const text = [readText(element), element.dataset.keywords ?? "", ...values, ...aliases];
  return {facets, index: buildIndex(text.join(" ; "))};
}

/** Return whether one combination in `facets` fits `selection`. An empty value is a wildcard. */
function matchesSelection(facets, selection) {
  return facets.length === 0 || facets.some(combination =>
    combination.every((value, i) => !value || !selection[i] || value === selection[i]));
}

class Filter {
  isExpanded = false;

  constructor(element) {
    this.element = element;
    this.container = element.parentElement;
    this.controls = selectAll("select, input", element);
    this.headers = selectAll(":scope > table th", this.container);
    this.headerIndex = buildIndex(this.headers.map(readText).join(" ; "));
    this.items = new Map(this.getItemElements().map(item => [item, indexItem(item)]));
    this.expandButton = this.container.querySelector(":scope > .expand");

    element.addEventListener("input", () => this.apply());
    element.querySelector(".clear").addEventListener("click", () => this.setValues({}));
    this.expandButton?.addEventListener("click", () => {
      this.isExpanded = true;
      this.apply();
    });
  }

  /** Return the rows or entries in their current order. */
  getItemElements() {
    return selectAll(":scope > table > tbody > tr, :scope > .entry", this.container);
  }

  getValues() {
    return Object.fromEntries(this.controls.map(control => [control.name, control.value]));
  }

  setValues(values) {
    for (const control of this.controls) {
      control.value = values[control.name] ?? "";
      // A saved value may be missing from a report that was regenerated since.
      if (control.selectedIndex === -1) control.value = "";
    }
    this.apply();
  }

  apply() {
    const values = this.getValues();
    const selection = FACET_NAMES.map(name => values[name] ?? "");
    const items = [...this.items.values()];
    // A term in a column header applies to every row, and an unknown term excludes none.
    const terms = parseQuery(values.query).filter(term => !matchesTerm(this.headerIndex, term));
    const knownTerms = terms.filter(term => items.some(item => matchesTerm(item.index, term)));
    const isActive = this.controls.some(control => control.value.trim());
    const isTruncated = Boolean(this.expandButton) && !isActive && !this.isExpanded;

    let matchCount = 0;
    for (const element of this.getItemElements()) {
      const {facets, index} = this.items.get(element);
      element.hidden =
        !matchesSelection(facets, selection) || !knownTerms.every(term => matchesTerm(index, term));
      if (!element.hidden) matchCount++;
      element.classList.toggle("truncated", isTruncated && matchCount > INITIAL_ROW_COUNT);
    }
    for (const header of this.headers) {
      const hidden = !matchesSelection(readFacets(header), selection);
      for (const row of header.closest("table").rows) row.cells[header.cellIndex].hidden = hidden;
    }

    if (this.expandButton) this.expandButton.hidden = !isTruncated;
    this.element.querySelector(".clear").hidden = !isActive;
    const unknownTerms = terms.filter(term => !knownTerms.includes(term));
    this.element.querySelector("output").value =
      isActive ? this.formatStatus(matchCount, unknownTerms) : "";
  }

  formatStatus(matchCount, unknownTerms) {
    const {noun} = this.element.dataset;
    const sentences = [`Showing ${matchCount} of ${this.items.size} ${noun}.`];
    if (unknownTerms.length > 0) {
      sentences.push(`Ignored “${unknownTerms.join("”, “")}”, which none of the ${noun} contain.`);
    }
    if (matchCount === 0) sentences.push("This combination may not have been run.");
    return sentences.join(" ");
  }
}

const filters = selectAll(".filter").map(element => new Filter(element));
const findFilter = root => filters.find(filter => root.contains(filter.element));
