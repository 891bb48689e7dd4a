// Written by `make types` from backend/stallwatch_server/api/replies.py.

export type Reply =
  | Anatomy
  | Attempt
  | AttemptHours
  | Band
  | Bar
  | Chart
  | ChosenAlerts
  | ComparedRun
  | Comparison
  | Difference
  | Explanation
  | Facts
  | FailedAlerts
  | Failure
  | Finding
  | Fleet
  | FleetGpu
  | GpuConcern
  | GpuFault
  | GpuFinding
  | GpuMark
  | GpuUser
  | HostMark
  | HoursPage
  | JobLayout
  | Lateness
  | LatenessBand
  | LatenessRow
  | Line
  | Lines
  | ListedFinding
  | ListedHours
  | Location
  | LogLimit
  | Loss
  | LossCurve
  | MeanStep
  | Measure
  | NonFinite
  | NonFiniteValue
  | Output
  | OutputLine
  | PeriodHours
  | PlacedRanks
  | Progress
  | RankTrace
  | Restart
  | RetiredHost
  | Run
  | RunChoices
  | RunDetail
  | RunFinding
  | RunGpu
  | RunHours
  | RunList
  | RunName
  | RunRow
  | Series
  | Signed
  | SignedIn
  | Speed
  | StackGroup
  | StackRequest
  | Stacks
  | Suspect
  | Switch
  | Tally
  | Trace
  | TraceId
  | Traces
  | Training
  | UnknownRun
  | Verdict
  | Worker
  | Thread
  | Frame
  | Error;

