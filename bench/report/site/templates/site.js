// Sorts a table by a column. Missing values stay last in both directions.
for (const table of document.querySelectorAll("table.sortable")) {
  const headings = [...table.tHead.lastElementChild.cells];
  const body = table.tBodies[0];
  headings.forEach((heading, column) => {
    const button = document.createElement("button");
    button.append(...heading.childNodes);
    heading.append(button);
    const isName = heading.classList.contains("name");
    const firstOrder = heading.classList.contains("stub") || button.textContent.includes("↓") ? "ascending" : "descending";
    const key = (row) => (isName ? row.cells[column].textContent : row.cells[column].dataset.value);
    button.addEventListener("click", () => {
      const now = heading.getAttribute("aria-sort");
      const order = now ? (now === "ascending" ? "descending" : "ascending") : firstOrder;
      headings.forEach((each) => each.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", order);
      const compare = (a, b) => {
        if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
        return (isName ? a.localeCompare(b) : a - b) * (order === "ascending" ? 1 : -1);
      };
      body.append(...[...body.rows].sort((a, b) => compare(key(a), key(b))));
    });
  });
}
