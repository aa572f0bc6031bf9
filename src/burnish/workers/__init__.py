"""Worker processes, on this machine or on Ray, and typed remote calls to them.

The *driver* is the process that runs the training loop. It describes a call with `rpc.py`, and
sends it through a `WorkerHandle` (one worker) or a `WorkerGroup` (all learner ranks). In the
worker, `rpc_server.py` runs it. A `WorkerPool` starts workers with one of the two launchers.
"""
