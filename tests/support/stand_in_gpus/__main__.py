"""python -m support.stand_in_gpus COUNT COMMAND...: runs a command on stand-in GPUs."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from support.stand_in_gpus import variables_for

with tempfile.TemporaryDirectory() as folder:
    variables = variables_for(int(sys.argv[1]), Path(folder))
    sys.exit(subprocess.call(sys.argv[2:], env={**os.environ, **variables}))
