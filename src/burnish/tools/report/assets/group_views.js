// The three views of one group (a task and its responses), and the text inside them with its search matches.

const FINISH_LABELS = { length: "truncated", error: "crashed" };

const searchPattern = () => new RegExp(byId("search").value.replace(/[.*+?^${}()|[\]\\]/g, "\\$&"), "giu");
const hasLogprobs = (response) => response.logprobs.some((logprob) => logprob !== null);
const remark = (text) => element("p", "note", text);

// Returns the nodes of each of several consecutive texts, with <mark> around the search matches. A match may span several texts.
function highlightPieces(texts) {
  const matches = byId("search").value ? [...texts.join("").matchAll(searchPattern())] : [];
  let next = 0;
  let offset = 0;
  return texts.map((text) => {
    const nodes = [];
    let done = 0;
    while (next < matches.length && matches[next].index < offset + text.length) {
      const start = matches[next].index - offset;
      const end = start + matches[next][0].length;
      nodes.push(text.slice(done, Math.max(start, 0)), element("mark", "", text.slice(Math.max(start, 0), end)));
      done = end;
      if (end > text.length) break;
      next++;
    }
    offset += text.length;
    return [...nodes, text.slice(done)];
  });
}

const highlight = (text) => highlightPieces([text])[0];

// Shows the images of a prompt or an episode. `urls` holds those that fit in the page.
function imageRow(digests, urls) {
  const images = (digests ?? []).map((digest) =>
    Object.hasOwn(urls, digest)
      ? Object.assign(element("img"), { src: urls[digest], alt: "An image that the model saw" })
      : note("This image is not in the page."),
  );
  return images.length > 0 && element("div", "images", images);
}

function tokenSpans(response) {
  const isDecoded = hasLogprobs(response);
  return highlightPieces(response.texts).map((nodes, index) => {
    const logprob = response.logprobs[index];
    const heading = response.headings?.[index];
    const span = element("span", logprob === null && isDecoded ? "observation" : "", nodes);
    if (logprob !== null) {
      span.style.background = `rgb(245 130 32 / ${(0.75 * (1 - Math.exp(logprob))).toFixed(2)})`;
      span.title = `log-prob ${logprob.toFixed(2)}, probability ${formatNumber(Math.exp(logprob), 2)}`;
    }
    return [heading && element("div", "note branch", heading), span];
  });
}

function responseCard(response, group) {
  const gap = response.reward === null || group.flat ? 0 : response.reward - group.mean;
  const facts = [
    response.reward !== null && response.advantage !== null && `advantage ${formatNumber(response.advantage, 2)}`,
    plural(response.tokens, "token"),
    FINISH_LABELS[response.finish],
    `sample ${response.sample}`,
    response.versions && `sampled by the weights of step ${[...new Set(response.versions)].join(" to ")}`,
  ];
  const digits = distinguishingDigits(group.responses.map((each) => each.reward));
  const reward = element("b", "", response.reward === null ? "not graded" : `reward ${formatNumber(response.reward, digits)}`);
  return element(
    "div",
    `response ${gap > 0 ? "above" : gap < 0 ? "below" : ""}`,
    element("div", "note", reward, `, ${facts.filter(Boolean).join(", ")}`),
    element("div", "text", tokenSpans(response)),
    imageRow(response.images, group.imageUrls),
  );
}

function responseCards(group) {
  const shown = group.responses.length;
  const omission = `This page holds ${shown} of the group's ${group.size} responses, including the best and the worst.`;
  return [shown < group.size && remark(omission), group.responses.map((response) => responseCard(response, group))];
}

function taskBox(group) {
  const field = (label, text) => text && element("div", "", note(`${label}: `), highlight(text));
  return [
    imageRow(group.images, group.imageUrls),
    element("div", "prompt", element("div", "", highlight(group.prompt)), field("Answer", group.answer), field("Data row", group.columns)),
  ];
}

function colorLegend(groups) {
  const decoded = groups.flatMap((group) => group.responses).filter(hasLogprobs);
  return [
    decoded.length > 0 && note("Sampled tokens: likely ", element("span", "scale"), " unlikely"),
    decoded.some((response) => response.logprobs.includes(null)) &&
      note(element("span", "observation", "Observations and prompts"), " came from the environment, a tool or the agent, and are not trained on."),
    groups.some((group) => !group.flat) && note(swatch("#15803d"), "Above or ", swatch("#b91c1c"), "below the group's mean reward"),
  ];
}

const wholeGroupView = (group) => [taskBox(group), responseCards(group)];

function bestAndWorstView(group) {
  const graded = group.responses.filter((response) => response.reward !== null);
  const side = (title, response) => element("div", "", element("h3", "", title), responseCard(response, group));
  if (group.flat) return [taskBox(group), remark("No response got a higher reward than another."), responseCards(group)];
  return [taskBox(group), element("div", "pair", side("Best", graded[0]), side("Worst", graded.at(-1)))];
}

// `visits` are the groups of the same task, in step order. `pickedSteps` stores the reader's choice for each side.
function earlyAndLateView(group, visits, pickedSteps) {
  if (visits[0].step === visits.at(-1).step) {
    const reason = group.task === null ? "This run is from an earlier version of Burnish, which did not record which task a group belongs to." : "This page holds this task at only one step.";
    return [taskBox(group), remark(`${reason} To follow one task over time, choose Evaluation: every evaluation has the same tasks.`), responseCards(group)];
  }
  const digits = distinguishingDigits(visits.map((visit) => visit.mean));
  const sides = [0, visits.length - 1].map((defaultIndex, side) => {
    const options = visits.map((visit, index) => new Option(`Step ${visit.step}, mean reward ${formatNumber(visit.mean, digits)}`, index));
    const picker = element("select", "", options);
    const picked = visits.findIndex((visit) => visit.step === pickedSteps[side]);
    picker.ariaLabel = "Step to compare";
    picker.value = picked < 0 ? defaultIndex : picked;
    const cards = element("div", "", responseCards(visits[picker.value]));
    picker.onchange = () => {
      pickedSteps[side] = visits[picker.value].step;
      setChildren(cards, responseCards(visits[picker.value]));
    };
    return element("div", "", element("div", "controls", picker), cards);
  });
  return [taskBox(group), element("div", "pair", sides)];
}
