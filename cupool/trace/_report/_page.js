"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const BLUE = "#2563eb", ORANGE = "#e08a00", RED = "#c62828", PURPLE = "#6b21a8", GRID = "#eceff4";
const BAND_COLORS = ["#4e8fd9", "#f28e5b", "#5fb878", "#c77fd6", "#e6c440", "#4cc3c9", "#ea7f9f", "#a58a6b"];
const OTHER_COLOR = "#aab3c2", INK = "#1b2230";
const PLOT_COLUMNS = 600;
const CONFIG = { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]] };

// A level lasts until the next event. A dry run often peaks at its last, which would then have no width.
if (data.isDryRun && data.event.length) {
  data.event.push(data.event.at(-1) + 1);
  for (const values of [data.time, data.live, data.held, data.host]) values?.push(values.at(-1));
  for (const band of data.bands) band.steps.push(0);
}

const powerOf = (bytes) => Math.min(UNITS.length - 1, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
const bandColor = (band) => BAND_COLORS[band] ?? OTHER_COLOR;
// Plotly reads tags in a name.
const asText = (name) => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);

function formatBytes(bytes, digits = 2) {
  const power = powerOf(bytes);
  const places = power ? digits : 0;
  // Halves round as they do in the tables, which Python writes.
  const style = { minimumFractionDigits: places, maximumFractionDigits: places, roundingMode: "halfEven", useGrouping: false };
  return `${(bytes / 1024 ** power).toLocaleString("en", style)} ${UNITS[power]}`;
}

function layout(rest) {
  return {
    margin: { l: 10, r: 10, t: 28, b: 10 },
    font: { family: "system-ui, sans-serif", size: 12, color: "#586174" },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hovermode: "x unified",
    ...rest,
  };
}

// Each call site's own bytes at every point, and the top of its band when they are stacked.
function stackBands() {
  const bands = [];
  let below = data.live.map(() => 0);
  for (const [number, { label, steps }] of data.bands.entries()) {
    let level = 0;
    const bytes = steps.map((step) => {
      level += step * data.bandUnit;
      return level;
    });
    const top = bytes.map((value, point) => below[point] + value);
    bands.push({ name: asText(label), color: bandColor(number), bytes, top });
    below = top;
  }
  if (data.hasOtherSites) {
    const bytes = data.live.map((live, point) => live - below[point]);
    bands.push({ name: "Other call sites", color: OTHER_COLOR, bytes, top: data.live });
  }
  return bands;
}

// Filled areas are slow to draw. So for each of PLOT_COLUMNS slices of the range in view, the bands use only its first,
// lowest, highest and last point.
function pointsInView(x, [from, to]) {
  const columns = new Map();
  x.forEach((value, point) => {
    const place = Math.floor((PLOT_COLUMNS * (value - from)) / (to - from || 1));
    const column = Math.max(-1, Math.min(PLOT_COLUMNS + 1, place));
    const [first, lowest, highest] = columns.get(column) ?? [point, point, point];
    const live = data.live[point];
    const lower = live < data.live[lowest], higher = live > data.live[highest];
    columns.set(column, [first, lower ? point : lowest, higher ? point : highest, point]);
  });
  return [...new Set([...columns.values()].flat())].sort((a, b) => a - b);
}

