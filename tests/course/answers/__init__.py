"""Answers that learners might give, with one module for each lesson.

Each module has two tables, keyed by exercise id:

    CORRECT = {id: [answer, ...]}                        written differently from the solution
    WRONG = {id: [(answer, kind, cause, *facts), ...]}   of the leading finding

A fact is one of those that `tests.checking.handwritten.assert_finding` takes, or `ADVISED`.
"""

ADVISED = "advised"  # the exercise gives advice of its own, which names no further cause
