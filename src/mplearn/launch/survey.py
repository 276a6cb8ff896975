"""Read a program before it runs, to learn whether its ranks can share one process.

Ranks that are threads start in milliseconds, but they share whatever `simulator/isolation.py` does
not swap. A program that could notice that gets a process for each rank.
"""

import contextlib
import functools
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from mplearn.launch.bytecode import Import, Mentions, mentions
from mplearn.tracing.locations import is_installed

# The simulator keeps the state of these apart by rank, or they have none.
_KNOWN = {
    *sys.stdlib_module_names,
    "torch",
    "numpy",
    "mplearn",
    "cloudpickle",
    "safetensors",
    "typing_extensions",
}
# A function uses these to reach the notebook or the test that it runs in.
_THE_CALLERS = {"IPython", "ipywidgets", "matplotlib", "tqdm", "pytest", "_pytest"}
_SPAWNS = {"spawn", "start_processes", "Process"}
# Names that give it away, as patterns.
_NEEDS_A_PROCESS = {
    "starts threads": "Thread|ThreadPool(Executor)?|Timer|run_in_executor|to_thread",
    "starts processes": "subprocess|set_start_method",
    "asks for its process id": "getpid",
    "imports modules by name": "import_module|run_module|run_path|__import__",
    "changes torch for the whole process": (
        r"custom_op|Library|register_(module|optimizer)_\w*hook|register_(sharding|backend|pytree_node)"
    ),
    "uses mock": "mock",
    "uses a store": "TCPStore|FileStore|_get_default_store",
    "uses torch's profiler": "profiler",
}
# What may be assigned to: settings that all ranks make alike, and what is swapped by rank.
_SETTINGS = {"backends", "config", "stdout", "stderr", "argv", "path", "excepthook", "print"}
_WRAPPERS = (staticmethod, classmethod)


