"""The run folder: everything that a run stores. `docs/runs.md` gives the formats."""
