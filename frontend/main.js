import { keepScroll } from "./lib/scroll.js";
import { startTheme } from "./lib/theme.js";
import { watchFailedAlerts } from "./parts/failed-alerts.js";
import { showViewer } from "./parts/viewer.js";
import { showCompare } from "./views/compare.js";
import { showExplain } from "./views/explain.js";
import { showFinding } from "./views/finding.js";
import { showGpus } from "./views/gpus.js";
import { showHours } from "./views/hours.js";
import { showRun } from "./views/run.js";
import { showRuns } from "./views/runs.js";

const main = /** @type {HTMLElement} */ (document.querySelector("main"));
const path = location.pathname.slice(new URL(document.baseURI).pathname.length);
const [section, runId, , findingId] = path.split("/");

startTheme();
keepScroll();
document.querySelector(`[data-view="${section || "runs"}"]`)?.setAttribute("aria-current", "page");
if (findingId) showFinding(main, runId, findingId);
else if (runId) showRun(main, runId);
else if (section === "gpus") showGpus(main);
else if (section === "hours") showHours(main);
else if (section === "compare") showCompare(main);
else if (section === "explain") showExplain(main);
else showRuns(main);
watchFailedAlerts(main, runId);
showViewer();
