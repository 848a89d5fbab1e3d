// Draws the page of `spillway html` from the data that page_data.py has gathered.

const { places, stacks, views } = JSON.parse(document.getElementById("data").textContent);
const COLOURS = { live: "#0072b2", reserved: "#8a94a0", spilled: "#d55e00", tensors: "#009e73", free: "#f5d9a8", match: "#e78ae7", muted: "#e4e7eb" };
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const MOST_STREAMS = 20;
const PIXELS_FOR_A_LETTER = 7.5;

const [chooser, search, libraries, period] = ["view", "search", "libraries", "period"].map((id) => document.getElementById(id));

const powerFor = (bytes) => Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 6);
const greatest = (numbers) => numbers.reduce((most, each) => Math.max(most, each), 0);

// It rounds as the findings do, which come with their figures written.
const TENTHS = new Intl.NumberFormat("en", { minimumFractionDigits: 1, maximumFractionDigits: 1, roundingMode: "halfEven", useGrouping: false });

function size(bytes) {
  const power = powerFor(bytes);
  return `${power ? TENTHS.format(bytes / 1024 ** power) : bytes} ${UNITS[power]}`;
}

// Plotly takes some tags in its labels for markup.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const wrapped = (text) => (text.match(/.{1,90}(\s|$)|.{1,90}/gu) ?? []).map(plain).join("<br>");

function paragraph(text) {
  return Object.assign(document.createElement("p"), { textContent: text });
}

