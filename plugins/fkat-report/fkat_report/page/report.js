// Only numbers and our own labels reach Plotly, which would read markup in any other text.
const data = JSON.parse(document.getElementById("data").textContent);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue("--" + name).trim();

function draw(id, traces, layout) {
  const axis = { gridcolor: colour("line"), zeroline: false, automargin: true, exponentformat: "SI" };
  Plotly.newPlot(id, traces, {
    font: { family: "system-ui, sans-serif", size: 12, color: colour("faint") },
    margin: { l: 10, r: 10, t: 8, b: 10 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    ...layout,
    xaxis: { ...axis, ...layout.xaxis },
    yaxis: { ...axis, ...layout.yaxis },
  }, { responsive: true, displayModeBar: false });
}

function quantile(values, share) {
  const sorted = values.filter((value) => value !== null).sort((a, b) => a - b);
  return sorted[Math.floor((sorted.length - 1) * share)];
}

function drawTimes({ steps, width, phases, order, slowest }) {
  const bars = order.filter((name) => name in phases).map((name) => ({
    type: "bar", name, x: steps.map((step) => step + (width - 1) / 2), y: phases[name], width,
    marker: { color: colour(name) }, hovertemplate: name + ": %{y} ms<extra></extra>",
  }));
  // One pause must not flatten the rest, so what is beyond the top is marked there.
  const usual = slowest.filter((step) => !step.profiled);
  const heights = (usual.length ? usual : slowest).map((step) => step.ms);
  const top = Math.min(1.1 * quantile(heights, 1), 3 * quantile(heights, 0.9));
  const shown = slowest.filter((step) => width > 1 || step.ms > top);
  const dots = {
    type: "scatter", mode: "markers", name: "slowest", showlegend: width > 1, cliponaxis: false,
    x: shown.map((step) => step.step), y: shown.map((step) => Math.min(step.ms, top)),
    text: shown.map((step) => `step ${step.step}: ${step.ms} ms` + (step.profiled ? ", while profiled" : "")),
    hovertemplate: "%{text}<extra></extra>",
    marker: {
      size: shown.map((step) => (step.ms > top ? 10 : 3)),
      symbol: shown.map((step) => (step.ms > top ? "triangle-up" : "circle")),
      color: shown.map((step) => colour(step.profiled ? "fkat" : step.ms > top ? "alarm" : "ink")),
      line: { width: 0 },
    },
  };
  draw("times", [...bars, dots], {
    barmode: "stack", hovermode: "x unified",
    xaxis: { title: { text: "step" } }, yaxis: { title: { text: "ms" }, range: [0, top] },
  });
}

function drawRanks({ steps, width, rows, mean, max, mb }) {
  draw("memory", Object.entries(mb).map(([name, y]) => ({ type: "scatter", mode: "lines", name, x: steps, y })), {
    colorway: ["forward", "input", "optimizer", "wait", "backward", "checkpoint", "fkat", "other"].map(colour),
    xaxis: { title: { text: "step" } }, yaxis: { title: { text: "resident MB" }, rangemode: "tozero" },
  });
  document.getElementById("heat").style.height = Math.min(520, 130 + 26 * rows.length) + "px";
  const view = (z) => ({ z: [z], zmin: 0, zmax: 2 * quantile(z.flat(), 0.5) });
  const buttons = [["mean", mean], ["slowest", max]].map(([label, z]) => (
    { label: `${label} of ${width} steps`, method: "restyle", args: [view(z)] }
  ));
  draw("heat", [{
    type: "heatmap", x: steps, y: rows, ...view(mean), z: mean,
    colorscale: [[0, "#ffffff"], [0.5, "#c6dbef"], [1, "#08306b"]], colorbar: { title: { text: "ms" }, thickness: 12 },
    hovertemplate: "rank %{y}, step %{x}: %{z} ms<extra></extra>",
  }], {
    updatemenus: width > 1 ? [{ type: "buttons", direction: "right", x: 0, xanchor: "left", y: 1.02, yanchor: "bottom", buttons }] : [],
    xaxis: { title: { text: "step" }, showgrid: false },
    yaxis: { title: { text: "rank" }, type: "category", autorange: "reversed", showgrid: false },
  });
}

if (data.times.slowest.length) {
  drawTimes(data.times);
  drawRanks(data.ranks);
}
data.metrics.forEach(({ points }, index) => draw("metric-" + index, [{
  type: "scatter", mode: "lines", x: points.map((point) => point[0]), y: points.map((point) => point[1]),
  line: { color: colour("forward"), width: 1.5 }, hovertemplate: "step %{x}: %{y}<extra></extra>",
}], {}));
