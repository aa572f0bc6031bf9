// The searchable list of groups, and its controls. The reader's place survives a change of run and a live update.

const GROUPS_PER_PAGE = 100;
const GROUP_FILTERS = {
  "All groups": () => true,
  "Rewards differ": (group) => !group.flat,
  "Rewards are equal": (group) => group.flat && group.ungraded < group.size,
  "Some truncated": (group) => group.finishes.includes("length"),
  "Some crashed": (group) => group.finishes.includes("error"),
  "Some not graded": (group) => group.ungraded > 0,
};
const GROUP_VIEWS = { "Whole group": wholeGroupView, "Best and worst": bestAndWorstView, "Early and late": earlyAndLateView };

const isSameGroup = (a, b) => a.step === b?.step && a.number === b.number;
const searchableText = (group) => [group.prompt, group.answer, group.columns, ...group.responses.map((response) => response.texts.join(""))].join("\n");

class GroupList {
  runs = [];
  groups = []; // The selected run's training or evaluation groups, in step order.
  matching = []; // Those that pass the step, the filter and the search.
  listed = GROUPS_PER_PAGE;
  selected = null;
  clicked = null; // The group that the reader chose last, which may be another run's.
  wantedStep = null; // The step that the reader chose, which the selected run may lack.
  comparedSteps = [null, null];
  view = "Whole group";

  constructor() {
    const refilter = () => {
      this.listed = GROUPS_PER_PAGE;
      this.renderList();
    };
    setChildren(byId("filter"), Object.keys(GROUP_FILTERS).map((name) => new Option(name)));
    byId("run").onchange = byId("kind").onchange = () => this.loadGroups();
    byId("filter").onchange = byId("search").oninput = refilter;
    byId("step").onchange = () => {
      this.wantedStep = byId("step").value ? Number(byId("step").value) : null;
      this.loadGroups();
    };
    for (const view of Object.keys(GROUP_VIEWS)) {
      byId("views").appendChild(element("button", "", view)).onclick = () => {
        this.view = view;
        this.renderSelected();
      };
    }
  }

  get run() {
    return this.runs[byId("run").value];
  }

  get tables() {
    return this.run.tables[byId("kind").value];
  }

  // The groups of the selected task, at every step that the page holds.
  get visits() {
    const { selected } = this;
    return selected ? this.groups.filter((group) => group === selected || (group.task !== null && group.task === selected.task)) : [];
  }

  update({ runs }) {
    const stepsInView = [this.wantedStep, this.selected?.step, ...this.comparedSteps];
    const tablesInView = this.run ? this.tables.filter((table) => stepsInView.includes(table.step)) : [];
    const names = runs.map((run) => run.name);
    this.runs = runs;
    renderIfChanged(byId("run"), names, () => names.map((name, index) => new Option(name, index)));
    tablesInView.forEach((table) => this.keepTable(table));
    this.loadGroups();
  }

  // As a run grows, the report holds fewer of its early steps. Keep a step that is being read, unless a resume has dropped it.
  keepTable(table) {
    const index = this.tables.findIndex((other) => other.step >= table.step);
    const current = this.tables[index];
    if (current?.step > table.step) this.tables.splice(index, 0, table);
    else if (current?.groups.length < table.groups.length) this.tables[index] = table;
  }

  loadGroups() {
    const steps = this.tables.map((table) => table.step);
    const distance = (step) => Math.abs(step - this.wantedStep);
    const step = this.wantedStep === null || !steps.length ? "" : steps.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    this.groups = this.tables.flatMap((table) => table.groups.map((group) => ({ ...group, step: table.step, imageUrls: this.run.images })));
    renderIfChanged(byId("step"), steps, () => [new Option("All steps", ""), steps.map((each) => new Option(`Step ${each}`, each))]);
    byId("step").value = step;
    setChildren(byId("coverage"), this.describeCoverage(step));
    this.renderList();
  }

