// The panel of one unit. Its markup is escaped as the page's is; only its histogram is drawn here.
{
  const panel = document.getElementById("panel");
  const FATES = { held: "on the grid", zero: "rounds to zero", outside: "reaches outside the grid" };
  let panels;

  const fill = (node, attributes, children) => {
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.append(...children.flat(3).filter((child) => child !== null));
    return node;
  };
  const html = (name, attributes, ...children) => fill(document.createElement(name), attributes, children);
  const svg = (name, attributes, ...children) =>
    fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);

  const histogram = ({ format, bins }) => {
    const [left, span, floor] = [44, Math.min(innerWidth - 90, 660), 130];
    // Octaves that hold no value are left out, and a gap marks the place.
    let slots = 0;
    const places = bins.map(([low], index) => (slots += index && bins[index - 1][1] !== low ? 1.5 : 1) - 1);
    const width = Math.min(span / slots, 60);
    const most = Math.max(...bins.map((bin) => bin[2]), 1);
    const text = (content, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, content);
    let labelled = -Infinity;
    const columns = bins.map(([low, high, count, share, fate, levels], index) => {
      const x = left + places[index] * width;
      const height = Math.max((count / most) * (floor - 10), 2);
      const ticks = format === null ? 0 : Math.min(levels ?? (fate === "outside" ? 0 : Infinity), Math.ceil(width / 2.5));
      const rule = Array.from({ length: ticks }, (_, tick) => `M${x + ((tick + 0.5) * width) / ticks} ${floor + 5}v11`);
      const roomy = x - labelled >= 54;
      if (roomy) labelled = x;
      const grid = format === null ? "" : `, ${FATES[fate]}${levels === null ? "" : `; levels here: ${levels}`}`;
      return svg(
        "g",
        {},
        svg("title", {}, `${low} to ${high}: ${share} of the values${grid}`),
        svg("rect", { x: x + 0.5, y: floor - height, width: Math.max(width - 1, 0.5), height, class: fate }),
        svg("path", { d: rule.join(""), class: "ticks" }),
        roomy ? [svg("path", { d: `M${x} ${floor + 18}v5`, class: "ticks" }), text(low, x, floor + 35, "middle")] : null,
      );
    });
    const fates = format === null ? [] : [...new Set(bins.map((bin) => bin[4]))];
    const swatch = (fate) => svg("svg", { viewBox: "0 0 20 14" }, svg("rect", { x: 3, y: 1, width: 12, height: 12, class: fate }));
    const stripes = svg(
      "pattern",
      { id: "stripes", width: 4, height: 4, patternUnits: "userSpaceOnUse", patternTransform: "rotate(45)" },
      svg("path", { d: "M0 0h2v4h-2z", class: "alarm" }),
    );
    const picture = svg("svg", { viewBox: `0 0 ${left + span + 26} 172`, class: "chart", role: "img", "aria-label": "Histogram" }, stripes, columns);
    const tallest = bins.find((bin) => bin[2] === most);
    picture.append(svg("path", { d: `M${left - 3} 10V${floor}`, class: "ticks" }));
    picture.append(text(tallest?.[3] ?? "", left - 6, 16, "end"), text("0", left - 6, floor, "end"));
    if (format !== null) picture.append(text("grid", left - 6, floor + 15, "end"));
    const key = html("figcaption", {}, fates.map((fate) => html("span", {}, swatch(fate), FATES[fate])));
    const grid = format === null ? "" : ` The ticks are the levels of ${format}, as set for the first batch.`;
    const remark = html("p", { class: "quiet" }, `Each bar is a power of two wide, and as high as its share of the values.${grid}`);
    return html("figure", {}, key, picture, remark);
  };

  const unpack = (text) => {
    const bytes = Uint8Array.from(atob(text), (char) => char.charCodeAt(0));
    return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json();
  };

  const open = async (key) => {
    panels ??= await unpack(document.getElementById("panels").textContent);
    const content = Object.assign(html("div", {}), { innerHTML: panels[key] });
    for (const data of content.querySelectorAll(".histogram")) data.replaceWith(histogram(JSON.parse(data.textContent)));
    wrapNames(content);
    content.prepend(html("button", { class: "close" }, "Close"));
    panel.replaceChildren(content);
    panel.scrollTop = 0;
    if (panel.open) return;
    panel.showModal();
    // Back closes the panel, and stays on the report. A frame leaves the history to the page around it.
    if (window === top) history.pushState({ isPanel: true }, "");
  };
  addEventListener("popstate", () => panel.close());
  panel.addEventListener("close", () => history.state?.isPanel && history.back());

  document.addEventListener("click", ({ target }) => {
    const source = target.closest("[data-key]") ?? target.closest(".long tr")?.querySelector("[data-key]");
    if (source) open(Number(source.dataset.key));
    else if (target === panel || target.closest(".close")) panel.close();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !event.target.matches(".spot[data-key]")) return;
    event.preventDefault();
    open(Number(event.target.dataset.key));
  });
}
