"""Who may do what.

``Gate`` stands before every route and checks the origin, the token and its role. ``check_project``
hides other projects' runs and findings. A route that lists across runs filters by ``Viewer``.

A route that changes anything needs an admin, unless the gate lists it. One that changes what all
projects share also takes ``ServerAdmin``. Pages learn the same from ``parts/viewer.js``.
"""

from stallwatch_server.access.projects import ServerAdmin, Triager, Viewer

__all__ = ["ServerAdmin", "Triager", "Viewer"]
