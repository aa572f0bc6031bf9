// The static sections: each run's status, verdict and diagnoses, where its time went, and its settings.

const PHASE_COLORS = {
  updating: "#2563b0",
  evaluating: "#9aa3b2",
  "waiting for environments": "#eac54f",
  "waiting for grades": "#a21caf",
  "sending weights": "#15803d",
};
const formatPercent = (share) => `${Math.round(100 * share)}%`;
const SAMPLER_METRICS = {
  batch_size: (size) => `mean batch size ${formatNumber(size)}`,
  occupancy: (share) => `occupancy ${formatPercent(share)}`,
  prefix_hits: (share) => `prefix cache hits ${formatPercent(share)}`,
  preemptions: (count) => plural(count, "preemption"),
  cache_usage: (share) => `peak KV cache usage ${formatPercent(share)}`,
};

function renderOverview(report) {
  const names = report.runs.map((run) => run.name);
  const wasOpen = [...byId("runs").children].map((card) => card.querySelector("details")?.open);
  document.title = `${names.join(", ")}: Burnish report`;
  setChildren(byId("runs"), report.runs.map((run, index) => runCard(run, index, wasOpen[index])));
  setChildren(byId("phases"), report.runs.map(timeBar));
  renderIfChanged(byId("settings-tables"), [report.settings, report.uncompared], () => settingsTables(report, names));
}

// Shows the text between backticks as code.
const withInlineCode = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", "", part) : part));

function findingBox(finding) {
  const steps = finding.first === finding.last ? `at step ${finding.first}` : `from step ${finding.first} to ${finding.last}`;
  return element(
    "div",
    finding.ongoing ? "finding ongoing" : "finding",
    element("h3", "", `${finding.title} `, note(finding.ongoing ? `since step ${finding.first}` : `${steps}, but no longer`)),
    element("p", "", withInlineCode(`${finding.evidence} ${finding.remedy}`)),
  );
}

function runCard(run, index, showsEarlierFindings) {
  const { state, label, explanation } = run.status;
  const origin = run.fork ? `, forked from ${run.fork.parent} at step ${run.fork.step}` : "";
  const summary = `${run.algorithm} on ${run.model}${origin}, step ${run.step} of ${run.steps}`;
  const ongoing = run.findings.filter((finding) => finding.ongoing).map(findingBox);
  const earlier = run.findings.filter((finding) => !finding.ongoing).map(findingBox);
  const details = element("details", "", element("summary", "", `Earlier diagnoses: ${earlier.length}`), earlier);
  details.open = Boolean(showsEarlierFindings);
  return element(
    "div",
    `run ${state}`,
    element("h3", "", swatch(runColor(index)), `${run.name} `, element("span", "status", label), " ", note(summary)),
    explanation && element("p", "ending", withInlineCode(explanation)),
    run.code_changes && element("p", "code-changes", withInlineCode(run.code_changes)),
    element("p", "verdict", run.verdict, !run.findings.length && !explanation && note(" No diagnosis applies.")),
    ongoing,
    earlier.length > 0 && details,
  );
}

function formatDuration(seconds) {
  if (seconds < 120) return `${formatNumber(seconds, 2)} s`;
  return seconds < 7200 ? `${formatNumber(seconds / 60, 2)} min` : `${formatNumber(seconds / 3600)} h`;
}

function timeBar(run) {
  const phases = Object.entries(run.seconds);
  const total = phases.reduce((sum, [, seconds]) => sum + seconds, 0);
  const color = (phase) => PHASE_COLORS[phase] ?? "#d9730d";
  const segments = phases.map(([phase, seconds]) => {
    const segment = element("div");
    Object.assign(segment.style, { flex: String(seconds / total), background: color(phase) });
    return segment;
  });
  const legend = phases.map(([phase, seconds]) => note(swatch(color(phase)), `${phase} ${formatPercent(seconds / total)}, ${formatDuration(seconds)}`));
  const line = (title, items) => items.length > 0 && element("p", "note", `${title}: ${items.join(", ")}.`);
  return element(
    "div",
    "phases",
    element("h3", "", `${run.name} `, note(formatDuration(total))),
    element("div", "bar", segments),
    element("div", "legend", legend),
    line("In the background", Object.entries(run.background_seconds).map(([phase, seconds]) => `${phase} ${formatDuration(seconds)}`)),
    line("Sampler", Object.entries(run.sampler).map(([name, value]) => SAMPLER_METRICS[name](value))),
  );
}

function settingsTable(title, rows, columns) {
  const tableRow = (tag, cells) => element("tr", "", cells.map((cell) => element(tag, "", cell)));
  const body = rows.map(({ key, values }) => tableRow("td", [element("code", "", key), ...values.slice(0, columns.length)]));
  return rows.length > 0 && element("div", "scrolls", element("table", "settings", tableRow("th", [title, ...columns]), body));
}

function settingsTables({ settings, uncompared }, names) {
  const differing = settings.filter((row) => row.differs);
  const shared = settings.filter((row) => !row.differs);
  const noDifference = uncompared.length
    ? `No difference was found, but these could not be compared: ${uncompared.join("; ")}.`
    : "The runs have the same settings, data, initial model and code.";
  const limit = "Files, environment variables and servers that your code reads when it is called are not compared.";
  return [
    settingsTable("Differences", differing, names),
    names.length > 1 && element("p", "", !differing.length && `${noDifference} `, limit),
    settingsTable("Changed from the default", shared, [names.length > 1 ? "In all the runs" : ""]),
  ];
}
