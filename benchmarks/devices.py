"""`scratchnet verify` on the GPU and on the CPU. The goal is at most twice the CPU's time.

python -m benchmarks.devices
"""

import json

from .timing import SCRATCHNET, measure

if __name__ == "__main__":
    seconds = {}
    for device in ("cuda", "cpu"):
        seconds[device], _, output = measure((*SCRATCHNET, "verify", "--device", device, "--json"))
        facts = json.loads(output)
        print(f"{facts['device']}, torch {facts['versions']['torch']}: {seconds[device]:.0f} s")
    print(f"ratio {seconds['cuda'] / seconds['cpu']:.1f}")
