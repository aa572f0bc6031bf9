"""Assembling a run from its config, and starting it.

`start.py` is the entry point. It checks the inputs, and then calls `local.py` for a run in one
process, or `distributed.py` for a run whose models are in workers. In that case the `*_worker.py`
modules run in the workers, and the `remote_*.py` modules are the driver's proxies for them.
"""
