"""What `nvidia-smi --query-gpu` would print of the stand-in GPUs while they are idle."""

import os
import sys

for index in range(int(os.environ["STAND_IN_GPUS"])):
    known = {
        "uuid": f"GPU-{index:08x}-0000-0000-0000-000000000000",
        "index": index,
        "name": "Stand-in GPU",
        "driver_version": "580.00",
        "memory.total": 24576,
        "memory.used": 0,
        "utilization.gpu": 0,
        "power.draw": 70,
        "enforced.power.limit": 350,
        "temperature.gpu": 55,
        "clocks.sm": 2000,
        "clocks.max.sm": 2000,
    }
    fields = sys.argv[1].removeprefix("--query-gpu=").split(",")
    print(", ".join(str(known.get(field, "[N/A]")) for field in fields))
