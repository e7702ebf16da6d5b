"use strict";
document.documentElement.classList.add("scripted");

const collator = new Intl.Collator("en", { numeric: true });

function sortBy(header) {
  const table = header.closest("table");
  const numeric = header.classList.contains("number");
  const order = header.getAttribute("aria-sort");
  const descending = order ? order === "ascending" : numeric;
  for (const other of table.tHead.rows[0].cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");

  function key(row) {
    const cell = row.querySelector(`[data-column="${header.dataset.column}"]`);
    if (numeric) return cell?.dataset.key === undefined ? null : Number(cell.dataset.key);
    return cell?.textContent || null;
  }
  function compare([first], [second]) {
    // Empty cells go last in either direction.
    if (first === null || second === null) return (first === null) - (second === null);
    return (numeric ? first - second : collator.compare(first, second)) * (descending ? -1 : 1);
  }
  function reorder(parent, items, rowOf) {
    for (const [, item] of items.map((item) => [key(rowOf(item)), item]).sort(compare)) parent.append(item);
  }
  reorder(table, [...table.tBodies], (body) => body.rows[0]);
  for (const body of table.tBodies) reorder(body, [...body.rows].slice(1), (row) => row);
}

function toggle(opener) {
  opener.setAttribute("aria-expanded", opener.closest("tbody").classList.toggle("open"));
}

function choose(button) {
  const panels = button.closest(".tabs").querySelectorAll(":scope > .panel");
  [...button.parentElement.children].forEach((other, index) => {
    other.setAttribute("aria-pressed", other === button);
    panels[index].classList.toggle("chosen", other === button);
  });
}

document.addEventListener("click", ({ target }) => {
  const header = target.closest(".sortable th");
  const opener = target.closest("tr")?.querySelector(".opener");
  const choice = target.closest(".choices button");
  if (header) sortBy(header);
  else if (opener) toggle(opener);
  else if (choice) choose(choice);
});