function drawTimeline(axis) {
  const top = Math.max(data.peak.bytes, largest(data.held ?? []), largest(data.host ?? []), data.capacity ?? 0);
  const unit = UNITS[powerOf(top)], scale = 1024 ** powerOf(top);
  const line = (name, bytes, color, rest) => ({
    name,
    x: data[axis],
    y: bytes.map((value) => value / scale),
    mode: "lines",
    line: { color, width: 1.5, shape: "hv" },
    hovertemplate: `%{y:,.3f} ${unit}`,
    ...rest,
  });
  const bands = stackBands();
  function bandValues(range) {
    const points = pointsInView(data[axis], range);
    const scaled = (bytes) => points.map((point) => bytes[point] / scale);
    const x = points.map((point) => data[axis][point]);
    return bands.map((band) => ({ x, y: scaled(band.top), customdata: scaled(band.bytes) }));
  }
  const traces = bandValues([data[axis][0], data[axis].at(-1)]).map((values, number) => ({
    name: bands[number].name,
    ...values,
    mode: "lines",
    line: { width: 0, shape: "hv", simplify: false },
    fill: number ? "tonexty" : "tozeroy",
    fillcolor: bands[number].color + "cc",
    hovertemplate: `%{customdata:,.3f} ${unit}`,
  }));
  const liveStyle = traces.length
    ? { line: { color: INK, width: 0.7, shape: "hv" } }
    : { fill: "tozeroy", fillcolor: BLUE + "22" };
  traces.push(line("Live", data.live, BLUE, liveStyle));
  if (data.held) traces.push(line("Held by the allocator", data.held, ORANGE));
  if (data.host) traces.push(line("In host memory", data.host, PURPLE));
  if (data.capacity) {
    traces.push({
      name: `GPU capacity, ${formatBytes(data.capacity)}`,
      x: [data[axis][0], data[axis].at(-1)],
      y: [data.capacity / scale, data.capacity / scale],
      mode: "lines",
      line: { color: RED, width: 1, dash: "dash" },
      hoverinfo: "skip",
    });
  }
  if (data.failures.length) {
    traces.push({
      name: "Failed request",
      x: data.failures.map((failure) => failure[axis]),
      y: data.failures.map((failure) => failure.live / scale),
      text: data.failures.map((failure) => formatBytes(failure.bytes)),
      mode: "markers",
      marker: { color: RED, symbol: "x", size: 10 },
      cliponaxis: false,
      hovertemplate: "%{text}",
    });
  }
  const peak = {
    x: data.peak[axis],
    y: data.peak.bytes / scale,
    text: `Peak ${formatBytes(data.peak.bytes)}`,
    ax: 0,
    ay: -22,
    arrowwidth: 1,
    bgcolor: "#fffc",
    font: { color: INK },
  };
  const xTitle = axis === "time" ? "Seconds" : "Events";
  Plotly.react("timeline", traces, layout({
    showlegend: true,
    // Hiding one band would leave those above it at the wrong height.
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal", itemclick: false, itemdoubleclick: false },
    hoverlabel: { namelength: -1 },
    xaxis: { title: { text: xTitle }, automargin: true, gridcolor: GRID, zeroline: false, exponentformat: "none" },
    yaxis: { title: { text: unit }, automargin: true, gridcolor: GRID, range: [0, (1.15 * top) / scale || 1] },
    annotations: data.live.length ? [peak] : [],
  }), CONFIG);

  const plot = document.getElementById("timeline");
  plot.removeAllListeners("plotly_relayout");
  if (!bands.length) return;
  plot.on("plotly_relayout", () => {
    const values = bandValues(plot.layout.xaxis.range);
    const update = Object.fromEntries(["x", "y", "customdata"].map((key) => [key, values.map((band) => band[key])]));
    Plotly.restyle(plot, update, [...bands.keys()]);
  });
}

function drawSizes() {
  const x = data.sizes.map(([from]) => formatBytes(from, 0));
  const allocations = data.sizes.reduce((sum, [, count]) => sum + count, 0);
  const bars = (name, column, whole, color, describe) => ({
    type: "bar",
    name,
    x,
    y: data.sizes.map((row) => row[column] / (whole || 1)),
    customdata: data.sizes.map((row) => describe(row[column])),
    marker: { color },
    hovertemplate: "%{y:.1%} (%{customdata})",
  });
  Plotly.newPlot("sizes", [
    bars("Share of allocations", 1, allocations, "#9aa5b8", (count) => count.toLocaleString("en")),
    bars("Share of bytes at the peak", 2, data.peak.bytes, BLUE, (bytes) => formatBytes(bytes)),
  ], layout({
    xaxis: { type: "category", title: { text: "Block size, rounded down to a power of two" }, automargin: true },
    yaxis: { tickformat: ".0%", automargin: true, gridcolor: GRID },
  }), { ...CONFIG, displayModeBar: false });
}

// The seconds of a dry run say nothing of a GPU's.
const firstAxis = data.time && !data.isDryRun ? "time" : "event";
document.getElementById("axis").hidden = !data.time;
for (const choice of document.getElementsByName("axis")) {
  choice.checked = choice.value === firstAxis;
  choice.addEventListener("change", () => drawTimeline(choice.value));
}
drawTimeline(firstAxis);
drawSizes();
