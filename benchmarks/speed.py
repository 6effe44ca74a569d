"""Time jaxhmm beside its peers, and print the tables of docs/speed.md. Needs the `bench` extra.

python benchmarks/speed.py

Each script checks that the answers agree before it times them, and can be run by itself.
Accelerators have their own: speed_gpu.py.
"""

import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    scripts = sorted(Path(__file__).parent.glob("speed_*.py"))
    scripts.remove(Path(__file__).with_name("speed_gpu.py"))
    sys.exit(max([subprocess.run([sys.executable, script]).returncode for script in scripts]))