class Survey:
    def __init__(self, folders: Sequence[str]) -> None:
        self.packages: list[str] = []  # installed ones, whose state the simulator does not know
        self.uses: dict[ModuleType, set[str]] = {}  # a function's names, by local module
        self.installed: set[ModuleType] = set()  # the modules of packages that it reaches
        self.is_readable = True
        self._folders = [os.path.join(os.path.abspath(folder), "") for folder in folders]
        self._known = _KNOWN
        self._carried: set[str] = set()  # packages of which a function is given objects
        self._has_a_model = False
        self._names: set[str] = set()
        self._replaced: list[str] = []
        self._has_unresolved_import = False
        self._seen: set[object] = set()

    @classmethod
    def of_script(cls, script: str, is_module: bool, folders: Sequence[str]) -> "Survey":
        survey = cls(folders)
        if is_module:
            survey._follow(Import(script, 0, ("__main__",)), "")
        else:
            survey._read(script)
        return survey

    @classmethod
    def of_objects(cls, objects: Iterable[Any], folders: Sequence[str]) -> "Survey":
        """Of a function, and the functions, classes and modules that are copied with it."""
        survey = cls(folders)
        survey._known = _KNOWN | _THE_CALLERS
        for value in objects:
            survey._visit(value, None)
        # A package's model brings other objects along, such as its configuration. They seldom have
        # state, and importing their packages on each rank would make `compare` take many seconds.
        survey.packages += [] if survey._has_a_model else sorted(survey._carried)
        return survey

    @property
    def reason(self) -> str | None:
        """Why each rank needs a process, in words that follow "The program"."""
        reasons = [f"uses the package {name}" for name in self.packages]
        reasons += ["starts its own ranks"] * self.may_spawn
        reasons += filter(None, map(_why_a_process, sorted(self._names)))
        if {
            "experimental",
            "context_parallel",
        } <= self._names:  # torch's, and not a file of that name
            reasons.append("uses context_parallel")
        reasons += [f"replaces {name}" for name in self._replaced]
        if self._has_unresolved_import and {"sys", "path"} <= self._names:
            reasons.append("may import from a folder that it adds to sys.path")
        return next(iter(reasons), None)

    def mentions(self, name: str) -> bool:
        return name in self._names

    @property
    def may_spawn(self) -> bool:
        return "multiprocessing" in self._names and not _SPAWNS.isdisjoint(self._names)

    @property
    def starts_a_group(self) -> bool:
        return "init_process_group" in self._names

    @property
    def may_ask_for_memory(self) -> bool:
        words = [f"memory_{w}" for w in ("allocated", "reserved", "cached", "stats", "summary")]
        return bool(self.packages) or any(w in name for name in self._names for w in words)

    @property
    def may_make_streams(self) -> bool:
        return "Stream" in self._names

    def _read(self, file: str) -> None:
        if file in self._seen:
            return
        self._seen.add(file)
        try:
            found = mentions(_compiled(file, Path(file).read_bytes()))
            self._note(found, file, found.imported_as)
        except (OSError, SyntaxError, ValueError):  # the rank will report it
            self.is_readable = False

    def _note(self, found: Mentions, file: str, modules: dict[str, str]) -> None:
        """`modules` has the module that each of the code's variables stands for, if one does."""
        self._names |= found.names
        for statement in found.imports:
            self._follow(statement, file)
        for path in found.assigned:
            package = modules.get(path[0], "").partition(".")[0]
            if package in _KNOWN and _SETTINGS.isdisjoint(path):
                self._replaced.append(".".join(path))

    def _follow(self, statement: Import, file: str) -> None:
        parts = list(filter(None, statement.module.split(".")))
        self._names.update(parts)
        if statement.level:
            folders = [str(folder) for folder in Path(file).parents[statement.level - 1 :][:1]]
        elif parts[0] in self._known and not self._shadows(parts[0]):
            return
        elif (spec := self._find(parts[0])) is None:
            self._has_unresolved_import = True
            return
        elif not self._is_local(place := _place(spec)):
            self.packages.append(parts[0])
            return
        else:
            folders = [os.path.dirname(place.removesuffix("__init__.py").rstrip(os.sep))]
        for part in parts:
            folders = self._read_module(part, folders)
        for member in statement.members:
            self._read_module(member, folders)

    def _shadows(self, name: str) -> bool:
        """A local `trace.py`, say, is imported in place of Python's."""
        return name not in sys.modules and any(
            os.path.isfile(f"{f}{name}.py") for f in self._folders
        )

    def _find(self, name: str) -> ModuleSpec | None:
        local = PathFinder.find_spec(name, self._folders)
        if local and local.origin:  # a folder with no `__init__.py` yields to an installed package
            return local
        with contextlib.suppress(ValueError):  # imported already, and has no spec
            return importlib.util.find_spec(name) or local
        return None

    def _read_module(self, name: str, folders: list[str]) -> list[str]:
        """Returns the folders of its submodules."""
        spec = PathFinder.find_spec(name, folders)
        if spec and spec.origin:
            self._read(spec.origin)
        return [os.path.join(folder, name) for folder in folders]

    def _is_local(self, path: str) -> bool:
        is_source = path.endswith((".py", os.sep))
        return is_source and path.startswith(tuple(self._folders)) and not is_installed(path)

    def _visit(self, value: Any, names: frozenset[str] | None) -> None:
        """Look at what a function with these `names` uses, or with None, at what it only carries."""
        if isinstance(value, functools.partial | MethodType):
            self._visit(value.__func__ if isinstance(value, MethodType) else value.func, names)
        elif isinstance(value, ModuleType):
            if (value, names) not in self._seen and self._is_the_programs(value.__name__, names):
                self._seen.add((value, names))
                self._visit_globals(vars(value), names or frozenset())
        elif not isinstance(value, FunctionType | type):
            self._visit(type(value), None)
        elif not self._is_the_programs(value.__module__, None if _is_a_model(value) else names):
            self._has_a_model |= (
                _is_a_model(value) and value.__module__.partition(".")[0] in self._carried
            )
        elif id(value) not in self._seen:
            self._seen.add(id(value))
            if isinstance(value, FunctionType):
                self._visit_function(value)
            else:
                for member in (*value.__bases__, *vars(value).values()):
                    self._visit(member.__func__ if isinstance(member, _WRAPPERS) else member, names)

    def _visit_function(self, fn: FunctionType) -> None:
        found = mentions(fn.__code__)
        roots = {path[0]: fn.__globals__.get(path[0]) for path in found.assigned}
        modules = {name: m.__name__ for name, m in roots.items() if isinstance(m, ModuleType)}
        self._note(found, fn.__code__.co_filename, modules | found.imported_as)
        self._visit_globals(fn.__globals__, found.names)
        for cell in fn.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is still empty
                self._visit(cell.cell_contents, found.names)

    def _visit_globals(self, variables: dict[str, Any], names: frozenset[str]) -> None:
        used = sorted(names & variables.keys())
        if (module := sys.modules.get(variables.get("__name__", ""))) is not None:
            self.uses.setdefault(module, set()).update(used)
        for name in used:
            self._visit(variables[name], names)

    def _is_the_programs(self, name: str | None, names: frozenset[str] | None) -> bool:
        """Whether that module is. If it is an installed package's instead, that is noted."""
        package = (name or "__main__").partition(".")[0]
        if package in self._known:
            return False
        module = sys.modules.get(name or "__main__")
        file = getattr(module, "__dict__", {}).get("__file__")
        if package == "__main__" or module is None or file is None or self._is_local(file):
            return True
        self._carried.add(package) if names is None else self.packages.append(package)
        self.installed.add(module)
        return False


def _is_a_model(value: Any) -> bool:
    return any(
        base.__module__ == "torch.nn.modules.module" for base in getattr(value, "__mro__", ())
    )


@functools.lru_cache(maxsize=16384)
def _why_a_process(name: str) -> str | None:
    return next((why for why, names in _NEEDS_A_PROCESS.items() if re.fullmatch(names, name)), None)


@functools.lru_cache(maxsize=256)
def _compiled(file: str, source: bytes) -> CodeType:
    return compile(source, file, "exec", dont_inherit=True)


def _place(spec: ModuleSpec) -> str:
    """Its file, or the folder of a package that has no `__init__.py`."""
    return spec.origin or os.path.join(next(iter(spec.submodule_search_locations or ()), ""), "")