// A section with no traces is left out.
function draw(id, hint = "", traces = [], layout = {}) {
  const chart = document.getElementById(id);
  Plotly.purge(chart);
  chart.parentElement.hidden = !traces.length;
  chart.previousElementSibling.textContent = hint;
  if (!traces.length) return;
  chart.style.height = `${layout.height}px`;
  const common = {
    font: { family: "system-ui, sans-serif", size: 12 },
    margin: { l: 60, r: 10, t: 28, b: 40 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hoverlabel: { align: "left" },
  };
  const options = { responsive: true, displaylogo: false, showSendToCloud: false };
  Plotly.newPlot(chart, traces, { ...common, ...layout }, options);
}

function drawTimeline(view) {
  const timelines = view.timelines.filter(({ samples }) => samples.length);
  if (!timelines.length) return draw("timeline");
  const peakOf = ({ samples }, columns) => greatest(samples.flatMap((each) => columns.map((at) => each[at])));
  const used = greatest(timelines.map((each) => peakOf(each, [2, 3, 4])));
  // A line far above the job would flatten its curves, so the hint gives that size instead.
  const marks = view.sizes.filter(([, bytes]) => bytes <= 4 * used);
  const top = greatest([used, ...marks.map(([, bytes]) => bytes)]);
  const unit = 1024 ** powerFor(top);
  const series = (samples, column, name, line, more) => ({
    name,
    x: samples.map((each) => each[0]),
    y: samples.map((each) => each[column] / unit),
    text: samples.map((each) => size(each[column])),
    mode: "lines",
    line: { shape: "vh", ...line },
    hovertemplate: "%{text}",
    hoverlabel: { namelength: -1 },
    ...more,
  });
  const mostLive = greatest(timelines.map((each) => peakOf(each, [2])));
  const ofRank = (each) => {
    const isHighest = peakOf(each, [2]) === mostLive;
    const line = { color: isHighest ? COLOURS.spilled : `${COLOURS.live}66`, width: isHighest ? 2 : 1 };
    return [series(each.samples, 2, plain(each.name), line, { showlegend: false })];
  };
  const ofDevice = ({ name, samples, tensors }, index) => {
    const on = timelines.length > 1 ? `, ${name}` : "";
    const dash = ["solid", "dash", "dot", "dashdot"][index % 4];
    return [
      series(samples, 3, `reserved${on}`, { color: COLOURS.reserved, dash }),
      series(samples, 1, `live, least${on}`, { color: COLOURS.live, dash, width: 0.7 }),
      series(samples, 2, `live, most${on}`, { color: COLOURS.live, dash }, { fill: "tonexty", fillcolor: `${COLOURS.live}26` }),
      series(samples, 4, `spilled${on}`, { color: COLOURS.spilled, dash }),
      ...(tensors.length ? [series(tensors, 2, `tensors, most${on}`, { color: COLOURS.tensors, dash })] : []),
    ];
  };
  const traces = timelines.flatMap(view.isJob ? ofRank : ofDevice);
  if (view.events.length) {
    traces.push({
      name: "ran short",
      x: view.events.map(([seconds]) => seconds),
      y: view.events.map(() => (1.06 * top) / unit),
      text: view.events.map(([, , message]) => wrapped(message)),
      mode: "markers",
      marker: { symbol: "triangle-down", size: 11, color: COLOURS.spilled },
      hovertemplate: "%{text}<extra></extra>",
    });
  }
  const what = view.isJob ? "Each rank's live bytes, with the highest in orange." : "Each step shows the extremes of its stretch of time.";
  const unmarked = view.sizes.filter((each) => !marks.includes(each)).map(([name, bytes]) => `Far above the chart is ${name}, ${size(bytes)}.`);
  const click = view.moments ? ["Click a moment to see which call sites held the memory then."] : [];
  const sizeLine = ([name, bytes], index) => ({
    type: "line", xref: "paper", x0: 0, x1: 1, y0: bytes / unit, y1: bytes / unit,
    line: { color: "#1f2933", width: 1, dash: "dash" },
    label: { text: `${name}, ${size(bytes)}`, textposition: index ? "end" : "start", yanchor: "bottom" },
  });
  const chosen = { type: "rect", yref: "paper", y0: 0, y1: 1, visible: false, layer: "below", fillcolor: "#e69f0033", line: { width: 0 } };
  draw("timeline", [what, ...unmarked, ...click, "Drag to zoom, and double-click to go back."].join(" "), traces, {
    height: 300,
    shapes: [chosen, ...marks.map(sizeLine)],
    hovermode: view.isJob ? "closest" : "x unified",
    hoverdistance: view.isJob ? 20 : -1, // A quiet stretch may have no sample near the pointer.
    xaxis: { title: { text: "seconds" }, zeroline: false },
    yaxis: { title: { text: UNITS[powerFor(top)] }, range: [0, (1.12 * top) / unit] },
  });
  if (!view.moments) return;
  const chart = document.getElementById("timeline");
  // Plotly's own click event comes only once a hover label is up, and a quick click is before that.
  chart.querySelector(".nsewdrag").addEventListener("click", ({ clientX, target }) => {
    const box = target.getBoundingClientRect();
    const [from, to] = chart.layout.xaxis.range;
    const seconds = from + ((clientX - box.left) / box.width) * (to - from);
    const found = view.moments.seconds.findIndex((end) => end >= seconds);
    period.selectedIndex = found < 0 ? view.moments.seconds.length : found + 1;
    drawMoment(view);
  });
}

function warmColour(name) {
  const hash = [...name].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) % 9973, 7);
  return `hsl(${12 + (hash % 38)}, 85%, ${66 + (hash % 13)}%)`;
}

