// The radix tree, left to right. Nodes keep their elements from feed to feed, so changes glide.

import { $, count, element, plural, setShare, setText } from "./dom.js";

const ROW = 31;
const NODE_HEIGHT = 24;
const MIN_WIDTH = 62;
const MAX_WIDTH_PER_ROOT_TOKEN = 26; // a node's width goes with the square root of its tokens
const LINK = 26;
const MARGIN = 5;
const LEAVING_MS = 1500;

const tree = $("#tree");
const links = $("#tree svg");
const shown = new Map(); // by id: { box, link, serial, node, parent, order }
let serials = 0;
let latest = null;
let pointedAt = null;

/** Gives a node's branches in a steady order, and a stand-in for those that the feed left out. */
function childrenOf(node) {
  const serial = (child) => shown.get(child.id)?.serial ?? Infinity;
  const children = node.children.toSorted((a, b) => serial(a) - serial(b) || 0);
  if (!node.hidden_children) return children;
  return [...children, { id: `${node.id}+`, more: node.hidden_children, tokens: 0, children: [] }];
}

/** Returns the nodes in reading order. Each leaf has a row, and a parent is amid its children. */
function layOut(root) {
  const places = [];
  let rows = 0;
  function visit(node, parent) {
    const depth = parent ? parent.depth + 1 : 0;
    const place = { node, parent, depth, size: Math.sqrt(node.tokens) };
    place.sizeBefore = parent ? parent.sizeBefore + parent.size : 0;
    places.push(place);
    const children = childrenOf(node).map((child) => visit(child, place));
    place.y = children.length ? (children[0].y + children.at(-1).y) / 2 : MARGIN + ROW * rows++;
    return place;
  }
  visit(root, null);

  const fixed = (place) => 2 * MARGIN + place.depth * (LINK + MIN_WIDTH);
  const room = tree.parentElement.clientWidth;
  const fits = places.map((each) => (room - fixed(each)) / (each.sizeBefore + each.size || 1));
  const scale = Math.max(0, Math.min(MAX_WIDTH_PER_ROOT_TOKEN, ...fits));
  for (const place of places) {
    place.x = place.parent ? place.parent.x + place.parent.width + LINK : MARGIN;
    place.width = place.parent ? MIN_WIDTH + scale * place.size : 0;
  }
  tree.style.height = `${2 * MARGIN + ROW * (rows - 1) + NODE_HEIGHT}px`;
  tree.style.minWidth = `${Math.max(...places.map(fixed))}px`;
  return places.slice(1);
}

function describe(node) {
  if (node.more) return `${count(node.more)} more, less used, not drawn.`;
  const holders = node.holders.map(({ id, tokens }) =>
    tokens < node.tokens ? `${id} (the first ${count(tokens)})` : id,
  );
  if (node.num_holders > holders.length) holders.push(`${node.num_holders - holders.length} more`);
  const use = `${plural(node.requests, "recent request")}, ${count(node.running)} in flight`;
  const where = holders.length ? `Held by ${holders.join(", ")}.` : "Being computed.";
  return `${plural(node.tokens, "token")}; ${use}. ${where}`;
}

function add(id) {
  const box = element("div.node", element("b"), element("span"));
  box.append(element("i.prefill"), element("i.decode"));
  Object.assign(box, { role: "treeitem", tabIndex: -1 });
  const entry = { box, link: element("path"), serial: serials++ };
  for (const type of ["pointerenter", "focus"]) box.addEventListener(type, () => point(id));
  for (const type of ["pointerleave", "blur"]) box.addEventListener(type, () => point(null));
  tree.append(box);
  links.append(entry.link);
  shown.set(id, entry);
  return entry;
}

function place({ node, parent, depth, x, y, width }, order) {
  const entry = Object.assign(shown.get(node.id) ?? add(node.id), { node, parent, order });
  const [tokens, uses, ...stripes] = entry.box.children;
  Object.assign(entry.box.style, { left: `${x}px`, top: `${y}px`, width: `${width}px` });
  Object.assign(entry.box, { ariaLabel: describe(node), ariaLevel: depth });
  entry.box.classList.toggle("more", Boolean(node.more));
  entry.box.classList.toggle("in-use", node.running > 0);
  setText(tokens, node.more ? `+${count(node.more)}` : count(node.tokens));
  setText(uses, node.requests > 1 ? `×${count(node.requests)}` : "");
  for (const stripe of stripes) {
    const holders = (node.holders ?? []).filter(({ role }) => role === stripe.className);
    setShare(stripe, Math.max(0, ...holders.map((holder) => holder.tokens)) / node.tokens);
  }
  const [fromX, fromY, toY] = [x - LINK, parent.y + NODE_HEIGHT / 2, y + NODE_HEIGHT / 2];
  const bend = x - LINK / 2;
  entry.link.setAttribute("d", `M${fromX} ${fromY}C${bend} ${fromY} ${bend} ${toY} ${x} ${toY}`);
  entry.link.setAttribute("stroke-width", Math.min(4, 1 + Math.log2(node.requests ?? 1) / 2));
}

/** A node can also leave the picture by losing its row, or by merging with its parent. */
function wasEvicted({ node, parent }, present) {
  if (node.more) return false;
  const now = present.get(parent.node.id);
  if (!now) return wasEvicted(parent, present);
  return !now.hidden_children && now.tokens < parent.node.tokens + node.tokens;
}

function remove(id, present) {
  const entry = shown.get(id);
  shown.delete(id);
  entry.link.remove();
  entry.box.classList.add("leaving");
  entry.box.classList.toggle("evicted", wasEvicted(entry, present));
  entry.box.role = null;
  setTimeout(() => entry.box.remove(), LEAVING_MS);
}

function point(id) {
  pointedAt = id;
  const overview = shown.size
    ? "Each bar is a run of cached tokens, and × counts the recent requests that shared it. " +
      "Point at one for its holders."
    : "Nothing is cached yet. A prompt appears here once it fills a page.";
  setText($("#tree-note"), shown.has(id) ? describe(shown.get(id).node) : overview);
}

const inOrder = () => [...shown.values()].sort((a, b) => a.order - b.order);

/** The tree is one stop for Tab, and the arrows move inside it. */
function makeTabStop(entry) {
  for (const { box } of shown.values()) box.tabIndex = box === entry?.box ? 0 : -1;
}

tree.addEventListener("keydown", (event) => {
  const entries = inOrder();
  const from = entries.find(({ box }) => box === event.target);
  if (!from) return;
  const moves = {
    ArrowDown: entries[from.order + 1],
    ArrowUp: entries[from.order - 1],
    ArrowLeft: shown.get(from.parent.node.id),
    ArrowRight: entries.find(({ parent }) => parent.node === from.node),
    Home: entries[0],
    End: entries.at(-1),
  };
  if (!(event.key in moves)) return;
  event.preventDefault();
  makeTabStop(moves[event.key] ?? from);
  moves[event.key]?.box.focus();
});

export function drawTree(feed) {
  latest = feed;
  const places = layOut(feed.tree);
  const present = new Map([feed.tree, ...places.map(({ node }) => node)].map((n) => [n.id, n]));
  const hadFocus = tree.contains(document.activeElement);
  for (const id of [...shown.keys()].filter((each) => !present.has(each))) remove(id, present);
  places.forEach(place);
  const entries = inOrder();
  const stop = entries.find(({ box }) => box.tabIndex === 0) ?? entries[0];
  makeTabStop(stop);
  if (hadFocus && !entries.some(({ box }) => box === document.activeElement)) stop?.box.focus();
  point(pointedAt);
}

addEventListener("resize", () => latest && drawTree(latest));
