// A chart for each metric, with a line for each run. A live update changes a chart's data and keeps its zoom.

// Each entry is [metric, title, text to show if there is no data]. Without that text, an empty chart is omitted.
const RL_CHARTS = [
  ["reward/mean", "Training reward", "There is no reward yet."],
  ["val/reward", "Held-out score", "There is no evaluation yet. It needs held-out tasks (data.val)."],
  ["response/length", "Response length, in tokens", "There are no responses yet."],
  ["entropy", "Entropy, in nats", "No step has finished yet."],
  ["kl", "KL from the initial model", "This is measured only if algorithm.kl_coef is above 0."],
  ["mismatch/prob_error", "Sampler-learner mismatch", "No step has finished yet."],
  ["reward/flat_groups", "Share of groups with equal rewards"],
  ["response/truncated", "Share of responses truncated"],
  ["teacher_kl", "KL from the teacher"],
];
const OFFLINE_CHARTS = [
  ["loss", "Training loss", "No step has finished yet."],
  ["val/loss", "Held-out loss"],
  ["accuracy", "Training accuracy"],
  ["val/accuracy", "Held-out accuracy"],
];
const CHART_HEIGHT = 150;
const SNAP_PIXELS = 4;
const MAX_MARKED_POINTS = 40;
const STEP_TICKS = [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));

const hasMetric = (run, metric) => Object.hasOwn(run.curves, metric);

function curveOf(run, metric) {
  const [steps, values, counts] = hasMetric(run, metric) ? run.curves[metric] : [[], [], []];
  return { steps, values, counts };
}

class MetricChart {
  constructor(metric) {
    this.metric = metric;
    this.heading = element("h3");
    this.body = element("div");
    this.card = element("div", "chart", this.heading, this.body);
    this.card.title = this.card.dataset.metric = metric;
  }

  // All charts share one axis of `steps`, so the cursor can rest where this metric has no value.
  update(runs, steps, title, emptyText) {
    this.curves = runs.map((run) => curveOf(run, this.metric));
    setChildren(this.heading, chartTitle(runs, this.metric, title));
    if (!this.plot && !runs.some((run) => hasMetric(run, this.metric))) {
      setChildren(this.body, element("div", "empty", emptyText));
      return;
    }
    const columns = this.curves.map((curve) => {
      const valueAt = new Map(curve.steps.map((step, index) => [step, curve.values[index]]));
      return steps.map((step) => valueAt.get(step) ?? null);
    });
    if (this.plot) this.setData([steps, ...columns]);
    else this.createPlot(runs, [steps, ...columns]);
  }

  setData(data) {
    const { min, max } = this.plot.scales.x;
    const isZoomed = min > this.plot.data[0][0] || max < this.plot.data[0].at(-1);
    this.plot.setData(data, !isZoomed);
    if (isZoomed) this.plot.setScale("x", { min, max });
  }

  createPlot(runs, data) {
    const axis = { stroke: "#626b7a", font: "11px system-ui", grid: { stroke: "#eceef2", width: 1 }, ticks: { show: false } };
    const size = () => ({ width: this.body.clientWidth, height: CHART_HEIGHT });
    const lines = runs.map((run, index) => ({
      label: run.name,
      stroke: runColor(index),
      width: 1.75,
      spanGaps: true,
      value: (plot, _value, _series, position) => this.legendText(this.curves[index], plot.data[0][position]),
      points: { size: 4, fill: runColor(index), show: () => this.curves[index].steps.length <= MAX_MARKED_POINTS },
    }));
    const options = {
      ...size(),
      cursor: { sync: { key: "steps" }, y: false, dataIdx: (plot, _series, position) => snapToValue(plot, position) },
      scales: {
        x: { time: false, range: (_plot, min, max) => (min === max ? [min - 1, max + 1] : [min, max]) },
        y: { range: (_plot, min, max) => valueRange(this.metric, min, max) },
      },
      axes: [
        { ...axis, size: 22, incrs: STEP_TICKS },
        { ...axis, size: 52, space: 24, values: (_plot, ticks) => ticks.map((tick) => formatNumber(tick, 5)) },
      ],
      series: [{ label: "step", value: (_plot, step) => step ?? "last" }, ...lines],
    };
    setChildren(this.body);
    this.plot = new uPlot(options, data, this.body);
    new ResizeObserver(() => this.body.clientWidth && this.plot.setSize(size())).observe(this.body);
  }