function drawFlames(id, sites, column, intro = "") {
  const nodes = [{ name: "all", where: "", text: "", parent: "", bytes: 0, children: new Map() }];
  const wanted = search.value.trim().toLowerCase();
  const matches = (words) => words.some((each) => each.toLowerCase().includes(wanted));
  let depth = 0;
  let matched = 0;
  for (const site of sites.filter((each) => each[column])) {
    const indices = stacks[site[0]][libraries.checked ? 1 : 0];
    const stack = indices.length ? indices.map((at) => places[at]) : [["(other sites)", "", ""]];
    depth = Math.max(depth, stack.length);
    let at = 0;
    nodes[at].bytes += site[column];
    matched += stack.some(matches) ? site[column] : 0;
    for (const [name, where, text] of stack) {
      const key = `${name}\n${where}`;
      if (!nodes[at].children.has(key)) {
        nodes[at].children.set(key, nodes.length);
        nodes.push({ name, where, text, parent: `n${at}`, bytes: 0, children: new Map() });
      }
      at = nodes[at].children.get(key);
      nodes[at].bytes += site[column];
    }
  }
  if (!depth) return draw(id);
  // A label that is wider than its frame is hidden, so the line's text is added only where it fits.
  const label = ({ name, where, text, bytes }) => {
    const short = `${name.replace(/(.)\(.*/, "$1").slice(0, 60)} ${where.split("/").pop()}`.trim();
    const letters = (document.body.clientWidth * bytes) / nodes[0].bytes / PIXELS_FOR_A_LETTER;
    return text && short.length + text.length < letters ? `${short}: ${text}` : short;
  };
  const colour = ({ name, where, text }) => {
    if (!wanted) return warmColour(name || where);
    return matches([name, where, text]) ? COLOURS.match : COLOURS.muted;
  };
  const flames = {
    type: "icicle",
    ids: nodes.map((_, at) => `n${at}`),
    parents: nodes.map((node) => node.parent),
    labels: nodes.map((node) => plain(label(node))),
    values: nodes.map((node) => node.bytes),
    branchvalues: "total",
    hovertext: nodes.map(({ name, where, text, bytes }) =>
      [wrapped(name), wrapped(where), wrapped(text), `${size(bytes)}, ${((100 * bytes) / nodes[0].bytes).toFixed(1)}%`].filter(Boolean).join("<br>")),
    hoverinfo: "text",
    marker: { colors: nodes.map(colour), line: { color: "#fff", width: 1 } },
    leaf: { opacity: 1 },
    tiling: { orientation: "v", flip: "y" },
    pathbar: { side: "bottom" },
    textposition: "middle left",
    textfont: { color: "#1f2933" },
  };
  const found = wanted ? `, of which ${size(matched)} matches the search` : "";
  draw(id, `${intro}${size(nodes[0].bytes)}${found}. Callers are below what they call. Click a frame to zoom.`, [flames], {
    height: 24 * (depth + 1) + 34,
    margin: { l: 0, r: 0, t: 4, b: 30 },
    uniformtext: { minsize: 10, mode: "hide" },
  });
}

function drawPages(view) {
  if (!view.pages.some(([, , , digits]) => /0/.test(digits) && /[1-9]/.test(digits))) return draw("pages");
  const parts = 64;
  const pages = [...view.pages].sort((one, other) => one[0].localeCompare(other[0]));
  const edges = [0];
  const pools = new Map();
  for (const [pool, bytes] of pages) {
    pools.set(pool, [pools.get(pool)?.[0] ?? edges.at(-1), edges.at(-1) + bytes]);
    edges.push(edges.at(-1) + bytes);
  }
  const labelled = [...pools].filter(([, [start, end]]) => end - start > edges.at(-1) / 30);
  const row = (value) => Array.from({ length: parts }, (_, at) => value(at));
  const map = {
    type: "heatmap",
    x: row((at) => (100 * (at + 0.5)) / parts),
    y: edges,
    z: pages.map(([, , , digits]) => row((at) => Number(digits[Math.floor((at * digits.length) / parts)]))),
    text: pages.map(([pool, bytes, used]) => row(() => `${plain(pool)}: ${size(used)} of ${size(bytes)} in use`)),
    hoverinfo: "text",
    zmin: 0,
    zmax: 9,
    colorscale: [[0, COLOURS.free], [0.1, "#a6cee6"], [1, COLOURS.live]],
    showscale: false,
    ygap: pages.length > 100 ? 0 : 1,
  };
  const hint = [
    "A row for each page, as high as the page is large. Blue is in use, and sand is free.",
    "What is free in a row with any blue is stranded.",
    pages.length < view.pagesInAll ? `These are the ${pages.length} most stranded or largest of ${view.pagesInAll}.` : "",
  ];
  draw("pages", hint.join(" "), [map], {
    height: pages.length > 16 ? 480 : 240,
    margin: { l: 60, r: 10, t: 6, b: 40 },
    xaxis: { title: { text: "% of the page" }, showgrid: false, zeroline: false },
    yaxis: {
      autorange: "reversed",
      tickvals: labelled.map(([, [start, end]]) => (start + end) / 2),
      ticktext: labelled.map(([pool]) => plain(pool)),
      automargin: true,
      showgrid: false,
      zeroline: false,
    },
  });
}