  describeCoverage(step) {
    const { tables, groups } = this;
    const stored = this.run.stored[byId("kind").value];
    const isPartial = tables.some((table) => !table.whole);
    const sentences = [
      !stored && "This run has stored no responses of this kind.",
      step !== "" && step !== this.wantedStep && `Step ${this.wantedStep} is not available here, so the nearest is shown.`,
      (isPartial || tables.length < stored) &&
        `This page holds ${isPartial ? "the first groups of " : ""}${tables.length} of ${plural(stored, "step")}. To add a step, run burnish report --step N.`,
      groups.some((group) => group.responses.some((response) => response.tokens)) &&
        !groups.some((group) => group.responses.some(hasLogprobs)) &&
        "Tokens and observations are not marked, because the model's tokenizer.json was not found.",
    ];
    return sentences.filter(Boolean).join(" ");
  }

  renderList() {
    const [step, passes, pattern] = [byId("step").value, GROUP_FILTERS[byId("filter").value], searchPattern()];
    const matchesSearch = (group) => !byId("search").value || searchableText(group).search(pattern) >= 0;
    this.matching = this.groups.filter((group) => (!step || group.step === Number(step)) && passes(group) && matchesSearch(group));
    this.selected = this.findCounterpart(this.clicked);
    this.listed = Math.max(this.listed, this.matching.indexOf(this.selected) + 1);
    setChildren(byId("count"), `${this.matching.length} of ${plural(this.groups.length, "group")}`);

    const list = byId("groups");
    const firstVisible = [...list.children].find((entry) => entry.group && entry.offsetTop >= list.scrollTop);
    const offset = firstVisible && firstVisible.offsetTop - list.scrollTop;
    setChildren(list, this.matching.slice(0, this.listed).map((group) => this.listEntry(group)), this.listed < this.matching.length && this.moreButton());
    const sameEntry = [...list.children].find((entry) => entry.group && isSameGroup(entry.group, firstVisible?.group));
    list.scrollTop = sameEntry ? sameEntry.offsetTop - offset : 0;
    this.renderSelected();
  }

  // Finds the matching group that is most like `previous`: first by step, then by task, then by position.
  findCounterpart(previous) {
    const sameStep = this.matching.filter((group) => group.step === previous?.step);
    const isSameTask = (group) => group.task !== null && group.task === previous?.task;
    return (
      sameStep.find((group) => isSameTask(group) && isSameGroup(group, previous)) ??
      sameStep.find(isSameTask) ??
      sameStep.find((group) => isSameGroup(group, previous)) ??
      sameStep[0] ??
      this.matching.find(isSameTask) ??
      this.matching[0]
    );
  }

  listEntry(group) {
    const facts = [`step ${group.step}`, group.mean === null ? "not graded" : `mean reward ${formatNumber(group.mean, 2)}`, group.flat && group.size - group.ungraded > 1 && "all rewards equal"];
    const entry = element(
      "button",
      "",
      Object.hasOwn(group.imageUrls, group.images[0]) && imageRow(group.images.slice(0, 1), group.imageUrls),
      element("div", "note", facts.filter(Boolean).join(", ")),
      element("div", "question", highlight(group.preview)),
      group.columns && element("div", "note", highlight(group.columns)),
    );
    entry.group = group;
    entry.onclick = () => {
      this.selected = this.clicked = group;
      this.renderSelected();
    };
    return entry;
  }

  moreButton() {
    const button = element("button", "", "Show more");
    button.onclick = () => {
      this.listed += GROUPS_PER_PAGE;
      this.renderList();
    };
    return button;
  }

  renderSelected() {
    const { selected, view } = this;
    const shown = GROUP_VIEWS[view] === earlyAndLateView ? this.visits : [selected].filter(Boolean);
    const inputs = [view, byId("search").value, shown.map((group) => ({ ...group, preview: null, imageUrls: null }))];
    for (const button of byId("views").children) button.ariaPressed = button.textContent === view;
    for (const entry of byId("groups").children) entry.ariaPressed = Boolean(selected) && entry.group === selected;
    setChildren(byId("color-legend"), colorLegend(shown));
    if (!renderIfChanged(byId("group"), inputs, () => selected && GROUP_VIEWS[view](selected, shown, this.comparedSteps))) return;
    // A long prompt or response scrolls inside its box, where the first match may be out of sight.
    for (const box of byId("group").querySelectorAll(".prompt, .text")) {
      box.scrollTop = (box.querySelector("mark")?.offsetTop ?? 0) - box.clientHeight / 2;
    }
  }
}
