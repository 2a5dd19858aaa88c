// Draws the charts of page.html with Plotly, from the figures that page.py put beside it.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const plots = [...document.querySelectorAll(".chart")];
const PLOT_PX = 250, LANE_PX = 30;
const MARGIN = { l: 66, r: 10, t: 22, b: 26 };
const HEADROOM = 1.1;
const WHOLE_RUN = [0, data.end * 1.01];
// Every chart shows the same stretch of time.
let shownTime = WHOLE_RUN;

// Plotly reads tags, entities and formulas in any label.
const asText = (text) => text.replace(/[&<>$]/g, (character) => `&#${character.charCodeAt(0)};`);
const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const figuresOf = ({ dataset }) => data.charts[dataset.chart] ?? data.maps[dataset.map];

function heightOf(plot) {
  const { lanes, ranks } = figuresOf(plot);
  const inner = lanes ? PLOT_PX + LANE_PX * lanes.length : Math.min(96 + 9 * ranks.length, 424);
  return inner + MARGIN.t + MARGIN.b;
}

function baseLayout(plot) {
  return {
    width: plot.clientWidth,
    height: heightOf(plot),
    margin: { ...MARGIN },
    font: { family: themed("sans"), size: 11, color: themed("quiet") },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    hoverlabel: {
      bgcolor: themed("card"),
      bordercolor: themed("line"),
      font: { color: themed("text") },
      namelength: -1,
    },
    showlegend: false,
    xaxis: {
      range: [...shownTime],
      ticksuffix: ` ${data.timeUnit}`,
      tickangle: 0,
      nticks: Math.round(plot.clientWidth / 90) + 1,
      ticks: "outside",
      tickcolor: themed("line"),
      showgrid: false,
      zeroline: false,
      spikethickness: -2,
      spikecolor: themed("quiet"),
    },
  };
}

function label(text, color, place) {
  return { text: asText(text), showarrow: false, font: { color }, borderpad: 2, ...place };
}

// A label points away from the nearer edge.
const sideOf = (time) => (2 * time > shownTime[0] + shownTime[1] ? "right" : "left");

const laneEdges = (row) => [row + 0.72, row + 0.95];

function laneTrace({ kind, spans }, row) {
  const [top, bottom] = laneEdges(row);
  return {
    x: spans.flatMap(([start, end]) => [start, end, end, start, start, null]),
    y: spans.flatMap(() => [top, top, bottom, bottom, top, null]),
    yaxis: "y2",
    mode: "lines",
    fill: "toself",
    fillcolor: data.colors[kind],
    // The outline keeps the briefest span visible.
    line: { color: data.colors[kind], width: 1 },
    hoverinfo: "skip",
  };
}

function timeline(plot, chart) {
  const hovertemplate = `%{y:,.2f} ${chart.unit}`;
  const [ink, alarm] = [themed("text"), themed("alarm")];
  const dots = (name, { x, y }, marker) => ({
    x, y, name, hovertemplate, mode: "markers", cliponaxis: false, marker: { color: ink, ...marker },
  });
  const layers = chart.layers.filter((layer) => plot.showsLimit || !layer.isOffScale);
  const traces = [
    ...layers.map(({ label, color, y }) => ({
      x: chart.times,
      y,
      name: asText(label),
      hovertemplate,
      stackgroup: "ledger",
      mode: "lines",
      fillcolor: color,
      // Without an outline, a spike that is thinner than a pixel would fade away.
      line: { color, width: 1, shape: "hv" },
    })),
    dots("between two samples", chart.spikes, { symbol: "triangle-up", size: 7 }),
    dots("peak", chart.peak, { size: 7 }),
    ...chart.lanes.map(laneTrace),
  ];
  if (chart.forecast) {
    const line = { color: ink, width: 1.5, dash: "dash" };
    traces.push({ ...chart.forecast, name: "forecast", mode: "lines", line, hoverinfo: "skip" });
  }

  const lanesShare = 1 - PLOT_PX / (PLOT_PX + LANE_PX * chart.lanes.length);
  const ceiling = plot.showsLimit ? reachOf(chart) : chart.ceiling;
  const limits = chart.limits.filter(({ at }) => at <= ceiling * HEADROOM);
  const layout = baseLayout(plot);
  Object.assign(layout, {
    hovermode: "x unified",
    yaxis: {
      domain: [lanesShare, 1],
      range: [0, ceiling * HEADROOM],
      fixedrange: true,
      ticksuffix: ` ${chart.unit}`,
      tickformat: ",~f",
      ticks: "outside",
      tickcolor: "transparent",
      gridcolor: themed("line"),
      zerolinecolor: themed("line"),
    },
    shapes: [
      // A track ties each label to its bars, which may lie far to the right.
      ...chart.lanes.map((_, row) => laneEdges(row)).map(([y0, y1]) => ({
        xref: "paper", x0: 0, x1: 1, yref: "y2", y0, y1,
        type: "rect", layer: "below", fillcolor: themed("code"), line: { width: 0 },
      })),
      ...limits.map(({ at }) => ({
        xref: "paper", x0: 0, x1: 1, y0: at, y1: at,
        type: "line", line: { color: data.colors.limit, width: 1.5, dash: "dot" },
      })),
      ...chart.failures.map(({ at }) => ({
        yref: "paper", x0: at, x1: at, y0: 0, y1: 1,
        type: "line", line: { color: data.colors.limit, width: 2 },
      })),
    ],
    annotations: [
      ...limits.map(({ label: text, at }) =>
        label(text, alarm, { xref: "paper", x: 0, xanchor: "left", y: at, yanchor: "bottom" })),
      // Labels of failures that are close together would cover each other.
      ...chart.failures.slice(0, 1).map(({ label: text, at }) =>
        label(text, alarm, { x: at, xanchor: sideOf(at), yref: "paper", y: 1, yanchor: "bottom" })),
      label(chart.peak.label, ink, {
        x: chart.peak.x[0], xanchor: sideOf(chart.peak.x[0]), y: chart.peak.y[0], yanchor: "bottom",
        yshift: 4, bgcolor: `${themed("card")}c0`,
      }),
      ...chart.lanes.map(({ label: text }, row) =>
        label(text, themed("quiet"), { xref: "paper", x: 0, xanchor: "left", yref: "y2", y: row + 0.46 })),
    ],
  });
  if (chart.lanes.length) {
    const range = [chart.lanes.length + 0.1, 0];
    layout.yaxis2 = { domain: [0, lanesShare], range, visible: false, fixedrange: true };
    layout.xaxis.anchor = "y2";
  }
  return [traces, layout];
}

