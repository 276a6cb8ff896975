"""Where the course's files are: as they were installed, and where a learner works on them."""

from pathlib import Path

from mplearn.errors import UsageError

STATE = ".mplearn"  # within a learner's folder


def shipped() -> Path:
    """The folder that holds the original notebooks/, solutions/ and docs/."""
    here = Path(__file__).resolve().parent
    for folder in (here / "shipped", here.parents[2]):  # in a wheel, and in a checkout
        if (folder / "solutions").is_dir():
            return folder
    raise UsageError("This copy of mplearn came without its lessons. Install it again with pip.")


def course_around(place: Path) -> Path | None:
    """The learner's course folder that `place` lies in."""
    place = place.resolve()
    return next(filter(_is_a_course, (place, *place.parents)), None)


def find_course(place: Path) -> Path:
    """The same, or else the only course folder directly inside `place`."""
    if not place.is_dir():
        raise UsageError(f"{place} is not a folder. To make a course folder: mplearn init {place}")
    if found := course_around(place):
        return found
    inside = sorted(filter(_is_a_course, place.resolve().iterdir()))
    if len(inside) == 1:
        return inside[0]
    way_out = (
        f"Go into {' or '.join(p.name for p in inside)}" if inside else "Run `mplearn init DIR`"
    )
    raise UsageError(f"{place.resolve()} is not in a course folder. {way_out} first.")


def _is_a_course(folder: Path) -> bool:
    try:
        return (folder / STATE).is_dir() or (
            (folder / "exercises").is_dir() and (folder / "notebooks/00_welcome.ipynb").is_file()
        )
    except OSError:  # someone else's
        return False
