"use strict";

// Lets a long name in a table wrap after its separators, and not in the middle of a word.
const wrapNames = (root) => {
  for (const name of root.querySelectorAll("td :is(code, .name):not(:has(wbr))")) {
    const parts = name.textContent.split(/(?<=[/,:]|\.(?!\d))/);
    name.replaceChildren(...parts.flatMap((part) => [part, document.createElement("wbr")]));
  }
};

// Sorting for each table, and filtering and paging for the long ones. Only the rows on show are in the document.
for (const box of document.querySelectorAll(".long, .short")) {
  const body = box.querySelector("tbody");
  const headings = [...box.querySelectorAll("th:not(.group)")];
  const search = box.querySelector("input");
  const more = box.querySelector(".more");
  const collator = new Intl.Collator("en", { numeric: true });
  const rows = [...body.rows].map((row) => {
    const parts = [...row.querySelectorAll(".words, [title]")].map((part) => part.title || part.textContent);
    return { row, text: [...parts, row.dataset.keywords].join(" ").toLowerCase() };
  });
  let limit = Number(box.dataset.rows ?? Infinity);

  const draw = () => {
    const words = (search?.value ?? "").toLowerCase().split(/[\s*…]+/);
    const matches = rows.filter(({ text }) => words.every((word) => text.includes(word)));
    const shown = matches.slice(0, limit).map(({ row }) => Object.assign(row, { hidden: false }));
    body.replaceChildren(...shown);
    wrapNames(body);
    if (!more) return;
    box.querySelector("output").textContent = `${shown.length} of ${matches.length} rows`;
    more.hidden = shown.length === matches.length;
  };

  const sortBy = (heading, column) => {
    const isText = heading.classList.contains("words");
    const before = heading.getAttribute("aria-sort");
    const rising = before ? before === "descending" : "rising" in heading.firstChild.dataset;
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", rising ? "ascending" : "descending");
    for (const entry of rows) {
      const cell = entry.row.cells[column];
      entry.key = isText ? cell.textContent : Number(cell.dataset.order);
    }
    const compare = isText ? collator.compare : (a, b) => (a > b) - (a < b);
    // A row with no value comes last either way.
    rows.sort((a, b) => Number.isNaN(a.key) - Number.isNaN(b.key) || (rising ? 1 : -1) * compare(a.key, b.key));
    draw();
  };

  headings.forEach((heading, column) => heading.querySelector("button")?.addEventListener("click", () => sortBy(heading, column)));
  search?.addEventListener("input", draw);
  // After Back, a browser puts the filter's text back without an input event.
  if (search) addEventListener("pageshow", () => setTimeout(draw));
  more?.addEventListener("click", () => {
    limit *= 4;
    draw();
  });
  draw();
}
