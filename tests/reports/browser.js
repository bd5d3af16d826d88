// Uses each frame's page as a reader would, and leaves what it saw in the body, as JSON.
const all = (root, selector) => [...root.querySelectorAll(selector)];
const shown = (root, selector) => all(root, selector).filter((node) => node.getBoundingClientRect().width);
const rows = (table) => all(table, "tbody tr");
const firstName = (row) => row.querySelector("[title]")?.title ?? row.querySelector("code")?.textContent;

const filter = (page, text) => {
  Object.assign(page.querySelector(".long input"), { value: text }).dispatchEvent(new Event("input"));
  return rows(page.querySelector(".long")).map(firstName);
};

const sort = (table, heading) => {
  all(table, "th button").find((button) => button.textContent === heading).click();
  return rows(table).map(firstName);
};

const opened = async (page, act) => {
  const panel = page.querySelector("dialog");
  panel.close();
  const change = new Promise((done) => new MutationObserver(done).observe(panel, { attributes: true }));
  act();
  await change;
  return panel;
};

// A name's text, as the lines that it is drawn in.
const lines = (name) => {
  const found = new Map();
  const range = name.ownerDocument.createRange();
  for (const node of [...name.childNodes].filter((child) => child.nodeType === Node.TEXT_NODE)) {
    for (let at = 0; at < node.length; at++) {
      range.setStart(node, at);
      range.setEnd(node, at + 1);
      const top = Math.round(range.getBoundingClientRect().top / 8);
      found.set(top, (found.get(top) ?? "") + node.data[at]);
    }
  }
  return [...found.values()];
};

const layout = (root) => ({
  spill: root.scrollWidth - root.clientWidth,
  height: root.scrollHeight,
  cut_commands: shown(root, ".copy pre").filter((box) => box.scrollWidth > box.clientWidth).length,
  names: shown(root, "td :is(code, .name)").map(lines),
  pictures: shown(root, ".pictures svg").map((picture) => picture.getBoundingClientRect().toJSON()),
  picture_text: shown(root, ".pictures text").map((text) => text.getBoundingClientRect().height),
  cut_labels: shown(root, ".pictures text").filter((text) => text.getBBox().x + text.getBBox().width > 301).length,
  chart_right: shown(root, ".chart").map((chart) => chart.getBoundingClientRect().right),
  chart_text: shown(root, ".chart text").map((text) => text.getBoundingClientRect().height),
  chart_labels: shown(root, ".chart .label").map((text) => text.textContent),
});

// The values of each table's first column of numbers, after one click on its heading and after two.
const orders = (page) =>
  all(page, "table").flatMap((table) => {
    const headings = all(table, "th:not(.group)");
    const column = headings.findIndex((heading) => !heading.matches(".words") && heading.querySelector("button"));
    const clicked = () => {
      headings[column].firstChild.click();
      return rows(table).flatMap((row) => row.cells[column].dataset.order ?? []);
    };
    return column < 0 ? [] : [[clicked(), clicked()]];
  });

const special = {
  async trace(page) {
    const table = page.querySelector(".long");
    const impact = all(table, "th").find((heading) => heading.textContent === "impact");
    const seen = { impact_right: impact.getBoundingClientRect().right, first: rows(table).map(firstName) };
    seen.in_order = sort(table, "order");
    sort(table, "impact");
    page.querySelector(".more").click();
    seen.rising = sort(table, "impact");
    seen.by_words = filter(page, "DISTILBERT layer.3/ lin2");
    seen.by_tensor = filter(page, "layer.2/ffn/lin1/MatMul_output_0");
    seen.by_node = filter(page, "Relu");
    seen.by_weight = filter(page, "onnx::MatMul_77");
    // As after Back: the text is there, and no input event has come.
    filter(page, "");
    table.querySelector("input").value = "Relu";
    page.defaultView.dispatchEvent(new Event("pageshow"));
    await new Promise((done) => setTimeout(done, 50));
    seen.after_back = rows(table).map(firstName);
    filter(page, "");
    table.querySelector(".scroll").scrollLeft = 2000;
    seen.name_left = table.querySelector("td.names").getBoundingClientRect().left;

    const spot = shown(page, ".spot[tabindex]")[0];
    spot.focus();
    const enter = new KeyboardEvent("keydown", { key: "Enter", bubbles: true });
    let panel = await opened(page, () => page.activeElement.dispatchEvent(enter));
    seen.by_keyboard = panel.textContent;
    seen.panel = layout(panel);
    panel.scrollTop = 5000;
    seen.close_top = panel.querySelector(".close").getBoundingClientRect().top;

    filter(page, "onerror");
    panel = await opened(page, () => table.querySelector("tbody td").click());
    seen.by_click = panel.querySelector("h2").textContent;
    seen.bars = all(panel, ".chart rect").map((bar) => bar.getAttribute("class"));
    panel.close();
    filter(page, "");

    page.querySelector(".copy button").click();
    return { ...seen, selected: page.getSelection().toString(), images: page.images.length };
  },
  long_lists(page) {
    const text = () => page.querySelector("main").innerText;
    all(page, ".rest, summary").forEach((opener) => opener.click());
    return { opened: text(), spill_when_open: layout(page.documentElement).spill };
  },
  side_by_side: (page) => ({ worst_first: sort(page.querySelector(".long"), "B error") }),
};

onload = async () => {
  const seen = {};
  for (const frame of all(document, "iframe")) {
    const page = frame.contentDocument;
    const found = { ...layout(page.documentElement), text: page.querySelector("main").innerText };
    found.header = page.querySelector("header").innerText;
    found.verdicts_right = shown(page, "header td .bad").map((cell) => cell.getBoundingClientRect().right);
    found.changed = shown(page, "article dd .bad").map((word) => word.textContent);
    found.changed_shapes = shown(page, ".pictures .changed").length;
    found.flag_lines = shown(page, ".flag").map((flag) => flag.getClientRects().length);
    found.after_right = all(page, "th").find((heading) => heading.textContent.startsWith("after /"))?.previousSibling.getBoundingClientRect().right;
    found.masks = shown(page, ".pictures .mask").length;
    Object.assign(found, await special[frame.name]?.(page));
    found.orders = orders(page);
    if (page.querySelector(".long")) found.filtered = ["", "layer.1/", "no such name"].map((text) => filter(page, text));
    seen[`${frame.name} ${frame.width}`] = found;
  }
  document.body.textContent = JSON.stringify(seen);
};
