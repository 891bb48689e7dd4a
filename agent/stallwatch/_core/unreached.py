"""What to say of a job in which no rank reports, in its terminal and on its page alike."""

from __future__ import annotations

from stallwatch._core.wire import Unreached

_INSTALL = "pip install ./agent (from a Stallwatch checkout)"
_IF_LATER = "If training starts later, it is monitored from then on."
_WORDING = {
    "container": (
        "the agent cannot follow {program} into a container",
        "If training runs in there, install the agent in the image, put `stallwatch run --` in "
        "front of the container's command, and pass STALLWATCH_SERVER and STALLWATCH_TOKEN in.",
    ),
    "remote": (
        "the agent cannot follow {program} to another machine",
        "If training runs there, install the agent on that machine, put `stallwatch run --` in "
        "front of the remote command, and set STALLWATCH_SERVER and STALLWATCH_TOKEN for it.",
    ),
    "nodes": (
        "no rank that {program} starts has been heard from",
        "Unless they were still queued or loading, check that each node has the agent in the job's "
        "Python, and that STALLWATCH_SERVER names a server which the nodes can reach.",
    ),
    "interpreter": (
        "{program} has not loaded the agent",
        f"If it is to train, install the agent there: {_INSTALL}. Python's -S also keeps it out.",
    ),
    "variables": (
        "{program} was started with a cleared environment",
        "If it is to train, put `stallwatch run --` directly in front of it, after whatever clears "
        "the variables, such as `env -i` or sudo.",
    ),
    "no_python": ("{program} runs, and no Python does", _IF_LATER),
    "no_rank": (
        "no rank reported",
        "If the job trains in a container, over ssh or in another Python, put `stallwatch run --` "
        "in there. Other nodes need STALLWATCH_SERVER, and a loop without torch needs "
        "`stallwatch.step()`.",
    ),
}


def in_the_end(last_seen: Unreached | None) -> Unreached:
    """For a job that has finished without a rank."""
    if last_seen is None or last_seen.reason == "no_python":
        return Unreached("no_rank")
    return last_seen


def describe(unreached: Unreached, has_ended: bool) -> tuple[str, str]:
    """A title and advice. A newer agent may give a reason that this version does not know."""
    why, advice = _WORDING.get(unreached.reason, ("no rank has reported", _IF_LATER))
    lead = "Nothing was monitored" if has_ended else "Nothing is monitored so far"
    return f"{lead}: {why.format(program=unreached.program)}", advice
