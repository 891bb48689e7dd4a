"""Trains once for each of the agent's hooks and threads, with that one raising at every call.

Each training is a fork that monitors itself from the start, so installing the probes counts too.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import threading
import time

import torch
import torch.distributed as dist
from torch import nn

import stallwatch
from stallwatch import _guard
from stallwatch._monitor import lifecycle, monitor  # noqa: F401
from support.training import CpuParallel, Model, Samples, distribute, leave, sgd, train

AGENT = os.path.dirname(stallwatch.__file__)
# One only sets an attribute of the user's error. The other is entered to be closed, after a return.
HARMLESS = ("hide_own_frame", "<genexpr>")


def name_of(frame):
    code = frame.f_code
    return f"{os.path.relpath(code.co_filename, AGENT)}:{code.co_firstlineno} {code.co_name}"


def is_guard(frame):
    """``guarded``, or a wrapper that catches errors by itself to save a call."""
    return frame.f_code.co_filename == _guard.__file__ or "note_failure" in frame.f_code.co_names


def is_hook(frame):
    """Whether a guard has called it. The agent is entered through nothing else."""
    can_fail = frame.f_code.co_filename.startswith(AGENT) and frame.f_code.co_name not in HARMLESS
    return can_fail and not is_guard(frame) and is_guard(frame.f_back)


def training(waits_for_the_server):
    stallwatch.init()
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{tempfile.mktemp(dir='.')}", rank=0, world_size=1)
    model, optimizer = distribute(Model(inner=nn.BatchNorm1d(4)))
    scaler = torch.cuda.amp.GradScaler(enabled=False)
    for batch in torch.utils.data.DataLoader(Samples(8), 4):
        with stallwatch.phase("work"):
            model(batch).sum().backward()
            scaler.step(optimizer)
        stallwatch.log(loss=1.0)
    replicas = CpuParallel(Model(), 2)
    train(replicas, sgd(replicas))
    stallwatch.step()
    if os.fork() == 0:
        os._exit(0)
    os.wait()
    while waits_for_the_server and not (
        lifecycle.monitor._link.connected and lifecycle.monitor._link.keeps_up
    ):
        time.sleep(0.01)
    leave()
    stallwatch.finish()
    return [weight.tolist() for part in (model, replicas) for weight in part.parameters()]


def train_with_fault(target):
    hooks = set()

    def trace(frame, event, argument):
        if is_hook(frame):
            hooks.add(name_of(frame))
            if name_of(frame) == target:
                sys.setprofile(resume_tracing)  # Python drops a tracer that raises
                raise ArithmeticError("injected")

    def resume_tracing(*_):
        sys.settrace(trace)
        sys.setprofile(None)

    with tempfile.TemporaryFile("w+") as stderr:
        os.dup2(stderr.fileno(), 2)
        threading.settrace(trace)
        sys.settrace(trace)
        weights = training(waits_for_the_server=target is None)
        sys.settrace(None)
        stderr.seek(0)
        reports = stderr.read().count("stallwatch: internal error")
    return {"weights": weights, "hooks": sorted(hooks), "reports": reports}


sgd(Model())  # imports the rest of torch
with multiprocessing.get_context("fork").Pool(3, maxtasksperchild=1) as pool:
    healthy = pool.apply(train_with_fault, [None])
    faulty = pool.map(train_with_fault, healthy["hooks"], chunksize=1)
print(json.dumps([healthy, dict(zip(healthy["hooks"], faulty, strict=True))]))
