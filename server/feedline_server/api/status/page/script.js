// Shows /status.json and /samples.json. Whatever comes from them goes into the page as text nodes, never as markup.

const SECONDS = 120, SMOOTHING = 5, MOST_TRAINERS = 50, CAUSES = ["storage", "decode", "network"];
const byId = (id) => document.getElementById(id);
let latest = null, samplesOf = null, pointed = null, unlock = null;

// ---- Text and nodes

const number = (value) => value.toLocaleString("en-US", value >= 10 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 2 });
const percent = (share) => `${Math.round(100 * share)}%`;
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

function size(bytes) {
  const power = Math.min(Math.max(Math.floor(Math.log10(bytes) / 3), 0), 4);
  return `${number(bytes / 1000 ** power)} ${["bytes", "KB", "MB", "GB", "TB"][power]}`;
}

function duration(seconds) {
  const [length, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([length]) => seconds >= 2 * length) ?? [1, "s"];
  return `${Math.round(seconds / length)} ${unit}`;
}

const present = (children) => children.flat().filter(Boolean);

/** `kind` is a tag with any classes, as in "p.quiet". */
function node(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...present(children));
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...present(children));
  return made;
}

function styled(made, property, value) {
  made.style.setProperty(property, value);
  return made;
}

const bar = (...parts) => node("div.bar", parts.map(([kind, share]) => styled(node(kind), "width", `${100 * share}%`)));
const row = (kind, cell, cells) => node(kind, cells.map((content) => node(cell, content)));
const table = (heads, rows) => node("table", node("thead", heads && row("tr", "th", heads)), node("tbody", rows));

/** Leaves a part alone while it says the same, so that a selection, the focus or a scrollbar in it stays. */
function fill(id, ...children) {
  const fresh = byId(id).cloneNode();
  fresh.append(...present(children));
  if (!fresh.isEqualNode(byId(id))) byId(id).replaceChildren(...fresh.childNodes);
}

// ---- The server and the verdict

function showServer(server) {
  const processes = server.processes_serving === server.processes ? "" : `${server.processes_serving} of `;
  const facts = [
    `up for ${duration(server.uptime_seconds)}`,
    `${server.busy_threads.toFixed(1)} of ${counted(server.threads, "thread")} busy`,
    server.processes > 1 && `${processes}${server.processes} processes`,
    server.device === "gpu" && "on the GPU",
  ];
  fill("server", node("li.dot.fed", server.address), present(facts).map((fact) => node("li", fact)));
}

function showVerdict(verdict, trainers) {
  byId("main").hidden = false;
  byId("verdict").className = `card ${verdict.state}`;
  document.title = `${verdict.headline} · Feedline`;
  fill("headline", verdict.headline);
  fill("advice", verdict.advice);
  const meant = trainers.filter((each) => each.is_active && each.bottleneck && (each.bottleneck === "nothing") === (verdict.state === "fed"));
  if (!verdict.bottleneck || !meant.length) return fill("split");
  const waits = CAUSES.map((cause) => [cause, cause, mean(meant.map((each) => each.wait_by_cause[cause]))]);
  const parts = [["fed", "training", 1 - verdict.wait_fraction], ...waits].filter(([, , share]) => share >= 0.005);
  fill(
    "split",
    node("small", "Where their time goes"),
    bar(...parts.map(([tone, , share]) => [`span.${tone}`, share])),
    node("ul.legend", parts.map(([tone, name, share]) => node(`li.dot.${tone}`, `${name} ${percent(share)}`))),
  );
}

// ---- Charts

const smooth = (values) => values.map((_, at) => mean(values.slice(Math.max(at + 1 - SMOOTHING, 0), at + 1)));

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 1.5, 2, 3, 4, 5, 6, 8, 10].find((step) => step * power >= value);
}

