"""What was run, and with which versions and variables."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import platform
import sys
import time
from pathlib import Path
from typing import Any

import stallwatch
from stallwatch._core.redaction import is_secret_name
from stallwatch._core.wire import MAX_LINE_CHARS, Facts, clip
from stallwatch._secrets import live_variables, raw_variables
from stallwatch._telemetry import git

MAX_WORDS = MAX_VARIABLES = 200
MAX_SCRIPT_BYTES = 2**22
_LIBRARIES = (
    "accelerate", "datasets", "deepspeed", "flash_attn", "lightning", "numpy", "peft",
    "pytorch_lightning", "ray", "torchvision", "transformer_engine", "transformers", "triton",
    "trl",
)  # fmt: skip
VERSIONS_HOLD_S = 10.0  # unless the job imports something
_PREFIXES = ("CUDA_", "CUBLAS_", "CUDNN_", "NCCL_", "GLOO_", "TORCH_", "PYTORCH_")
_NAMES = ("NVIDIA_VISIBLE_DEVICES", "NVIDIA_TF32_OVERRIDE", "OMP_NUM_THREADS", "MKL_NUM_THREADS")


class RunFacts:
    def __init__(self) -> None:
        self._directory: str | None = None
        with contextlib.suppress(OSError):  # it was deleted
            self._directory = os.getcwd()
        self._commit: str | None = None
        self._script_digest: str | None = None
        self._cpu_model: str | None = None
        self._cpu_cores: int | None = None
        self._seen: object = None
        self._command: list[str] = []
        self._variables: dict[str, str] = {}

    def find_commit(self) -> None:
        """Of the script, or else of the working directory. Blocks on a sick network disk."""
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        if self._directory is not None:
            folders = [Path(self._directory)]
            if script and "site-packages" not in script:
                folders.insert(0, Path(os.path.normpath(folders[0] / script)).parent)
            self._commit = next(filter(None, map(git.commit_of, folders)), None)

    def digest_script(self) -> None:
        """Blocks on a sick network disk."""
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        with contextlib.suppress(OSError, TypeError, ValueError):
            # Reading a pipe, as in `python <(...)`, would take what is the job's.
            if script and (path := Path(self._directory or "", script)).is_file():
                with path.open("rb") as stream:
                    digest = hashlib.sha256(stream.read(MAX_SCRIPT_BYTES))
                self._script_digest = digest.hexdigest()[:12]

    def find_cpu(self) -> None:
        with contextlib.suppress(OSError):
            self._cpu_cores = len(os.sched_getaffinity(os.getpid()))
            with Path("/proc/cpuinfo").open(errors="replace") as lines:
                names = (line for line in lines if line.startswith("model name"))
                self._cpu_model = clip(next(names, "").partition(":")[2].strip()) or None

    def read(self) -> Facts:
        if (raw := raw_variables()) != self._seen:
            self._seen = raw
            self._choose(live_variables())
        return Facts(
            command=self._command,
            directory=self._directory and clip(self._directory, MAX_LINE_CHARS),
            git_commit=self._commit,
            script_digest=self._script_digest,
            versions=dict(_versions(len(sys.modules), time.monotonic() // VERSIONS_HOLD_S)),
            cpu_model=self._cpu_model,
            cpu_cores=self._cpu_cores,
            variables=self._variables,
        )

    def _choose(self, variables: dict[str, str]) -> None:
        self._command = [clip(word, MAX_LINE_CHARS) for word in _command()[:MAX_WORDS]]
        allowed = [name for name in variables if name.startswith(_PREFIXES) or name in _NAMES]
        self._variables = {
            clip(name): clip(variables[name], MAX_LINE_CHARS)
            for name in sorted(allowed)[:MAX_VARIABLES]
            if not is_secret_name(name)
        }


def _command() -> list[str]:
    if "--multiprocessing-fork" in sys.orig_argv:  # mp.spawn's child: sys.argv is the parent's
        return [sys.orig_argv[0], *map(str, sys.argv)]
    return sys.orig_argv


@functools.lru_cache(maxsize=1)
def _versions(*edition: float) -> dict[str, str]:
    build = sys.modules.get("torch.version")  # torch may be absent, or half imported
    versions = {
        "python": platform.python_version(),
        "stallwatch": stallwatch.__version__,
        "torch": getattr(build, "__version__", None),
        "cuda": getattr(build, "cuda", None),
    }
    if versions["cuda"]:
        nccl: Any = sys.modules.get("torch.cuda.nccl")
        with contextlib.suppress(AttributeError, NameError, RuntimeError, TypeError):
            versions["nccl"] = ".".join(map(str, nccl.version()))  # needs no device
    for library in _LIBRARIES:  # only those that the job has imported
        # Past the module's own __getattr__, which may import. Transformers keeps it in _objects.
        own = getattr(sys.modules.get(library), "__dict__", {})
        version = own.get("__version__") or own.get("_objects", {}).get("__version__")
        versions[library] = version if isinstance(version, str) else None
    return {name: clip(str(version)) for name, version in versions.items() if version}
