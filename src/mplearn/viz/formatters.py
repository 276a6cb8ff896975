"""Tell IPython how to show runs, reports, timelines and hangs, which know nothing of drawing.

Types are registered by name, and each formatter imports what it needs when it is first called. So
`import mplearn` loads neither torch nor matplotlib.
"""

import sys
from typing import Any

from mplearn.errors import Error


def register(shell: Any = None) -> None:
    """Register with `shell`, or else with this process's IPython shell, if it has one."""
    ipython = sys.modules.get("IPython")
    shell = shell or (ipython and ipython.get_ipython())
    if not shell:
        return
    html = shell.display_formatter.formatters["text/html"]
    html.for_type("mplearn.launch.result.Run", _run)
    html.for_type("mplearn.checking.report.Report", _report)
    bundle = shell.display_formatter.mimebundle_formatter
    bundle.for_type("mplearn.performance.timeline.Timeline", _timeline)
    # IPython has no registry for exceptions, only one handler for all, which may be someone else's.
    Error._draw_hang = _draw_hang  # type: ignore[assignment, method-assign]


def _run(run: Any) -> str:
    from mplearn.viz.html import run_html

    return run_html(run)


def _report(report: Any) -> str:
    from mplearn.viz.html import report_html

    return report_html(report)


def _timeline(timeline: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    from mplearn.viz.timeline import draw_timeline

    data, metadata = draw_timeline(timeline)._repr_mimebundle_()
    return data | {"text/plain": repr(timeline)}, metadata


def _draw_hang(error: Error) -> None:
    from mplearn.viz.notebook import show_hang

    show_hang(error)
