"""The run folder: checkpoints, metrics, rollout tables, resuming and mirroring.

Start at `RunFolder` in `folder.py`. `docs/runs.md` describes the file formats.
"""