/** The stretches between gaps, as points in a box of 100 by 100 with the present on the right. */
function stretches(values, span, top) {
  const found = [[]];
  values.forEach((value, at) => {
    if (value === null) found.push([]);
    else found.at(-1).push([100 - (100 * (values.length - 1 - at)) / span, 100 - (100 * value) / top]);
  });
  return found.filter((points) => points.length > 1);
}

/** Each line has a `tone`, a `name` and its `values`, one a second. */
function showChart(id, title, aside, lines, format, least) {
  const length = lines[0].values.length, span = Math.min(Math.max(length - 1, 30), SECONDS);
  const top = roundUp(Math.max(least, ...lines.flatMap((line) => line.values)));
  const ago = pointed === null ? 0 : Math.min(Math.round((1 - pointed) * span), length - 1);
  const reading = ({ tone, name, values }) => {
    const value = values[length - 1 - ago] ?? null;
    return node("span", node("b", value === null ? "–" : format(value)), node(lines.length > 1 ? `small.dot.${tone}` : "small", name));
  };
  const paths = ({ tone, values }) => stretches(values, span, top).flatMap((points) => [
    shape("path", { class: `area ${tone}`, d: `M${points[0][0]},100 ${points.join(" ")} V100` }),
    shape("path", { class: `line ${tone}`, d: `M${points.join(" ")}` }),
  ]);
  fill(
    id,
    node("h2", title, node("small", ago ? `${ago} s ago` : aside)),
    node("p.readings", lines.map(reading)),
    node("p.axis", format(top)),
    shape(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": `${title} over the last ${span} seconds` },
      shape("path", { class: "rule", d: "M0,0 H100 M0,50 H100 M0,100 H100" }),
      lines.flatMap(paths),
      ago && shape("path", { class: "cursor", d: `M${100 - (100 * ago) / span},0 V100` }),
    ),
    node("p.axis", node("span", `${span} s ago`), node("span", "now")),
  );
}

function showCharts({ history, tokens_per_second }) {
  const gigabits = `${number(8e-9 * (smooth(history.bytes_per_second).at(-1) ?? 0))} Gbit/s`;
  const queues = ["pending", "ready"].map((name) => ({ tone: name, name, values: history[name] }));
  const samples = smooth(history.samples_per_second);
  const [name, values, aside] = tokens_per_second === null
    ? ["samples/s", samples, gigabits]
    : ["tokens/s", smooth(history.tokens_per_second), `${number(samples.at(-1) ?? 0)} samples/s · ${gigabits}`];
  showChart("throughput", "Throughput", aside, [{ tone: "sent", name, values }], number, 10);
  showChart("queues", "Queue depth", "batches", queues, number, 4);
  showChart("waiting", "Waiting for data", "trainers' mean", [{ tone: "wait", name: "of the time", values: history.wait_fraction }], percent, 1);
}

// ---- A pipeline's cache, trainers, sources, schema and bad samples

function showWarming({ warming }) {
  if (!warming) return fill("warming");
  if (warming.error) return fill("warming", node("h2", node("span.dot.failed", "Cannot be served")), node("code", warming.error));
  const facts = [
    `${number(warming.done)}${warming.total === null ? "" : ` of ${number(warming.total)}`} ${warming.unit}`,
    `${number(warming.samples_per_second)} samples/s`,
    `${size(warming.stored_bytes)}${warming.projected_bytes === null ? "" : ` of about ${size(warming.projected_bytes)}`} on disk`,
    warming.seconds_left !== null && `${duration(warming.seconds_left)} left`,
  ];
  const share = warming.total ? warming.done / warming.total : 0;
  fill("warming", node("h2", "Warming", node("small", warming.what)), bar(["span", share]), node("small", present(facts).join(" · ")));
}

