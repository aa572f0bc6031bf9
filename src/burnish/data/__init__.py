"""Task data: reading datasets, splitting off held-out tasks, and choosing each step's batch.

`readers/` parses files into rows, and `table.py` stores them. `columns.py` finds the prompt and
answer in a row, and `sources.py` combines these into a `DataSource`. `splits.py` builds the
training and held-out sets, `lengths.py` applies the token limit, and `questions.py` picks the tasks
for a step.
"""
