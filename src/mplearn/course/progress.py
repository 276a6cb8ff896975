"""Which exercises a learner has passed.

The file is a log of JSON lines: {"format": 1, "exercise": ..., "status": ..., "time": ...}. It is
only ever appended to, each line in one write. So two kernels need no lock, and a kill can spoil no
line but its own.
"""

import json
import os
import sys
from datetime import UTC, datetime
from pathlib import Path

from mplearn.course.folders import STATE, course_around
from mplearn.errors import UsageError

FORMAT = 1
LOG = Path(STATE, "progress.jsonl")
OFF_VARIABLE = "MPLEARN_NO_PROGRESS"

_NOT_THE_LEARNERS = ("solutions", "notebooks")


def record(exercise_id: str, status: str, place: Path) -> None:
    """Note the result of a check that was run in the folder `place`, if it is a learner's attempt."""
    if status == "not_started" or os.environ.get(OFF_VARIABLE):
        return
    course = course_around(place)
    if course is None or any(place.resolve().is_relative_to(course / n) for n in _NOT_THE_LEARNERS):
        return
    try:
        append(course, exercise_id, status)
    except OSError as error:  # the verdict matters more than the record of it
        print(
            f"mplearn: progress was not saved in {course / LOG}: {error.strerror}.", file=sys.stderr
        )


def append(course: Path, exercise_id: str, status: str) -> None:
    time = datetime.now(UTC).isoformat(timespec="seconds")
    entry = {"format": FORMAT, "exercise": exercise_id, "status": status, "time": time}
    (course / STATE).mkdir(exist_ok=True)
    with (course / LOG).open("ab", buffering=0) as log:
        log.write(f"\n{json.dumps(entry)}".encode())  # the break comes first, to end a torn line


def read(course: Path) -> dict[str, str]:
    """Each attempted exercise's status. One that has passed stays so, until it is reset."""
    statuses: dict[str, str] = {}
    for line in (course / LOG).read_bytes().splitlines() if (course / LOG).exists() else ():
        try:
            entry = json.loads(line)
            if entry["format"] != FORMAT:
                raise UsageError(f"{course / LOG} is from a newer mplearn. Update mplearn.")
            exercise_id, status = str(entry["exercise"]), entry["status"]
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError):
            continue
        is_a_setback = status == "failed" and statuses.get(exercise_id) == "passed"
        if status in ("passed", "failed", "not_started") and not is_a_setback:
            statuses[exercise_id] = status
    return statuses
