import { button, el, emptyState, render, select, table } from "../lib/dom.js";
import { counted, number } from "../lib/format.js";
import { follow } from "../lib/live.js";
import {
  numberParameter,
  onAddressChange,
  parameter,
  pushParameters,
  setParameters,
  setTitle,
} from "../lib/page.js";
import { fold } from "../lib/search.js";
import { simulatedTag } from "../parts/badges.js";
import { act, gpuRow, HEADINGS, signature } from "../parts/gpu-row.js";
import { viewer } from "../parts/viewer.js";

/** @typedef {import("../api.d.ts").FleetGpu} FleetGpu */
/** @typedef {import("../api.d.ts").Fleet} Fleet */

const HOSTS_AT_A_TIME = 12;

/** @param {FleetGpu} gpu */
const isInUse = (gpu) => gpu.state === "in_use" || gpu.state === "occupied";

/** @param {FleetGpu} gpu */
const isFree = (gpu) => gpu.state === "free" && !gpu.concern;

/** By the address's `show`. Only the last has retired hosts. */
const FILTERS = new Map(
  /** @type {[string, [string, (gpu: FleetGpu) => unknown]][]} */ ([
    ["", ["All", () => true]],
    ["check", ["To check", (gpu) => gpu.concern]],
    ["used", ["In use", isInUse]],
    ["free", ["Free", isFree]],
    ["unknown", ["Unknown", (gpu) => ["no_contact", "partly_seen", "unseen"].includes(gpu.state)]],
    ["retired", ["Retired", () => true]],
  ]),
);

/** @param {FleetGpu} gpu */
const trouble = ({ concern }) => (concern ? 1 + Number(concern.weight === "critical") : 0);

/** Then hosts whose run lost contact, and those that report. @param {FleetGpu} gpu */
const urgency = (gpu) => 4 * trouble(gpu) + (gpu.state === "no_contact" ? 2 : +gpu.is_reported);

/** @param {FleetGpu} gpu @param {string[]} words */
function matches(gpu, words) {
  const known = [
    gpu.host,
    gpu.name,
    ...gpu.users.flatMap((run) => [run.name, run.owner]),
    ...gpu.faults.map((fault) => fault.label),
  ];
  const [text, uuid] = [fold(known.join(" ")), fold(gpu.uuid)];
  // A few digits are in many a UUID.
  return words.every((word) => text.includes(word) || (word.length >= 8 && uuid.includes(word)));
}

/** @param {string} host @param {FleetGpu[]} shown @param {Fleet} fleet */
function hostCard(host, shown, { gpus, retired, now }) {
  const own = gpus.filter((gpu) => gpu.host === host);
  const rows = shown.toSorted((a, b) => trouble(b) - trouble(a));
  const retirement = retired.find((one) => one.host === host);
  const [label, done] = retirement ? ["Bring back", "is back"] : ["Retire", "is retired"];
  const change = () =>
    act("api/ui/hosts/retire", { host, retired: !retirement }, `${host} ${done}`);
  const isActive = own.some((gpu) => gpu.is_reported || isInUse(gpu));
  const tally = isActive
    ? `${own.filter(isInUse).length} of ${counted(own.length, "GPU")} in use`
    : `${counted(own.length, "GPU")}, not reported now`;
  return el(
    "section.card.flush.fleet",
    { "data-key": host },
    el(
      "div.section-head",
      {},
      el("h2", {}, host),
      el("span.muted", {}, retirement ? signature("Retired", retirement) : tally),
      own.some((gpu) => gpu.simulated) && simulatedTag(),
      viewer.is_server_admin &&
        !isActive &&
        button(label, change, { class: "quiet", "aria-label": `${label} ${host}` }),
    ),
    table(
      `GPUs of ${host}`,
      HEADINGS,
      rows.map((gpu) => gpuRow(gpu, now)),
      rows.map((gpu) => gpu.uuid),
    ),
  );
}