function trainerRow(trainer, samples) {
  const who = [node("div", trainer.tag || trainer.id.slice(0, 8)), node("small", `rank ${trainer.rank} of ${trainer.world_size}`)];
  const place = [
    node("small", `epoch ${trainer.epoch} · ${samples ? percent(trainer.position / samples) : `sample ${number(trainer.position)}`}`),
    samples && bar(["span", trainer.position / samples]),
  ];
  if (!trainer.is_active) return row("tr.silent", "td", [who, place, "–", `silent for ${duration(trainer.silent_seconds)}`]);
  if (!trainer.bottleneck) return row("tr", "td", [who, place, "–", "–"]);
  const cause = trainer.bottleneck === "nothing" ? "" : ` ${trainer.bottleneck}`;
  const wait = node(`span.pill.${trainer.bottleneck}`, percent(trainer.wait_fraction) + cause);
  return row("tr", "td", [who, place, number(trainer.samples_per_second), wait]);
}

function showTrainers({ trainers, num_samples }) {
  const rows = trainers.slice(0, MOST_TRAINERS).map((trainer) => trainerRow(trainer, num_samples));
  const more = trainers.length - rows.length;
  fill("trainer-count", trainers.length && number(trainers.length));
  fill(
    "trainers",
    rows.length ? table(["Run", "Position", "Samples/s", "Waits"], rows) : node("p.quiet", "None is reading this pipeline."),
    more && node("p.quiet", `And ${number(more)} more, which wait no longer than these.`),
  );
}

function showSources({ sources, tokens_per_second }) {
  if (!sources.length) return fill("sources");
  const unit = tokens_per_second === null ? "Samples" : "Tokens";
  const rows = sources.map((each) => row("tr", "td", [
    each.name,
    each.share === null ? "–" : [node("small", `${(100 * each.share).toFixed(1)}%`), bar(["span", each.share])],
    number(each[`${unit.toLowerCase()}_per_second`]),
  ]));
  fill("sources", node("h2", "Sources", node("small", "over the last 10 s")), table(["Source", "Share", `${unit}/s`], rows));
}

function showSchema({ outputs, more_outputs, notes }) {
  const rows = outputs.map((each) => row("tr", "td", [node("small", each.is_label ? "label" : "feature"), each.name, node("code", each.type)]));
  const lines = [more_outputs && `And ${counted(more_outputs, "more field")}.`, !rows.length && "Not known yet.", ...notes];
  fill("schema", table(null, rows), present(lines).map((line) => node("p.quiet", line)));
}

function showBad({ bad_samples, bad_samples_met }) {
  const items = bad_samples.map((bad) => node("li", node("code", bad.key), node("span.pill.failed", bad.reason), node("small", bad.cause)));
  fill("bad-count", bad_samples_met && `met ${counted(bad_samples_met, "time")}`);
  fill("bad", items.length ? node("ul", items) : node("p.quiet", "None so far."));
}

// ---- Samples

function tile({ key, label, pictures, legend, values }) {
  const images = pictures.map((src) => Object.assign(node("img"), { src, alt: label || key }));
  const classes = legend.map(([name, colour]) => styled(node("li.dot", name), "--tone", colour));
  const caption = node(
    "figcaption",
    label && node("b", label),
    classes.length && node("ul.legend", classes),
    values.slice(0, 2).map(([name, value]) => node("small", `${name}: ${value}`)),
    node("small", key),
  );
  return Object.assign(node("figure", node("div.views", images), caption), { title: present([key, label]).join("\n") });
}

function sampleNodes({ samples, note }) {
  if (!samples.length) return node("p.quiet", note);
  const views = samples[0].pictures.length, labelled = samples.some((each) => each.label);
  if (views) return node(views > 1 ? "div.grid.wide" : "div.grid", samples.map(tile));
  const cells = ({ key, label, values }) => [node("small", key), ...(labelled ? [node("b", label)] : []), ...values.map(([, value]) => value)];
  const heads = ["sample", ...(labelled ? ["class"] : []), ...samples[0].values.map(([name]) => name)];
  return node("div.rows", table(heads, samples.map((each) => row("tr", "td", cells(each)))));
}

