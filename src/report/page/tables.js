// Sorting, filtering and paging for every table, and what a click in one does.

const collator = new Intl.Collator("en", { numeric: true });

// Brings a table to life, and returns its rows in their first order and a way to filter it.
function enliven(box) {
  const [body, filter, more] = ["tbody", "input", ".more"].map((selector) => box.querySelector(selector));
  const headings = [...box.querySelectorAll("th")];
  const rows = [...body.rows].map((row) => {
    const text = [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase();
    return { row, text, place: row.querySelector(".place")?.textContent };
  });
  const first = rows.map(({ row }) => row);
  let limit = Number(box.dataset.shown);

  function update() {
    const matches = matcher(filter.value);
    const found = rows.filter(({ text, place }) => matches(text, place));
    const page = found.slice(0, limit).map(({ row }) => ((row.hidden = false), row));
    body.replaceChildren(...page);
    more.hidden = page.length === found.length;
    box.querySelector("output").value = page.length < rows.length ? `${page.length} of ${rows.length} rows` : "";
  }

  headings.forEach((heading, column) => {
    heading.onclick = () => {
      const isNumeric = heading.matches(".n");
      const descends = heading.ariaSort ? heading.ariaSort === "ascending" : isNumeric;
      headings.forEach((other) => (other.ariaSort = null));
      heading.ariaSort = descends ? "descending" : "ascending";
      const compare = isNumeric
        ? (a, b) => (a.dataset.v ?? -1) - (b.dataset.v ?? -1)
        : (a, b) => collator.compare(a.textContent, b.textContent);
      rows.sort((a, b) => (descends ? -1 : 1) * compare(a.row.cells[column], b.row.cells[column]));
      update();
    };
  });
  filter.oninput = update;
  more.onclick = () => ((limit *= 5), update());
  update();
  return { rows: first, setFilter: (query) => ((filter.value = query), update()) };
}

const tables = new Map([...document.querySelectorAll(".table")].map((box) => [box.id, enliven(box)]));

addEventListener("click", ({ target }) => {
  if (!target.matches(".place")) return;
  const [query, isLine] = [`"${target.textContent}"`, target.closest("#lines")];
  findInTimeline(query);
  if (isLine) tables.get("causes").setFilter(query);
  $(isLine ? "causes" : "timeline").scrollIntoView({ block: "nearest" });
});

if (data.arguments.length) {
  const { rows } = tables.get("arguments");
  const choose = (number) => {
    rows.forEach((row, at) => row.classList.toggle("chosen", at === number));
    showArgument(number);
  };
  rows.forEach((row, number) => {
    row.tabIndex = 0;
    row.onfocus = () => choose(number);
  });
  // The largest of those in sight says the most about the plan.
  const sizes = data.arguments.slice(0, Number($("arguments").dataset.shown)).map((argument) => argument.bytes);
  choose(sizes.indexOf(Math.max(...sizes)));
}

redrawAll();
requestAnimationFrame(() => (document.body.dataset.ready = ""));
