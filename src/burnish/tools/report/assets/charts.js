// A chart for each metric, with a line for each run.
{
  // Each entry is [metric, title, text to show if there is no data]. Without that text, an empty chart is omitted.
  const LEADING = [
    ["reward/mean", "Training reward", "No reward yet."],
    ["val/reward", "Held-out score", "No evaluation yet. See data.val."],
    ["response/length", "Response length, in tokens", "No response yet."],
    ["entropy", "Entropy, in nats", "No step yet."],
    ["kl", "KL from the initial model", "Measured only with an algorithm.kl_coef above 0."],
    ["mismatch/prob_error", "Sampler-learner mismatch", "No step yet."],
    ["reward/flat_groups", "Share of groups that are flat"],
    ["response/truncated", "Share of responses cut off"],
    ["teacher_kl", "KL from the teacher"],
  ];
  const OFFLINE = [
    ["loss", "Training loss", "No step yet."],
    ["val/loss", "Held-out loss"],
    ["accuracy", "Training accuracy"],
    ["val/accuracy", "Held-out accuracy"],
  ];
  const HEIGHT = 150;

  const having = (name) => data.runs.filter((run) => Object.hasOwn(run.curves, name));

  // A run that trains on its evaluation tasks has no held-out figures.
  function relabeled(name, title) {
    const trained = having(name).filter((run) => having("val/trained_on").includes(run));
    if (!title.startsWith("Held-out ") || !trained.length) return title;
    const figure = title.slice("Held-out ".length);
    if (trained.length === having(name).length) return `Training ${figure}, on the evaluation tasks`;
    return `${title} (training ${figure} for ${trained.map((run) => run.name).join(", ")})`;
  }

  function range(name, least, most) {
    if (name === "mismatch/prob_error") return [1, Math.max(1.01, most + (most - 1) / 10)];
    const margin = (most - least) / 12 || Math.abs(most) / 10 || 0.1;
    return [least >= 0 ? Math.max(0, least - margin) : least - margin, most + margin];
  }

  function draw(card, name, runs) {
    const holder = card.appendChild(element("div"));
    const axis = { stroke: "#626b7a", font: "11px system-ui", grid: { stroke: "#eceef2", width: 1 }, ticks: { show: false } };
    const shown = (_, value, series) => {
      const run = runs[series - 1];
      return figure(value ?? run.curves[name][1].at(-1), 4);
    };
    const options = {
      width: holder.clientWidth,
      height: HEIGHT,
      cursor: { sync: { key: "steps" }, y: false },
      scales: {
        x: { time: false, range: (_, least, most) => (least === most ? [least - 1, most + 1] : [least, most]) },
        y: { range: (_, least, most) => (least === null ? [0, 1] : range(name, least, most)) },
      },
      axes: [
        { ...axis, size: 22, incrs: [0, 1, 2, 3, 4, 5, 6].flatMap((n) => [1, 2, 5].map((x) => x * 10 ** n)) },
        { ...axis, size: 52, space: 24, values: (_, ticks) => ticks.map((tick) => figure(tick, 5)) },
      ],
      series: [
        { label: "step", value: (_, step) => step ?? "last" },
        ...runs.map((run) => ({ label: run.name, stroke: run.color, width: 1.75, spanGaps: true, value: shown, points: { size: 4, fill: run.color } })),
      ],
    };
    const chart = new uPlot(options, uPlot.join(runs.map((run) => run.curves[name])), holder);
    new ResizeObserver(() => holder.clientWidth && chart.setSize({ width: holder.clientWidth, height: HEIGHT })).observe(holder);
  }

  function fill(grid, charts) {
    const cards = charts.map(([name, title]) => {
      const card = element("div", "chart", element("h3", "", relabeled(name, title)));
      card.title = card.dataset.metric = name;
      return grid.appendChild(card);
    });
    charts.forEach(([name, , why], n) => (having(name).length ? draw(cards[n], name, having(name)) : cards[n].append(element("div", "empty", why))));
  }

  const offline = data.runs.map((run) => ["sft", "dpo", "reward_model"].includes(run.algorithm));
  const wanted = [...(offline.includes(false) ? LEADING : []), ...(offline.includes(true) ? OFFLINE : [])];
  const leading = wanted.filter(([name, , why]) => why || having(name).length);
  const others = [...new Set(data.runs.flatMap((run) => Object.keys(run.curves)))].filter((name) => !leading.some(([other]) => other === name));

  fill(byId("charts"), leading);
  byId("more").addEventListener("toggle", () => fill(byId("more-charts"), others.sort().map((name) => [name, name])), { once: true });
  byId("curves-note").append(
    "Drag to zoom, and double-click to go back.",
    data.runs.some((run) => run.thinned) ? " In a long run, a point is the mean of the steps since the last." : "",
  );
}
