"""A worker's agent: its thread gathers everything into one batch a second."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import os
import threading
import time
import zlib
from collections.abc import Mapping
from typing import Any

import msgspec

from stallwatch import _local_server as local_server
from stallwatch._captures.requests import Requests
from stallwatch._core import pacing, wire
from stallwatch._core.addresses import PREFIX
from stallwatch._core.layout import without_members
from stallwatch._guard import guarded, note, start_thread
from stallwatch._link.link import EXIT_LIMIT_S, Link
from stallwatch._memory.lines import with_sources
from stallwatch._memory.watch import MemoryWatch
from stallwatch._monitor import handover, identity, on_fault, verdicts
from stallwatch._monitor.exits import uncaught_error
from stallwatch._monitor.habits import habits
from stallwatch._monitor.joining import Joining
from stallwatch._monitor.progress import ProgressReader
from stallwatch._monitor.switches import UNDER_RUN
from stallwatch._output.output import Output
from stallwatch._probes.checkpoints import resumption, saves
from stallwatch._probes.device_clock import device_clock
from stallwatch._probes.garbage import stopwatch
from stallwatch._probes.learning.frameworks import framework_values
from stallwatch._probes.learning.logged import LoggedValues
from stallwatch._probes.learning.updates import Updates
from stallwatch._probes.loader_workers import SharedFile
from stallwatch._probes.observed import observed
from stallwatch._probes.step_timer import StepTimer
from stallwatch._probes.timeline import timeline
from stallwatch._probes.usual_times import UsualTimes
from stallwatch._ray import worker as ray_worker
from stallwatch._relay.lease import Lease
from stallwatch._rows import Rows
from stallwatch._settings import Settings
from stallwatch._telemetry.affinity import LoaderAffinity
from stallwatch._telemetry.claims import node_speakers
from stallwatch._telemetry.telemetry import Telemetry
from stallwatch._watchdog.groups import grown_layout
from stallwatch._watchdog.stacks import describe_error
from stallwatch._watchdog.watchdog import Watchdog
from stallwatch._witness.last_call import last_call
from stallwatch._witness.pipes import WitnessPipes

TICK_S, STALLED_TICK_S = 1.0, 0.25
# All of a host's ranks wake together, just after its readings: a job is as slow as its slowest
# rank, so it then pays once and not for each, and a relay has one bundle to send.
TICK_OFFSET_S = 0.1
DRIVER = "driver"  # the role of a process that starts workers, and trains too


class Monitor:
    def __init__(self, overrides: Mapping[str, object], joining: Joining, launches: bool) -> None:
        """``launches``: whether this process has started other workers."""
        settings = Settings.read(overrides)
        # Under `stallwatch run`, that command does the talking, and kills a hung job.
        self._launcher_id = os.environ.get(UNDER_RUN)
        standalone = self._launcher_id is None
        if standalone and settings.server is None:
            settings = dataclasses.replace(settings, server=local_server.find_or_start())
        speaks = handover.is_on_another_node() and node_speakers.take(str(self._launcher_id))
        settings = dataclasses.replace(settings, server=handover.server_from_here(settings, speaks))
        self._settings, self._launches = settings, launches
        self._is_ray_worker = ray_worker.is_worker()
        self._chosen_role = settings.role or ray_worker.role()
        self._identity = identity.identify(settings, self._place_in(joining))
        if self._role is not None:
            self._identity.world = identity.world_id(self._identity.world_size, joining.url)
        self._id_is_final = bool(settings.run_id) and identity.GENERATED_RUN_ID not in os.environ
        self._warns_of_drops = identity.is_first_of_job(self._identity)
        prints = standalone and self._warns_of_drops
        if prints and settings.server:
            link = local_server.public_url(settings.server)
            note(f"watch this run at {link}/runs/{self._identity.run_id}")
        self._process_id = identity.new_process_id()
        self._origin = time.monotonic()
        self._rows = Rows()
        self.logged = LoggedValues(self._rows)
        usual, updates = UsualTimes(), Updates(self.logged.add_own, self.logged.non_finite)
        self._timer = StepTimer(self._rows, updates, usual)
        framework_values.log = functools.partial(self.logged.log, by_user=False)
        self.watchdog = Watchdog(usual, settings.stall_after)
        act = self._end_hung_job if verdicts.ends_itself(settings, not standalone) else None
        restarts = settings.on_hang == "restart"
        self._verdicts = verdicts.Verdicts(settings, act, prints and not restarts)
        if restarts and self._warns_of_drops and not self._is_ray_worker:
            verdicts.warn_if_nothing_restarts()
        self._ending: wire.Ending | None = None
        self._loaders = SharedFile.create()
        self._requests = Requests(settings, self._loaders)
        self._layout = wire.Layout(role=self._role)
        self._sent: dict[str, object] = {"layout": wire.Layout(), "memory": wire.Memory()}
        self._sent["unsettled"] = []
        self._output = Output(self._origin, settings.output != "off")
        self._sent_period = (0, 0)
        self._affinity = LoaderAffinity()
        self._progress = ProgressReader(usual.stoppages)
        self._sending = threading.RLock()
        self._stopped = threading.Event()
        self._witness: WitnessPipes | None = None
        with contextlib.suppress(OSError):  # out of processes or descriptors: do without
            self._witness = WitnessPipes(settings, self._origin, self._output.for_witness)
        device_clock.reset()
        timeline.start()
        gc.callbacks.append(stopwatch)
        # `stallwatch run` cannot tell whether other nodes reach the server.
        warn = ray_worker.is_first_to_say if self._is_ray_worker else prints or speaks
        self._lease = Lease(settings, lambda: self._identity)
        self._link = Link(settings, self._hello, self._take_ack, warn=warn, lease=self._lease)
        self._telemetry = self._start_telemetry()
        self._follow_steps()
        self._beat(start_thread("agent", self._run).native_id)

    def _start_telemetry(self) -> Telemetry:
        run_id = self._identity.run_id
        return Telemetry(self._rows, run_id, self._origin, lambda: self._lease.address)

    def _follow_steps(self) -> None:
        resumption.from_step = None  # a process may serve one run after another
        self._memory = MemoryWatch(self._telemetry.allocator, self._settings.memory_lines != "off")
        timeline.between_steps = self._between_steps
        timeline.before_forward = self._memory.before_forward

    def _between_steps(self) -> None:
        self._read_cuda()
        self._memory.after_step()

    @property
    def _role(self) -> str | None:
        is_driver = self._launches and self._identity.world_size == 1
        return self._chosen_role or (DRIVER if is_driver else None)

    def _place_in(self, joining: Joining) -> tuple[int, int] | None:
        if self._is_ray_worker and joining.url and joining.place is None:
            return identity.place_from_variables()  # torch is about to read them too
        return joining.place

    def join(self, joining: Joining) -> None:
        self.watchdog.group_timeout_s = joining.timeout_s or self.watchdog.group_timeout_s
        if (place := self._place_in(joining)) is None:
            return
        before, store = self._identity, joining.store
        who = msgspec.structs.replace(before, rank=place[0], world_size=place[1])
        if who.world_size != before.world_size:
            who.world = self._chosen_role and identity.world_id(who.world_size, joining.url)
        if store is not None and who.world_size > 1:
            if who.world is not None:
                who.world = identity.agree_on(store, "world", who.world) or who.world
            shared = identity.agree_on(store, "run_id", who.run_id)
            if shared and shared != who.run_id and not self._id_is_final:
                who.shared_run_id = shared
                self._telemetry.follow_run(shared)
        self._identity = who
        if who.world != before.world:
            self._send()  # the server can renumber a world only until it has steps

    def become_launcher(self) -> None:
        """For a parent that woke and then starts the real ranks."""
        self._launches = True
        if self._identity.world_size == 1 and timeline.active and not timeline.step:
            os.environ[identity.PARENT_RUN_ID] = self._identity.run_id
            self._identity = msgspec.structs.replace(self._identity, only_launches=True)
            self._telemetry.stop()  # so that the ranks take over its tasks
            timeline.reset()

    @property
    def only_launches(self) -> bool:
        return self._identity.only_launches

    def become_rank(self) -> None:
        """For a launcher that goes on to train."""
        world = identity.world_id(1)
        self._identity = msgspec.structs.replace(self._identity, only_launches=False, world=world)
        self._telemetry = self._start_telemetry()
        timeline.start()
        self._follow_steps()

    def variables_for_workers(self) -> dict[str, str]:
        run_id = self._identity.shared_run_id or self._identity.run_id
        own = dataclasses.replace(self._settings, run_id=run_id, name=self._identity.name)
        return {**own.as_variables(), UNDER_RUN: self._launcher_id or self._process_id}

    @guarded
    def report_crash(self, error: BaseException) -> None:
        """At once: other threads may keep the process from ever reaching its exit."""
        if self._ending and self._ending.stopped_by:
            return  # it has only lost the peers that were ended a moment earlier
        # The first alert should say what filled the GPU, unless finding out would hold it up.
        if explains_first := self._memory.explains_quickly:
            self._memory.explain(error)
        self._ending = wire.Ending(error=describe_error(error), last_call=last_call.read())
        self._read_cuda()
        self._send()
        if not explains_first:
            self._memory.explain(error)
            self._send()

    def finish(self, process_exits: bool) -> None:
        deadline = time.monotonic() + EXIT_LIMIT_S
        self._stopped.set()
        self._send_artifacts(guarded(self._requests.finish)())
        if self._witness is not None:
            self._witness.finish(process_exits, has_failed=self._ending is not None)
        self._telemetry.stop()
        gc.callbacks.remove(stopwatch)
        device_clock.collect()
        device_clock.give_up()
        self._read_cuda()
        if self._ending is None:
            error = uncaught_error()
            if error is not None and self._memory.explains_quickly:
                self._memory.explain(error)
            described = None if error is None else describe_error(error)
            self._ending = wire.Ending(error=described, last_call=last_call.read())
        self._memory.stop()
        self._send()
        self._output.close()
        self._link.close(deadline - time.monotonic())

    def abandon(self) -> None:
        """In a forked child. The websocket stays open: closing it would end the parent's too."""
        gc.callbacks.remove(stopwatch)
        self._telemetry.abandon()
        self._requests.abandon()
        if self._witness is not None:
            self._witness.close()

    @guarded
    def _read_cuda(self) -> None:
        """What only the training thread may read."""
        resumption.check()
        self._telemetry.sample_allocator()
        self.logged.collect()

    def _hello(self) -> wire.Hello:
        return identity.hello(self._process_id, "rank", self._identity, self._origin)

    @guarded
    def _take_ack(self, ack: wire.Ack) -> None:
        self._requests.take(ack, self._link.server_revision)
        if self._witness is not None and self._settings.on_fault:
            self._witness.pass_on(ack)
        self.watchdog.is_called_hung |= ack.hang is not None or ack.was_hung
        self._verdicts.take(ack)

    def _end_hung_job(self, hang: wire.HangVerdict) -> None:
        restarts = self._settings.on_hang == "restart"
        if restarts and self.only_launches:
            return  # it may be what starts the ranks again

        def end() -> None:
            if self._settings.on_fault:
                on_fault.await_command(hang.finding_id)
                if not self._verdicts.is_still_due():
                    return
            try:
                if restarts:
                    verdicts.announce_restart(hang, self._launcher_id is not None)
                self._ending = verdicts.ended_on_hang()
                self._send()
                self._link.close()
                if restarts and not self._launches:
                    verdicts.kill_children(os.getpid())
            finally:
                os._exit(verdicts.HANG_EXIT_CODE)

        start_thread("on-hang", end)

    def _run(self) -> None:
        while True:
            self._tick()
            tick_s = STALLED_TICK_S if self.watchdog.suspects_stall else TICK_S
            if self._stopped.wait(tick_s - (time.monotonic() - TICK_OFFSET_S) % tick_s):
                return

    @property
    def _interval_s(self) -> int:
        """Between batches. The waiting ranks of a very large job would swamp a server."""
        ranks = self._identity.world_size
        if ranks <= pacing.DETAILED_RANKS and self.watchdog.suspects_stall:
            return 1
        return min(self._link.outbox.interval_s, pacing.longest_interval_s(ranks))

    def _period_at(self, now: float) -> tuple[int, int]:
        """Each gets a batch. Those of different runs on one host begin at different seconds."""
        interval_s, shift = self._interval_s, zlib.crc32(self._identity.run_id.encode())
        return interval_s, (int((now - TICK_OFFSET_S) / TICK_S) + shift) // interval_s

    @guarded
    def _tick(self) -> None:
        now = time.monotonic()
        # First, while the training thread is still where it happened to be.
        self._send_artifacts(guarded(self._requests.answer)(now))
        self._beat(threading.get_native_id())
        # After a crash the last look stays: it shows what the rank died of.
        watches = timeline.active and self._ending is None
        all_sent = not (self._link.connected and self._link.outbox)
        stall = guarded(self.watchdog.check)(now, all_sent) if watches else None
        if watches:
            guarded(self.watchdog.discount_hang)(now, self._role, self._link.connected)
        if self._requests.wants_stall:
            self._requests.wants_stall = False
            stall = stall or self.watchdog.look(now)
        if self._witness is not None and watches:
            if self._witness.workers.update(self.watchdog.starved_since(now)):
                stall = stall or self.watchdog.look(now)
            if stall is not None:
                self._witness.workers.add_to(stall)
        self._layout = guarded(grown_layout)(self._layout) or self._layout
        if self._layout.role != self._role:
            self._layout = msgspec.structs.replace(self._layout, role=self._role)
        if stall is not None and self._link.connected and self._link.server_revision:
            stall.groups = list(without_members(stall.groups, self._layout))
        if stall is not None or self._period_at(now) != self._sent_period:
            self._send(stall)
        else:
            with self._sending:
                self._timer.read(timeline.marks)
        self._telemetry.warn_of_silent_driver()
        if self._warns_of_drops and self._link.outbox.has_dropped:
            self._warns_of_drops = False
            note(f"the spool is full, so its oldest data is dropped; see {PREFIX}SPOOL_MIB")
        if self.watchdog.suspects_stall and watches:
            status = self.watchdog.status(now)
            rank, connected = self._identity.rank, self._link.connected
            is_news = self.watchdog.print_if_stuck(status, rank, self._role, connected)
            if is_news and connected:  # the verdict need not wait for the next batch
                self._send()

    @guarded
    def _beat(self, agent_thread: int | None) -> None:
        if self._witness is not None:
            self._witness.beat(self._hello(), agent_thread)

    def _send_artifacts(self, artifacts: list[wire.Artifact] | None) -> None:
        for artifact in artifacts or ():  # one to a batch, since each may be large
            self._link.send(wire.Batch(time.monotonic() - self._origin, artifacts=[artifact]))

    def _send(self, stall: wire.Stall | None = None) -> None:
        with self._sending:
            self._timer.read(timeline.marks)
            self.logged.pass_on()
            now = time.monotonic()
            self._sent_period = self._period_at(now)
            status = self.watchdog.status(now)
            status.interval_s = self._sent_period[0]
            status.first_non_finite = self.logged.non_finite.first_steps
            status.non_finite = self.logged.non_finite.spells(now)
            status.progress = self._progress.read(now)
            status.saved_s = saves.since_s(timeline.step_since)
            if self._loaders is not None and observed.loader_workers:
                status.loader_busy_share = self._loaders.busy_share()
            taken = guarded(self._output.take)(now, self._identity, self._stopped.is_set())
            output, unsettled = taken or ([], [])
            if output:  # the witness may have sent some as unsettled, while the rank was frozen
                self._sent["unsettled"] = None
            knows_summaries = self._link.server_revision >= wire.BUNDLES_REVISION
            summarises = knows_summaries and self._ending is None
            span_s = pacing.reading_s(self._identity.world_size) if summarises else 1
            *overflow, tables = self._rows.take(self._identity.rank, self._origin, span_s)
            for earlier in overflow:
                self._link.send(wire.Batch(now - self._origin, tables=earlier))
            self._link.send(
                wire.Batch(
                    now - self._origin,
                    tables=tables,
                    identity=self._if_changed("identity", self._identity),
                    gpus=self._if_changed("gpus", self._telemetry.gpus),
                    facts=self._if_changed("facts", self._facts()),
                    ending=self._if_changed("ending", self._ending),
                    layout=self._if_changed("layout", self._layout),
                    memory=self._if_changed("memory", with_sources(self._memory.report)),
                    output=output,
                    unsettled=self._if_changed("unsettled", unsettled),
                    status=status,
                    stall=stall,
                )
            )

    @guarded
    def _facts(self) -> wire.Facts:
        return msgspec.structs.replace(
            self._telemetry.facts(),
            replica_devices=observed.replica_devices,
            replica_gpu_uuids=[self._telemetry.uuid_of(d) for d in observed.replica_devices],
            legacy_hook=observed.legacy_hook,
            model_signature=observed.model_signature,
            loader_workers=observed.loader_workers,
            pinned_loader=self._affinity.read(observed.loader_pids),
            launcher_id=self._launcher_id,
            captures=self._requests.allowed,
            is_ray_worker=self._is_ray_worker,
            habits=habits(),
            resumed_from_step=resumption.from_step,
        )

    def _if_changed(self, name: str, report: Any) -> Any:
        if report == self._sent.get(name):
            return None
        self._sent[name] = report
        return report
