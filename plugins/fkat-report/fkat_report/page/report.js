// What the reader has chosen, and the controls that change it. The address keeps it, so that a view can be sent.
const ranks = await unpackSteps(data.steps);
const lossSteps = data.metrics.losses.flatMap((curve) => curve.lines.flat().map(([step]) => step));
const ends = [...lossSteps, ...(ranks.size ? [data.steps.first, data.steps.last] : [])];
const isNear = (step) => step > 0 && step <= data.steps.last + 1;
ends.push(...data.marks.map((mark) => mark.step).filter(isNear));
const whole = [-highest(ends.map((step) => -step)) - 0.5, highest(ends) + 0.5];
const state = { rank: data.steps.featured[0] ?? 0, view: null };

function drawShares() {
  const parts = Object.entries(data.time.ranks[state.rank] ?? {}).sort((a, b) => b[1] - a[1]);
  const wall = sum(parts.map(([, seconds]) => seconds));
  byId("shares").replaceChildren();
  for (const [name, seconds] of parts.filter(([, seconds]) => seconds >= wall / 2000)) {
    const row = byId("shares").insertRow(), share = ((100 * seconds) / wall).toFixed(1) + "%";
    row.insertCell().textContent = data.time.labels[name];
    for (const textContent of [formatSeconds(seconds), share]) Object.assign(row.insertCell(), { textContent, className: "figure" });
    const bar = Object.assign(row.insertCell(), { className: "bar" }).appendChild(document.createElement("span"));
    Object.assign(bar.style, { width: share, background: colour(PHASES.includes(name) ? name : "other") });
  }
}

async function redraw() {
  document.body.ariaBusy = true;
  const view = state.view ?? whole, drawn = [];
  drawShares();
  for (const span of document.querySelectorAll(".chosen")) span.textContent = state.rank;
  if (byId("loss")) drawn.push(drawLoss(view));
  if (ranks.size) {
    const rank = ranks.get(state.rank), width = groupWidth(view, data.steps.coarse, 200);
    const columns = new Map(ranks.size > 1 ? [...ranks].map(([name, one]) => [name, groupsOf(one.stretches, view, width)]) : []);
    byId("rank").value = state.rank;
    drawn.push(drawTimes(rank, state.rank, view, state.view !== null), drawMemory(rank, columns, view));
    if (byId("heat")) drawn.push(drawHeat(columns, width, state.rank, view));
  }
  byId("zoomed").hidden = !state.view;
  if (state.view) byId("zoomed").firstChild.textContent = capital(nameSteps(Math.ceil(view[0]), Math.floor(view[1])));
  await Promise.all(drawn);
  document.body.ariaBusy = false;
}

function adopt({ rank = state.rank, view = state.view }) {
  if (ranks.has(rank)) state.rank = rank;
  const [from, to] = view ? [Math.max(Math.round(view[0]) - 0.5, whole[0]), Math.min(Math.round(view[1]) + 0.5, whole[1])] : whole;
  state.view = from < to && (from > whole[0] || to < whole[1]) ? [from, to] : null;
}

function choose(choice) {
  adopt({ ...choice, view: "view" in choice ? choice.view : state.view && [state.view[0] + 0.5, state.view[1] - 0.5] });
  history.replaceState(null, "", `#rank=${state.rank}` + (state.view ? `&steps=${state.view[0] + 0.5}-${state.view[1] - 0.5}` : ""));
  return redraw();
}

function around(step, rank = state.rank) {
  const reach = Math.max(15, 3 * (ranks.get(rank)?.width ?? 1));
  return [step - reach, step + reach];
}

function listen(chart) {
  chart.on("plotly_relayout", (change) => {
    if ("xaxis.range[0]" in change) choose({ view: [change["xaxis.range[0]"], change["xaxis.range[1]"]] });
  });
  chart.on("plotly_doubleclick", () => choose({ view: null }));
  chart.on("plotly_clickannotation", ({ annotation }) => reveal(annotation.name));
}

// A page cannot list a folder, but it can see whether a file loads. Preloading one does not run it.
const loads = (href) => new Promise((resolve) => {
  const outcomes = { onload: () => resolve(true), onerror: () => resolve(false) };
  document.head.append(Object.assign(document.createElement("link"), { rel: "preload", as: "script", href, ...outcomes }));
});

async function noticeLostFiles() {
  const here = location.href.split("#")[0];
  if (!byId("files") || here === data.home) return;
  if (await loads(data.witness)) byId("files").dataset.files = "present";
  else if (await loads(here)) {  // or else this browser preloads no files at all
    byId("apart").hidden = false;
    for (const link of byId("files").querySelectorAll("a")) link.replaceWith(link.textContent);
  }
}

const asked = new URLSearchParams(location.hash.slice(1));
adopt({ rank: Number(asked.get("rank") ?? state.rank), view: asked.get("steps")?.split("-").map(Number) });
noticeLostFiles();
await redraw();
["loss", "times", "heat", "memory"].map(byId).filter(Boolean).forEach(listen);
byId("times")?.on("plotly_click", ({ points }) => choose({ view: around(points[0].customdata) }));
byId("heat")?.on("plotly_click", ({ points }) => choose({ rank: points[0].customdata }));
byId("rank")?.addEventListener("change", ({ target }) => choose({ rank: Number(target.value) }));
for (const id of ["measure", "logarithmic"]) byId(id)?.addEventListener("change", redraw);
byId("zoomed").lastChild.onclick = () => choose({ view: null });
for (const link of document.querySelectorAll("a[data-chart]")) {
  link.onclick = (event) => {
    event.preventDefault();
    const { chart, step, rank } = link.dataset, chosen = rank ? Number(rank) : state.rank;
    // Memory grows over the whole run, so its chart is not zoomed.
    choose({ rank: chosen, view: step && chart !== "memory" ? around(Number(step), chosen) : null });
    reveal(byId(chart) ? chart : "times");
  };
}
const drawMetrics = () => Promise.all(data.metrics.others.map((curve, index) => (
  (curve.is_the_jobs || byId("more-metrics").open) && drawMetric(curve, index)
)));
byId("more-metrics")?.addEventListener("toggle", drawMetrics);
matchMedia("(prefers-color-scheme: dark)").onchange = () => Promise.all([redraw(), drawMetrics()]);
await drawMetrics();
document.body.dataset.ready = "";
