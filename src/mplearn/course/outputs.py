"""Run the lessons, and store their outputs in a form that reads well without a kernel."""

import json
import os
from pathlib import Path

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbformat import NotebookNode

from mplearn.course import notebooks
from mplearn.course.progress import OFF_VARIABLE
from mplearn.course.sockets import private_sockets
from mplearn.errors import Error

_WIDGET = "application/vnd.jupyter.widget-view+json"
_STAND_IN = '<div class="mplearn-still-'  # see viz/live.py
_CELL_SECONDS = 300


def refresh(path: Path) -> None:
    """Replace a lesson's outputs with new ones. If a cell fails, the file stays as it was."""
    notebook = notebooks.read(path)
    # With no folders to search, the kernel is this very Python, whatever else is installed.
    specs = KernelSpecManager(kernel_dirs=[])
    with private_sockets() as sockets:
        kernel = AsyncKernelManager(kernel_spec_manager=specs, **sockets)
        client = NotebookClient(
            notebook,
            km=kernel,
            timeout=_CELL_SECONDS,
            extra_arguments=["--IPKernelApp.log_level=ERROR"],
            record_timing=False,
            store_widget_state=False,
            coalesce_streams=True,
            resources={"metadata": {"path": str(path.parent)}},
        )
        try:
            client.execute(cleanup_kc=True, env=os.environ | {OFF_VARIABLE: "1"})
        except CellExecutionError as error:
            raise Error(f"{path} failed, and was left as it was.\n{error}") from None
    notebook.metadata["language_info"] = {"name": "python"}
    for cell in notebook.cells:
        for data in (output.get("data", {}) for output in cell.get("outputs", ())):
            # A widget is dead without its kernel. Its still figure and its note in Markdown stay.
            data.pop(_WIDGET, None)
            if data.get("text/html", "").startswith(_STAND_IN):
                del data["text/html"]
    _refuse_local_paths(notebook, path)
    notebooks.write(notebook, path)


def _refuse_local_paths(notebook: NotebookNode, path: Path) -> None:
    text = json.dumps([cell.get("outputs", []) for cell in notebook.cells])
    for local in (f"{path.resolve().parent.parent}/", f"{Path.home()}/", "/ipykernel_"):
        if local in text:
            raise Error(f"An output of {path} shows the local path {local}. It was left as it was.")
