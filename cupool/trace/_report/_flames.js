// Flame graphs: a box for each frame, as wide as the bytes that were allocated in it or in what it called.
// Names from the trace are only ever set as text.
const ROW_PIXELS = 38, NARROWEST_SHARE = 0.002, NARROWEST_WITH_TEXT = 0.04;

function buildTree(stacks, view) {
  const newNode = (frame, parent) => ({ frame, parent, children: new Map(), bytes: 0, blocks: 0, band: null });
  const root = newNode({ name: "All blocks", label: "All blocks", code: "" }, null);
  for (const stack of stacks) {
    const site = stack.own.at(-1);
    const path = [root];
    for (const number of stack[view]) {
      const parent = path.at(-1);
      if (!parent.children.has(number)) parent.children.set(number, newNode(data.flames.frames[number], parent));
      path.push(parent.children.get(number));
    }
    for (const node of path) {
      node.bytes += stack.bytes;
      node.blocks += stack.blocks;
    }
    const siteNode = path[stack[view].lastIndexOf(site) + 1];
    if (siteNode !== root) siteNode.band = data.flames.frames[site].band ?? -1;
  }
  return root;
}

function element(tag, text) {
  const made = document.createElement(tag);
  made.textContent = text;
  return made;
}

function describe(node, total) {
  const blocks = `${node.blocks.toLocaleString("en")} block${node.blocks === 1 ? "" : "s"}`;
  return `${node.frame.name}: ${formatBytes(node.bytes)} (${((100 * node.bytes) / total).toFixed(1)}%) in ${blocks}`;
}

// The focus and its callers take the whole width, and what it called shares the width below it.
function drawFlames(graph, root, focus) {
  const boxes = [];
  let rows = 0;
  function addBox(node, row, left, width) {
    const box = element("button", "");
    const title = element("span", "");
    title.append(element("b", formatBytes(node.bytes)), ` ${node.frame.label}`);
    if (width >= NARROWEST_WITH_TEXT) box.append(title, element("code", node.frame.code));
    box.title = `${describe(node, root.bytes)}\n${node.frame.code}`.trim();
    Object.assign(box.style, { top: `${row * ROW_PIXELS}px`, left: `${100 * left}%`, width: `${100 * width}%` });
    if (node.band !== null) box.style.background = bandColor(node.band) + "99";
    box.addEventListener("click", () => drawFlames(graph, root, node));
    boxes.push(box);
    rows = Math.max(rows, row + 1);
  }
  function addTree(node, row, left) {
    addBox(node, row, left, node.bytes / focus.bytes);
    for (const child of [...node.children.values()].sort((a, b) => b.bytes - a.bytes)) {
      if (child.bytes / focus.bytes < NARROWEST_SHARE) break;
      addTree(child, row + 1, left);
      left += child.bytes / focus.bytes;
    }
  }
  const callers = [];
  for (let node = focus.parent; node; node = node.parent) callers.unshift(node);
  callers.forEach((node, row) => addBox(node, row, 0, 1));
  addTree(focus, callers.length, 0);
  graph.style.height = `${rows * ROW_PIXELS}px`;
  graph.replaceChildren(...boxes);
}

for (const graph of document.querySelectorAll(".flames")) {
  const section = graph.closest("section");
  const libraries = section.querySelector(".libraries input");
  const draw = () => {
    const root = buildTree(data.flames[section.id], libraries.checked ? "all" : "own");
    drawFlames(graph, root, root);
  };
  libraries.addEventListener("change", draw);
  draw();
}
