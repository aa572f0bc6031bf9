"""Rewards: the built-in reward functions, and the code that runs any reward function safely.

`grading.py` is the entry point: it schedules the calls for a step's responses. `reward_function.py`
makes one call, `process_pool.py` and `worker.py` run it in a subprocess under a time limit, and
`outcomes.py` combines the results.
"""