export interface Anatomy {
  run: RunName;
  whole: MeanStep | null;
  groups: Bar[];
  bars: Bar[];
  replicas: Bar[];
  lateness: Lateness | null;
}
export interface RunName {
  id: string;
  name: string;
}
export interface MeanStep {
  ranks: number;
  step_ms: number;
  phases: {
    [k: string]: number;
  };
}
export interface Bar {
  lane: string;
  phases: {
    [k: string]: number;
  };
}
export interface Lateness {
  times: number[];
  step_ranges: number[][];
  rows: LatenessRow[];
  bands: LatenessBand[];
  order: "rank" | "stage" | "context" | "tensor" | "expert" | "role" | "host";
  orders: ("rank" | "stage" | "context" | "tensor" | "expert" | "role" | "host")[];
}
export interface LatenessRow {
  first: string;
  last: string;
  percent: (number | null)[];
  latest: string[];
}
export interface LatenessBand {
  label: string;
  rows: number;
  stage_percent: (number | null)[] | null;
}
export interface Attempt {
  number: number;
  state: "running" | "hung" | "no_contact" | "finished" | "failed" | "stopped";
  world_size: number;
  steps: number;
  started_at: number;
  heard_at: number;
}
export interface AttemptHours {
  gpu_hours: Tally;
  cpu_rank_hours: Tally;
  attempt: number;
  resumed_from_step: number | null;
  repeated_steps: number | null;
}
export interface Tally {
  total: number;
  lost: number;
  parts: {
    [k: string]: number;
  };
}
export interface Band {
  low: (number | null)[];
  mean: (number | null)[];
  high: (number | null)[];
  lanes: number;
}
export interface Chart {
  id: string;
  title: string;
  kind: "steps" | "replicas" | "logged" | "gpu" | "gpu_process" | "allocator" | "process" | "host" | "non_finite";
  column: string;
  unit: string;
  limit: string | null;
}
export interface ChosenAlerts {
  keys: number[];
}
export interface ComparedRun {
  run: Run;
  attempt: number | null;
  attempts: number;
  first_step: number | null;
  last_step: number | null;
  basis: string;
  step_ms: number | null;
  phases: {
    [k: string]: number;
  };
  loss: LossCurve | null;
}
export interface Run {
  id: string;
  name: string;
  project: string;
  owner: string | null;
  state: "running" | "hung" | "no_contact" | "finished" | "failed" | "stopped";
  world_size: number;
  steps: number;
  started_at: number;
  heard_at: number;
  muted: boolean;
  tags: string[];
  note: string;
  token_revoked_at: number | null;
}
export interface LossCurve {
  name: string;
  steps: number[];
  values: (number | null)[];
  non_finite_from: number | null;
}
export interface Comparison {
  a: ComparedRun;
  b: ComparedRun;
  speed: Speed;
  measures: Measure[];
  losses: Measure[];
  differences: Difference[];
  setup_note: string;
}
export interface Speed {
  winner: ("a" | "b") | null;
  times_as_fast: number | null;
  unit: ("tokens" | "samples" | "input elements" | "steps") | null;
  title: string;
  notes: string[];
}
export interface Measure {
  name: string;
  a: string | null;
  b: string | null;
  change: string | null;
}
export interface Difference {
  section: "Arguments" | "Code" | "Versions" | "Variables" | "Hardware";
  name: string;
  a: string | null;
  b: string | null;
}
export interface Explanation {
  findings: Finding[];
  summary: string | null;
}
export interface Finding {
  kind: string;
  cause: string | null;
  severity: "info" | "warning" | "critical";
  title: string;
  advice: string;
  evidence: import("./evidence.d.ts").Evidence;
  suspects: Suspect[];
  location: Location | null;
  id: string;
  state: "open" | "resolved";
  began_at: number | null;
  opened_at: number;
  resolved_at: number | null;
  closed_at: number | null;
  closed_as:
    | (
        | "recovered"
        | "explained"
        | "withdrawn"
        | "finished"
        | "failed"
        | "stopped"
        | "killed"
        | "lost"
        | "ended"
        | "restarted"
        | "retried"
      )
    | null;
  acknowledged_at: number | null;
  acknowledged_by: string | null;
  muted: boolean;
  loop_id: string | null;
}
export interface Suspect {
  rank: number | null;
  replica: number | null;
  host: string | null;
  gpu: number | null;
}
export interface Location {
  file: string;
  line: number;
  function: string;
  source: string | null;
}
export interface Facts {
  command: string[];
  directory: string | null;
  git_commit: string | null;
  versions: {
    [k: string]: string;
  };
  variables: {
    [k: string]: string;
  };
}
export interface FailedAlerts {
  alerts: Failure[];
  is_cut: boolean;
  routes: string[];
}
export interface Failure {
  key: number;
  run_id: string | null;
  run_name: string | null;
  owner: string | null;
  finding_id: string | null;
  title: string;
  is_all_clear: boolean;
  is_over: boolean;
  destination: string;
  state: "waiting" | "failed" | "unconfirmed";
  error: string;
}
export interface Fleet {
  now: number;
  behind: string | null;
  gpus: FleetGpu[];
  retired: RetiredHost[];
}
export interface FleetGpu {
  host: string;
  uuid: string;
  index: number;
  name: string | null;
  memory_total_mib: number | null;
  lost: boolean;
  simulated: boolean;
  state: "in_use" | "occupied" | "free" | "no_contact" | "partly_seen" | "unseen" | "lost";
  seen_at: number;
  is_reported: boolean;
  users: GpuUser[];
  has_other_users: boolean;
  readings: {
    [k: string]: number;
  };
  faults: GpuFault[];
  findings: GpuFinding[];
  concern: GpuConcern | null;
  review: Signed | null;
}
export interface GpuUser {
  id: string;
  name: string;
  owner: string | null;
  state: "running" | "hung" | "no_contact" | "finished" | "failed" | "stopped";
}
export interface GpuFault {
  label: string;
  detail: string;
  weight: "good" | "neutral" | "info" | "warning" | "critical";
  at: number;
  runs: RunName[];
}
export interface GpuFinding {
  id: string;
  severity: "info" | "warning" | "critical";
  state: "open" | "resolved";
  title: string;
  opened_at: number;
  run_id: string;
  run_name: string;
}
export interface GpuConcern {
  weight: "good" | "neutral" | "info" | "warning" | "critical";
  labels: string[];
  advice: string;
  latest_at: number;
}
export interface Signed {
  at: number;
  by: string | null;
}
export interface RetiredHost {
  at: number;
  by: string | null;
  host: string;
}
export interface GpuMark {
  uuid: string;
  dealt_with_until: number | null;
}
export interface HostMark {
  host: string;
  retired: boolean;
}
export interface HoursPage {
  gpu_hours: Tally;
  cpu_rank_hours: Tally;
  since: number;
  until: number;
  run_count: number;
  uncounted_runs: number;
  runs: ListedHours[];
  projects: string[];
}
export interface ListedHours {
  id: string;
  name: string;
  gpu_hours: Tally;
  cpu_rank_hours: Tally;
  project: string;
}
export interface JobLayout {
  summary: string;
  places: PlacedRanks[];
}
export interface PlacedRanks {
  role: string | null;
  stage: number | null;
  context: number | null;
  tensor: number | null;
  expert: number | null;
  name: string;
  ranks: number[];
}
export interface Line {
  low: (number | null)[];
  mean: (number | null)[];
  high: (number | null)[];
  lane: string;
}
export interface Lines {
  lines: Line[];
  band: Band | null;
  non_finite: NonFinite[];
  non_finite_values: NonFiniteValue[];
}
export interface NonFinite {
  time: number;
  first_step: number;
  last_step: number;
  lanes: string[];
  lane_count: number;
}
export interface NonFiniteValue {
  time: number;
  step: number;
  lane: string;
  sign: number;
}
export interface ListedFinding {
  kind: string;
  cause: string | null;
  severity: "info" | "warning" | "critical";
  title: string;
  advice: string;
  suspects: Suspect[];
  location: Location | null;
  id: string;
  state: "open" | "resolved";
  began_at: number | null;
  opened_at: number;
  resolved_at: number | null;
  closed_at: number | null;
  closed_as:
    | (
        | "recovered"
        | "explained"
        | "withdrawn"
        | "finished"
        | "failed"
        | "stopped"
        | "killed"
        | "lost"
        | "ended"
        | "restarted"
        | "retried"
      )
    | null;
  acknowledged_at: number | null;
  acknowledged_by: string | null;
  muted: boolean;
  loop_id: string | null;
  attempt: number;
  current: boolean;
  closing: string | null;
  cost: string | null;
}
export interface LogLimit {
  max_mib: number;
}
export interface Loss {
  name: string;
  step: number;
  value: number | null;
}
export interface Output {
  lines: OutputLine[];
  has_earlier: boolean;
  has_later: boolean;
  has_removed: boolean;
  matches: number | null;
  has_more_matches: boolean;
}
export interface OutputLine {
  at_us: number;
  text: string;
  is_stderr: boolean;
  left_out: number;
  ranks: number[][];
  alike: number;
}
export interface PeriodHours {
  gpu_hours: Tally;
  cpu_rank_hours: Tally;
  since: number;
  until: number;
  run_count: number;
  uncounted_runs: number;
  runs: ListedHours[];
}
export interface Progress {
  summary: string;
  basis: string;
  share: number | null;
  of_epoch: boolean;
  left: string | null;
  left_s: number | null;
}
export interface RankTrace {
  rank: number;
  state: "waiting" | "ready" | "declined";
  size_bytes: number | null;
  reason: string | null;
}
export interface Restart {
  attempt: number;
  finding_id: string;
  title: string;
  fault_at: number;
  found_at: number;
  started_at: number;
  next_step_at: number | null;
}
export interface RunChoices {
  now: number;
  behind: string | null;
  runs: Run[];
  matches: number;
}
export interface RunDetail {
  now: number;
  behind: string | null;
  run: Run;
  verdict: Verdict;
  findings: RunFinding[];
  attempts: number;
  attempt: Attempt | null;
  workers: Worker[];
  silent_after_s: number;
  layout: JobLayout | null;
  gpus: RunGpu[];
  lost_batches: number;
  restarts: Restart[];
  failing_rules: string[];
  charts: Chart[];
  series: {
    [k: string]: string[];
  };
  non_finite: {
    [k: string]: number;
  };
  training: Training;
  facts: Facts | null;
}
export interface Verdict {
  tone: "good" | "neutral" | "info" | "warning" | "critical";
  title: string;
  finding_id: string | null;
  advice: string | null;
  is_paused: boolean;
}
export interface RunFinding {
  kind: string;
  cause: string | null;
  severity: "info" | "warning" | "critical";
  title: string;
  advice: string;
  evidence: import("./evidence.d.ts").Evidence;
  suspects: Suspect[];
  location: Location | null;
  id: string;
  state: "open" | "resolved";
  began_at: number | null;
  opened_at: number;
  resolved_at: number | null;
  closed_at: number | null;
  closed_as:
    | (
        | "recovered"
        | "explained"
        | "withdrawn"
        | "finished"
        | "failed"
        | "stopped"
        | "killed"
        | "lost"
        | "ended"
        | "restarted"
        | "retried"
      )
    | null;
  acknowledged_at: number | null;
  acknowledged_by: string | null;
  muted: boolean;
  loop_id: string | null;
  attempt: number;
  current: boolean;
  closing: string | null;
  cost: string | null;
}
export interface Worker {
  rank: number;
  condition: string | null;
  replica: number | null;
  gpus: number[];
  host: string | null;
  phase: string | null;
  phase_s: number;
  step: number | null;
  heard_at: number | null;
}
export interface RunGpu {
  host: string;
  uuid: string;
  index: number;
  name: string | null;
  memory_total_mib: number | null;
  lost: boolean;
  simulated: boolean;
  used: boolean;
}
export interface Training {
  progress: Progress | null;
  loss: Loss | null;
  tokens_per_s: number | null;
}
export interface RunHours {
  gpu_hours: Tally;
  cpu_rank_hours: Tally;
  counted_until: number | null;
  attempts: AttemptHours[];
}
export interface RunList {
  now: number;
  behind: string | null;
  runs: RunRow[];
  counts: {
    [k: string]: number;
  };
  matches: number;
  page_size: number;
  projects: string[];
}
export interface RunRow {
  id: string;
  name: string;
  project: string;
  owner: string | null;
  state: "running" | "hung" | "no_contact" | "finished" | "failed" | "stopped";
  world_size: number;
  steps: number;
  started_at: number;
  heard_at: number;
  muted: boolean;
  tags: string[];
  note: string;
  token_revoked_at: number | null;
  gpus: number;
  simulated: boolean;
  step_ms: number[];
  steps_per_s: number | null;
  layout: string | null;
  training: Training1;
  verdict: Verdict;
  findings: ListedFinding[];
}
export interface Training1 {
  progress: Progress | null;
  loss: Loss | null;
  tokens_per_s: number | null;
}
export interface Series {
  times: (number | null)[];
  steps: number[] | null;
  step_ranges: number[][] | null;
  columns: {
    [k: string]: Lines;
  };
}
export interface SignedIn {
  name: string | null;
  role: string;
  projects: string[] | null;
  is_admin: boolean;
  is_server_admin: boolean;
  public_url: string | null;
  job_variables: string;
  token_command: string | null;
}
export interface StackGroup {
  ranks: number[];
  threads: Thread[];
}
export interface StackRequest {
  request_id: string;
  requested_at: number;
}
export interface Stacks {
  stacks: StackGroup[];
  silent_ranks: number[];
  declined_ranks: number[];
  left_out: number;
}
export interface Switch {
  on: boolean;
}
export interface Trace {
  id: string;
  attempt: number;
  requested_at: number;
  steps: number;
  ranks: RankTrace[];
}
export interface TraceId {
  id: string;
}
export interface Traces {
  traces: Trace[];
}
export interface UnknownRun {
  now: number;
  behind: string | null;
  run: null;
}
export interface Thread {
  name: string;
  frames: Frame[];
  role?: string;
  replica?: number | null;
  handling?: Error | null;
  path?: string | null;
  network_mount?: string | null;
}
export interface Frame {
  file: string;
  line: number;
  function: string;
  origin?: string;
  source?: string | null;
}
export interface Error {
  type: string;
  message: string;
  frames?: Frame[];
  cause?: Error | null;
}
