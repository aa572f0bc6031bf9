"""The `math` reward's grader: extracting a final answer, and comparing it with the reference.

The entry point is `verdict.py`. `extraction.py` and `prose.py` find the answer. `comparing.py`
compares it, with `quantities.py` for numbers, `named.py` for assignments and `symbolic.py` for
expressions.
"""
