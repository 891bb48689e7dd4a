"""Reaches a Python under `stallwatch run` that has lost or ignores its PYTHONPATH.

`stallwatch.pth` imports this, and only under that command. The agent is armed last of all, when
the path is complete and a site's own customisation can no longer replace its hooks.
"""

import contextlib
import site

_customise = site.execsitecustomize


def _customise_and_arm() -> None:
    _customise()
    with contextlib.suppress(Exception):  # an error here would keep Python from starting
        from stallwatch._monitor import lifecycle

        lifecycle.arm()


site.execsitecustomize = _customise_and_arm
