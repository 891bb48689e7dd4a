"""Whether a path is on a network mount, by the mount table alone: asking a dead one would block."""

from __future__ import annotations

import re
from pathlib import Path

_NETWORK = re.compile(r"nfs4?|cifs|smb3|smbfs|lustre|gpfs|beegfs|ceph|wekafs|panfs|9p|fuse\..+")
_LOCAL_FUSE = ("fuse.fuse-overlayfs", "fuse.squashfuse", "fuse.squashfuse_ll")


def network_mount(path: str, table: str) -> str | None:
    """The type of the file system that holds the path, if it is remote."""
    kind, depth = "", -1
    for fields in map(str.split, table.splitlines()):
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), fields[1])
        if Path(path).is_relative_to(point) and len(point) >= depth:  # later ones cover earlier
            kind, depth = fields[2], len(point)
    return kind if _NETWORK.fullmatch(kind) and kind not in _LOCAL_FUSE else None