  // Returns the curve's value at `step`, or its last value if the cursor is not on a chart.
  legendText({ steps, values, counts }, step = steps.at(-1)) {
    const index = steps.indexOf(step);
    return formatNumber(values[index], 4) + (counts[index] > 1 ? ` (mean of ${counts[index]})` : "");
  }
}

// Returns the nearest position within a few pixels that has a value. A sparse metric of a long run would be hard to point at otherwise.
function snapToValue(plot, position) {
  const [steps, ...columns] = plot.data;
  const distance = (index) => Math.abs(plot.valToPos(steps[index], "x") - plot.valToPos(steps[position], "x"));
  for (let offset = 0; ; offset++) {
    const near = [position - offset, position + offset].filter((index) => index in steps && distance(index) <= SNAP_PIXELS);
    if (!near.length) return position;
    const found = near.find((index) => columns.some((column) => column[index] !== null));
    if (found !== undefined) return found;
  }
}

function valueRange(metric, min, max) {
  if (min === null) return [0, 1];
  if (metric === "mismatch/prob_error") return [1, Math.max(1.01, max + (max - 1) / 10)];
  const margin = (max - min) / 12 || Math.abs(max) / 10 || 0.1;
  return [min >= 0 ? Math.max(0, min - margin) : min - margin, max + margin];
}

// A run that trains on its evaluation tasks has no held-out figures, so the title must not say that it does.
function chartTitle(runs, metric, title) {
  const plotted = runs.filter((run) => hasMetric(run, metric));
  const trainedOn = plotted.filter((run) => hasMetric(run, "val/trained_on"));
  if (!title.startsWith("Held-out ") || !trainedOn.length) return title;
  const quantity = title.slice("Held-out ".length);
  if (trainedOn.length === plotted.length) return `Training ${quantity}, on the evaluation tasks`;
  return `${title} (training ${quantity} for ${trainedOn.map((run) => run.name).join(", ")})`;
}

const chartsByMetric = new Map();

function fillChartGrid(grid, entries, runs, steps) {
  for (const [metric] of entries) if (!chartsByMetric.has(metric)) chartsByMetric.set(metric, new MetricChart(metric));
  const metrics = entries.map(([metric]) => metric);
  // A chart takes its width from its card, so the cards must be in the page first.
  renderIfChanged(grid, metrics, () => metrics.map((metric) => chartsByMetric.get(metric).card));
  for (const [metric, title, emptyText] of entries) chartsByMetric.get(metric).update(runs, steps, title, emptyText);
}

function renderCharts({ runs }) {
  const metrics = new Set(runs.flatMap((run) => Object.keys(run.curves)));
  const steps = [...new Set(runs.flatMap((run) => Object.values(run.curves).flatMap(([own]) => own)))].sort((a, b) => a - b);
  const candidates = [...(runs.some((run) => !run.offline) ? RL_CHARTS : []), ...(runs.some((run) => run.offline) ? OFFLINE_CHARTS : [])];
  const main = candidates.filter(([metric, , emptyText]) => emptyText || metrics.has(metric));
  const others = [...metrics].filter((metric) => !main.some(([other]) => other === metric)).sort();
  const renderOthers = () => byId("more").open && fillChartGrid(byId("more-charts"), others.map((metric) => [metric, metric]), runs, steps);
  fillChartGrid(byId("charts"), main, runs, steps);
  renderOthers();
  byId("more").ontoggle = renderOthers;
}
