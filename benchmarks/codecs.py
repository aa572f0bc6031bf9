"""Train the quick start with each codec at one boundary in the middle of the model.

    python -m benchmarks.codecs [--seeds 1] [--only TEXT ...] [key=value ...]

The boundary is simulated in one process, which matches two stages that pack batches alike.
"""

import argparse
import statistics
import tempfile
from collections.abc import Sequence

import burnish
from benchmarks.processes import in_new_process
from burnish.config.load import parse_overrides

_LAYER = 15
_SETTINGS = (
    "name=none",
    "name=quant bits=8",
    "name=quant bits=4",
    "name=rotation",
    "name=mask p=0.5",
    "name=mask p=0.75",
    "name=mask p=0.95",
    "name=frlr rank=128 k=159",
    "name=frlr rank=64 k=79",
    "name=frlr rank=12 k=16",
    "name=mask p=0.95 dense_every=4",
    "name=frlr rank=12 k=16 dense_every=4",
)
"""`mask` and `frlr` send about 1/2, 1/4 and 1/20 of SmolLM2-135M's 576 channels."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("overrides", nargs="*", help="config overrides for the recipe")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument(
        "--only", action="append", help="run only this codec, such as 'name=mask p=0.9'"
    )
    options = parser.parse_args()
    print("| `codec` | Bytes kept forward | Error | Gradient norm | Held-out before | After |")
    print("|---|---|---|---|---|---|", flush=True)
    for codec in options.only or _SETTINGS:
        layers = [] if codec == "name=none" else [f"layers={_LAYER}"]
        overrides = [*(f"codec.{x}" for x in [*codec.split(), *layers]), *options.overrides]
        runs = [in_new_process(_run, overrides, seed) for seed in range(options.seeds)]
        kept, error, norm = (
            statistics.median([m[name] for run in runs for m in run if name in m] or [dense])
            for name, dense in (
                (f"codec/kept/{_LAYER}", 1),
                (f"codec/error/{_LAYER}", 0),
                ("grad_norm", 0),
            )
        )
        before, after = (", ".join(f"{run[n]['val/reward']:.0%}" for run in runs) for n in (0, -1))
        print(
            f"| `{codec}` | {kept:.1%} | {error:.2f} | {norm:.3g} | {before} | {after} |",
            flush=True,
        )


def _run(overrides: Sequence[str], seed: int) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        per_run = {"run.seed": seed, "run.dir": folder}
        return burnish.train("quickstart", **parse_overrides(overrides) | per_run).metrics


if __name__ == "__main__":
    main()
