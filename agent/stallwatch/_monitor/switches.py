"""The variables that every Python under `stallwatch run` looks at."""

import os

UNDER_RUN = "_STALLWATCH_UNDER_RUN"  # holds the id under which that command reports
BOOT_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_boot")  # on PYTHONPATH


def keeps_output() -> bool:
    """Whoever misspells the value wanted it off."""
    return os.environ.get("STALLWATCH_OUTPUT", "") in ("", "on")


def is_disabled() -> bool:
    return os.environ.get("STALLWATCH_DISABLED", "").lower() not in ("", "0", "false", "no", "off")