/** @param {HTMLElement} main */
export function showGpus(main) {
  const [head, filters, list] = [el("div.page-head"), el("div.actions"), el("div")];
  /** @type {Fleet} */
  let fleet = { gpus: [], retired: [], now: 0, behind: null };
  const search = /** @type {HTMLInputElement} */ (
    el("input", {
      type: "search",
      placeholder: "Search by host, model, UUID, run or fault",
      "aria-label": "Search GPUs",
      value: parameter("search"),
      oninput: (/** @type {any} */ { target }) =>
        setParameters({ search: target.value, hosts: null }),
    })
  );
  const toolbar = el("div.toolbar", { hidden: true }, search, filters);
  main.replaceChildren(head, toolbar, list);

  /** @param {FleetGpu[]} gpus those that are not retired */
  function showHead(gpus) {
    const faulty = gpus.filter(trouble).length;
    setTitle("GPUs", faulty ? `${faulty} to check` : "");
    const hosts = counted(new Set(gpus.map((gpu) => gpu.host)).size, "host");
    const tally = [
      `${counted(gpus.length, "GPU")} on ${hosts}`,
      `${number(gpus.filter(isInUse).length)} in use`,
      `${number(gpus.filter(isFree).length)} free`,
      `${faulty || "none"} to check`,
    ].join(" · ");
    render(head, el("div", {}, el("h1", {}, "GPUs"), gpus.length > 0 && el("p.muted", {}, tally)));
  }

  /** @param {FleetGpu[]} gpus */
  function hostCards(gpus) {
    /** @type {Map<string, FleetGpu[]>} */
    const byHost = new Map();
    for (const gpu of gpus) byHost.set(gpu.host, [...(byHost.get(gpu.host) ?? []), gpu]);
    const worst = (/** @type {FleetGpu[]} */ own) => Math.max(...own.map(urgency));
    const hosts = [...byHost].sort(([, a], [, b]) => worst(b) - worst(a));
    const count = Math.floor(numberParameter("hosts") ?? 0) || HOSTS_AT_A_TIME;
    const more = button(`Show more (${counted(hosts.length - count, "host")} left)`, () =>
      setParameters({ hosts: count + HOSTS_AT_A_TIME }),
    );
    return [
      ...hosts.slice(0, count).map(([host, own]) => hostCard(host, own, fleet)),
      hosts.length > count && el("div.pager", {}, more),
    ];
  }

  function show() {
    const retired = new Set(fleet.retired.map(({ host }) => host));
    showHead(fleet.gpus.filter((gpu) => !retired.has(gpu.host)));
    toolbar.hidden = !fleet.gpus.length;
    const words = fold(parameter("search")).split(/\s+/).filter(Boolean);
    const found = fleet.gpus.filter((gpu) => matches(gpu, words));
    const chosen = FILTERS.has(parameter("show")) ? parameter("show") : "";
    const groups = [...FILTERS].map(([name, [label, test]]) => {
      const gpus = found.filter((g) => retired.has(g.host) === (name === "retired") && test(g));
      return { name, label, gpus };
    });
    /** @type {[string, string][]} */
    const options = groups.map((one) => [one.name, `${one.label} (${number(one.gpus.length)})`]);
    render(
      filters,
      select("Show", options, chosen, (name) => pushParameters({ show: name, hosts: null })),
    );
    const shown = groups.find(({ name }) => name === chosen)?.gpus ?? [];
    const why = "A GPU appears here once a monitored job has run on a host with an NVIDIA driver.";
    const empty = fleet.gpus.length ? emptyState("No GPU matches") : emptyState("No GPUs yet", why);
    render(list, shown.length ? hostCards(shown) : empty);
  }

  onAddressChange(() => {
    if (search.value !== parameter("search")) search.value = parameter("search");
    show();
  });
  follow("api/ui/live/gpus", {}, (data) => {
    fleet = data;
    show();
  });
}