function drawStreams(view) {
  if (view.streams.length < 2) return draw("streams");
  const streams = [...view.streams].sort((one, other) => other[4] - one[4]).slice(0, MOST_STREAMS);
  const power = powerFor(streams[0][4]);
  const bars = (name, column, color) => ({
    type: "bar",
    orientation: "h",
    name,
    x: streams.map((each) => each[column] / 1024 ** power),
    y: streams.map((_, at) => at),
    hovertext: streams.map(([label, requests, blocks, live, peak]) =>
      `${wrapped(label)}<br>${size(live)} in ${blocks} blocks, ${size(peak)} at most<br>${requests} requests`),
    hoverinfo: "text",
    marker: { color },
  });
  const which = streams.length < view.streams.length ? `the largest ${streams.length} of ${view.streams.length} threads and CUDA streams` : "each thread and CUDA stream";
  draw("streams", `The bytes of ${which}.`, [bars("at most", 4, "#c5ccd4"), bars("live", 3, COLOURS.live)], {
    height: 26 * streams.length + 80,
    barmode: "overlay",
    xaxis: { title: { text: UNITS[power] } },
    yaxis: {
      autorange: "reversed",
      tickvals: streams.map((_, at) => at),
      ticktext: streams.map(([label]) => `${plain(label)} `),
      automargin: true,
    },
  });
}

function stretchOf({ seconds }, index) {
  return [seconds[index - 1] ?? 0, seconds[index]];
}

// The list's first entry stands for no moment.
function drawMoment(view) {
  const index = period.selectedIndex - 1;
  const [x0, x1] = index < 0 ? [0, 0] : stretchOf(view.moments, index);
  if (view.moments && !document.getElementById("timeline").parentElement.hidden) {
    Plotly.relayout("timeline", { "shapes[0].visible": index >= 0, "shapes[0].x0": x0, "shapes[0].x1": x1 });
  }
  const intro = `At the fullest moment ${period.value}: `;
  drawFlames("moment", index < 0 ? [] : view.moments.sites, index + 1, intro);
}

function drawAllFlames(view) {
  const { tensors, device, pinned } = view.sites;
  const main = tensors.length ? tensors : device;
  drawMoment(view);
  drawFlames("grown", view.grows ? main : [], 4);
  drawFlames("tensors", tensors, 1);
  drawFlames("peak", device, 1);
  drawFlames("leaks", view.hasEnded ? device : [], 2);
  drawFlames("live", view.hasEnded ? [] : main, 3);
  drawFlames("pinned", pinned, 1);
}

function findingOf([text, details]) {
  const finding = Object.assign(document.createElement("div"), { className: "finding" });
  finding.append(...[text, ...details].map(paragraph));
  return finding;
}

function show(view) {
  const hasSites = Object.values(view.sites).some((each) => each.length);
  const notes = hasSites ? view.notes : ["`spillway run --stacks 32` records call sites."];
  document.getElementById("command").textContent = view.command;
  document.getElementById("notes").replaceChildren(...notes.map(paragraph));
  document.getElementById("verdict").replaceChildren(...view.verdict.map(findingOf));
  document.querySelector("#more div").replaceChildren(...view.findings.map(findingOf));
  document.getElementById("more").hidden = !view.findings.length;
  document.getElementById("controls").hidden = !hasSites;
  document.getElementById("when").hidden = !view.moments;
  const stretches = (view.moments?.seconds ?? []).map((_, index) => stretchOf(view.moments, index));
  const named = stretches.map(([from, to]) => `from ${from.toFixed(3)} s to ${to.toFixed(3)} s`);
  period.replaceChildren(...["none chosen", ...named].map((each) => new Option(each)));
  drawTimeline(view);
  drawAllFlames(view);
  drawPages(view);
  drawStreams(view);
}

const current = () => views[chooser.selectedIndex];
chooser.append(...views.map((view) => new Option(view.title)));
chooser.addEventListener("change", () => show(current()));
period.addEventListener("change", () => drawMoment(current()));
for (const control of [search, libraries]) control.addEventListener("input", () => drawAllFlames(current()));
show(views[0]);
