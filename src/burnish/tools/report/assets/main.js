// Renders the data that the page embeds. With `burnish report --watch` there is none, and the page polls its server.

const POLL_MILLISECONDS = 2000;
// The pause is at least this many times as long as the last request, so that reading a large run leaves the CPU to training.
const POLL_BACKOFF = 5;

const groupList = new GroupList();

function renderReport(report) {
  renderOverview(report);
  renderCharts(report);
  groupList.update(report);
}

// Renders new data, and scrolls so that the section that is being read stays where it was on the screen.
async function renderInPlace(report) {
  const anchor = scrollY > 0 && [...document.querySelectorAll("section")].find((section) => section.getBoundingClientRect().bottom > innerHeight / 2);
  const top = anchor && anchor.getBoundingClientRect().top;
  renderReport(report);
  await null; // uPlot lays out a new chart in a microtask.
  if (anchor) scrollBy(0, anchor.getBoundingClientRect().top - top);
}

async function pollForever() {
  let version = "";
  for (;;) {
    const started = performance.now();
    const pause = () => Math.min(Math.max(POLL_MILLISECONDS, POLL_BACKOFF * (performance.now() - started)), 60_000);
    try {
      const response = await fetch("data.json", { headers: { "If-None-Match": version } });
      if (response.ok) {
        await renderInPlace(await response.json());
        version = response.headers.get("ETag");
      } else if (response.status !== 304) throw new Error(await response.text());
      showFreshness(`Live, checked at ${new Date().toLocaleTimeString()}, and again in ${Math.round(pause() / 1000)} s`, false);
    } catch (error) {
      showFreshness(`Not updating: ${error.message} (is burnish report --watch still running?)`, true);
    }
    await new Promise((resolve) => setTimeout(resolve, pause()));
  }
}

function showFreshness(text, isStale) {
  setChildren(byId("freshness"), text);
  byId("freshness").classList.toggle("stale", isStale);
}

const embeddedReport = JSON.parse(byId("data").textContent);
if (embeddedReport) {
  renderReport(embeddedReport);
  showFreshness(`Written ${embeddedReport.written}`, false);
} else {
  showFreshness("Loading", false);
  pollForever();
}
