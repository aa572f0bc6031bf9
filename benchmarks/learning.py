"""Train a recipe with three seeds, and report the held-out reward and the total time.

python -m benchmarks.learning quickstart [key=value ...]
"""

import subprocess
import sys
import tempfile
import time

import burnish

SEEDS = (0, 1, 2)


def main() -> None:
    print(
        "| Seed | Held-out before | After | Cut off before | After | Largest mismatch | Seconds |"
    )
    print("|---|---|---|---|---|---|---|", flush=True)
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as folder:
            command = ["burnish", "train", *sys.argv[1:], f"run.seed={seed}", f"run.dir={folder}"]
            started = time.perf_counter()
            subprocess.run([sys.executable, "-m", *command], check=True, stdout=sys.stderr)
            seconds = time.perf_counter() - started
            first, *steps = burnish.Run(folder).metrics
        shares = [
            f"{m[k]:.0%}" for k in ("val/reward", "val/truncated") for m in (first, steps[-1])
        ]
        mismatch = max(m["mismatch/prob_error"] for m in steps)
        print(f"| {seed} | {' | '.join(shares)} | {mismatch:.6f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
