// Building and updating the page. Whatever comes from the daemon goes in as text, never as markup.

export function make(tag, className = "", ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

/** The elements under `root` that have a `data-part`, by that name. */
export function partsOf(root) {
  const parts = [...root.querySelectorAll("[data-part]")].map((part) => [part.dataset.part, part]);
  return { root, ...Object.fromEntries(parts) };
}

/** A new copy of one of index.html's templates, as its parts. */
export function build(template) {
  return partsOf(document.importNode(document.getElementById(template).content.firstElementChild, true));
}

// Asking for the selection lays the page out, which half-way through an update is slow and can scroll it.
let selectionEnds = [];
document.addEventListener("selectionchange", () => {
  const { isCollapsed, anchorNode, focusNode } = getSelection();
  selectionEnds = isCollapsed ? [] : [anchorNode, focusNode];
});

function holdsSelection(element) {
  return selectionEnds.some((end) => element.contains(end));
}

/** Sets an element's text, unless that would clear the user's selection. */
export function write(element, text) {
  if (element.textContent !== text && !holdsSelection(element)) element.textContent = text;
}

/** Shows one child for each item. An item keeps its element, and with it the focus and the selection. */
export function showEach(parent, items, { key, create, update }) {
  const existing = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const wanted = items.map((item) => {
    const child = existing.get(key(item)) ?? create(item);
    existing.delete(key(item));
    child.dataset.key = key(item);
    update(child, item);
    return child;
  });
  for (const child of existing.values()) child.remove();
  if (wanted.every((child, index) => child === parent.children[index])) return;

  // Moving an element takes the focus and the selection from it, so move the others around it.
  const held = wanted.find(holdsSelection) ?? wanted.find((child) => child.contains(document.activeElement));
  if (!held) return parent.append(...wanted);
  held.before(...wanted.slice(0, wanted.indexOf(held)));
  held.after(...wanted.slice(wanted.indexOf(held) + 1));
}

/** Runs `change`. If that hides or removes what had the focus, the nearest thing around it takes the focus. */
export function keepingFocus(change) {
  const outwards = [];
  for (let at = document.activeElement; at; at = at.parentElement?.closest("[tabindex]")) outwards.push(at);
  change();
  const heir = outwards.find((element) => element.checkVisibility());
  if (heir !== outwards[0]) heir?.focus({ preventScroll: true });
}
