"""The run folder: checkpoints, metrics, rollout tables, resuming and mirroring.

Start at `RunFolder` in `folder.py`. `docs/concepts/runs.md` describes the file formats.
"""