function heatMap(plot, map) {
  const rows = map.ranks.map((_, row) => row);
  const ticked = rows.filter((row) => row % Math.ceil(rows.length / 16) === 0);
  const trace = {
    type: "heatmap",
    x: map.edges,
    z: map.levels,
    text: map.levels.map((levels, row) => levels.map(() => map.labels[row])),
    zmin: map.range[0],
    zmax: map.range[1],
    ygap: rows.length <= 32 ? 1 : 0,
    colorscale: data.heatColors,
    colorbar: { thickness: 10, outlinewidth: 0, xpad: 4, ypad: 0, ticksuffix: ` ${map.unit}` },
    hoverongaps: false,
    hovertemplate: `%{text}<br>%{z:,.2f} ${map.unit} at %{x}<extra></extra>`,
  };
  const yaxis = {
    range: [rows.length - 0.5, -0.5],
    fixedrange: true,
    tickvals: ticked,
    ticktext: ticked.map((row) => `rank ${map.ranks[row]}`),
    ticks: "",
    showgrid: false,
    zeroline: false,
  };
  return [[trace], { ...baseLayout(plot), yaxis }];
}

const reachOf = (chart) =>
  Math.max(chart.ceiling, ...chart.limits.map(({ at }) => at), ...(chart.forecast?.y ?? []));

function draw(plot) {
  const isNew = !plot.data;
  const [traces, layout] = (plot.dataset.map ? heatMap : timeline)(plot, figuresOf(plot));
  plot.isStale = false;
  plot.parentNode.classList.toggle("zoomed-out", Boolean(plot.showsLimit));
  Plotly.react(plot, traces, layout, { displayModeBar: false, doubleClick: false, showTips: false });
  if (isNew) {
    plot.on("plotly_doubleclick", () => show(WHOLE_RUN));
    plot.on("plotly_relayout", (change) => {
      if (Object.keys(change).some((key) => key.startsWith("xaxis.range"))) {
        show([...plot.layout.xaxis.range]);
      }
    });
  }
}

// One chart at a time, so that the page answers meanwhile. Those that are folded away wait.
function refresh() {
  const next = plots.find((plot) => plot.isStale && !plot.closest("details:not([open])"));
  if (next) {
    draw(next);
    setTimeout(refresh);
  }
}

function show(time) {
  shownTime = time;
  for (const plot of plots) plot.isStale = true;
  refresh();
}

function wireButtons(plot, chart) {
  const [out, reset] = plot.parentNode.querySelectorAll("button");
  const fullAt = chart.forecast?.x[1] ?? 0;
  const hasMore = chart.layers.some((layer) => layer.isOffScale) || fullAt > WHOLE_RUN[1];
  out.hidden = !hasMore && reachOf(chart) <= chart.ceiling * HEADROOM;
  out.onclick = () => {
    plot.showsLimit = true;
    show([0, Math.max(data.end, fullAt) * 1.01]);
  };
  reset.onclick = () => {
    plot.showsLimit = false;
    show(WHOLE_RUN);
  };
}

// Lines are built in. Of the kinds of chart that page.py kept from loading, we need one.
if (data.maps.length && Plotly.loaders) {
  Plotly.register(Plotly.loaders.find((load) => load().name === "heatmap")());
}
document.documentElement.classList.add("scripted");
for (const plot of plots) {
  plot.style.height = `${heightOf(plot)}px`;
  if (plot.dataset.chart) wireButtons(plot, figuresOf(plot));
}
show(WHOLE_RUN);
addEventListener("toggle", refresh, { capture: true });
// A phone's window changes its height with every scroll.
let shownWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth !== shownWidth) show(shownTime);
  shownWidth = innerWidth;
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => show(shownTime));