async function showSamples(pipeline, others) {
  const asked = (samplesOf = identity(pipeline));
  clearTimeout(unlock);
  byId("others").disabled = true;
  if (!others) fill("samples", node("p.quiet", "Drawing samples…"));
  const query = new URLSearchParams({ pipeline: pipeline.name, ...(others && { others: "" }) });
  const preview = await get(`samples.json?${query}`, 60).catch((error) => ({ samples: [], note: error.message }));
  if (asked !== samplesOf) return;
  fill("samples", sampleNodes(preview));
  unlock = setTimeout(() => (byId("others").disabled = false), 1000 * (preview.seconds_until_others ?? 0));
}

/** Changes when other samples are called for: with another pipeline, once a cache is full, or after a reload. */
const identity = ({ name, warming, outputs, summary }) => JSON.stringify(warming ? [name] : [name, outputs, summary]);

// ---- The page

const anchor = (pipeline) => `#${encodeURIComponent(pipeline.name)}`;

/** The one that the address names; or else the verdict's, which then stays so that the page does not jump. */
function chosen() {
  const { pipelines, verdict } = latest;
  const name = samplesOf ? JSON.parse(samplesOf)[0] : verdict.pipeline;
  const asked = new URLSearchParams(`name=${location.hash.slice(1)}`).get("name");
  return pipelines.find((each) => each.name === asked) ?? pipelines.find((each) => each.name === name) ?? pipelines[0];
}

function showAll() {
  const { verdict, servers, pipelines } = latest, pipeline = chosen();
  showServer(servers[0]);
  showVerdict(verdict, pipelines.find((each) => each.name === verdict.pipeline)?.trainers ?? []);
  if ((byId("pipeline").hidden = !pipeline)) return;
  const tab = (each) => Object.assign(node(`a.dot.${each.verdict.state}`, each.name), { href: anchor(each), ariaCurrent: each === pipeline ? "true" : null });
  const own = pipeline.name !== verdict.pipeline && pipeline.verdict.state !== "idle" && !pipeline.warming && pipeline.verdict;
  fill("tabs", pipelines.map(tab));
  fill("summary", pipeline.summary, own && ` · ${own.headline} ${own.advice}`);
  for (const show of [showWarming, showCharts, showTrainers, showSources, showSchema, showBad]) show(pipeline);
  if (identity(pipeline) !== samplesOf) showSamples(pipeline, false);
}

async function get(route, seconds) {
  // Not a relative address, which fetch refuses if the page's own holds a password.
  const address = new URL(route, location.origin + location.pathname);
  const response = await fetch(address, { signal: AbortSignal.timeout(1000 * seconds) }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.ok) return response.json();
  const refused = response.status === 401 || response.status === 403;
  const message = response.status === 503 ? "The server is starting or stopping." : `The server says: ${await response.text()}`;
  throw Object.assign(new Error(message), { refused });
}

async function watch() {
  for (;;) {
    try {
      if (!document.hidden || !latest) {
        latest = await get("status.json", 10);
        byId("pipeline").classList.remove("stale");
        showAll();
      }
    } catch (error) {
      // Asking again with a token that was refused would bring up the browser's prompt every second.
      const advice = error.refused ? "Reload the page to give another token." : "This page keeps trying.";
      showVerdict({ state: "down", headline: error.message, advice }, []);
      byId("pipeline").classList.add("stale");
      fill("server");
      if (error.refused) return;
    }
    await new Promise((resume) => setTimeout(resume, 1000));
  }
}

function point(event) {
  const box = event.currentTarget.querySelector("svg").getBoundingClientRect();
  pointed = event.type === "pointerleave" ? null : Math.min(Math.max((event.clientX - box.left) / box.width, 0), 1);
  showCharts(chosen());
}

for (const chart of document.querySelectorAll(".chart")) chart.onpointermove = chart.onpointerleave = point;
byId("others").onclick = () => showSamples(chosen(), true);
window.onhashchange = () => latest && showAll();
watch();
