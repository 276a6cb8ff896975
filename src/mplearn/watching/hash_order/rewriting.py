"""Rewrite the program's source, as it is compiled, so that the order of a set can be followed.

Python has no hook for a loop over a set. So a few expressions are passed through the functions of
`set_orders.py`, which return what they get. `for k in names` becomes `for k in each(names)`.
"""

from __future__ import annotations

import ast
import re
from typing import Any

from mplearn.watching.files.callers import last_name

_HELPER = "__set_orders__"
_OPTIMIZERS = re.compile(r"SGD|\w*Adam\w*|RMSprop|Ada(grad|delta|factor)|Muon|Lion")
_SHARES = re.compile(r"rank|world|owner|shard|replica|process|gpus", re.IGNORECASE)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Calls whose result has the order of their arguments, or of the object before the dot.
_FUNCTIONS = _names(
    "list tuple dict OrderedDict deque fromkeys enumerate zip map filter reversed iter chain tqdm "
    "stack cat concat concatenate hstack vstack tensor as_tensor array from_numpy Tensor abs int "
    "_flatten_dense_tensors parameters_to_vector ModuleDict ModuleList ParameterList Sequential"
)
_METHODS = _names(
    "items keys values copy children named_children to cuda cpu float double half bfloat16 clone "
    "detach contiguous view reshape flatten"
)
_OF_ALL_MODULES = _names("parameters named_parameters modules named_modules state_dict")
_FILLS = _names("append extend setdefault update add_module register_parameter")
_OVERWRITES = _names("sort clear zero_ fill_ copy_")
# These pair up the ranks' items by their positions.
_BY_POSITION = _names(
    "DDP DistributedDataParallel FSDP FullyShardedDataParallel fully_shard "
    "ZeroRedundancyOptimizer DistributedSampler"
)

_ARITHMETIC = ast.Add | ast.Mult | ast.Div | ast.BitAnd
_Comprehension = ast.ListComp | ast.DictComp | ast.GeneratorExp | ast.SetComp


def rewritten(module: ast.Module) -> ast.Module:
    _Rewriter().visit(module)
    is_first = [_must_be_first(statement) for statement in module.body]
    place = [*is_first, False].index(False)
    helper = ast.ImportFrom("mplearn.watching.hash_order", [ast.alias("set_orders", _HELPER)], 0)
    module.body.insert(place, helper)
    return ast.fix_missing_locations(module)


def _must_be_first(statement: ast.stmt) -> bool:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_docstring or getattr(statement, "module", None) == "__future__"


def _through(function: str, value: ast.expr, *more: Any) -> ast.expr:
    if isinstance(value, ast.Starred):
        return ast.copy_location(
            ast.Starred(_through(function, value.value, *more), value.ctx), value
        )
    arguments = [value, *(m if isinstance(m, ast.expr) else ast.Constant(m) for m in more)]
    return ast.copy_location(ast.Call(_helper(function), arguments, []), value)


def _helper(function: str) -> ast.expr:
    return ast.Attribute(ast.Name(_HELPER, ast.Load()), function, ast.Load())


def _carrying(value: ast.expr) -> ast.expr:
    """The value gets the order of whatever is noted while it is computed."""
    begin = ast.Call(_helper("begin"), [], [])
    return ast.copy_location(ast.Call(_helper("end"), [begin, value], []), value)


def _carries(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and ast.dump(node.func) == ast.dump(_helper("end"))


def _variables(*nodes: ast.AST, stored: bool = False) -> set[str]:
    names = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))
    return {name.id for name in names if not stored or isinstance(name.ctx, ast.Store)}


def _counters(loop: ast.For | ast.comprehension) -> set[str]:
    """`i`, in `for i, x in enumerate(...)`."""
    counts = isinstance(loop.iter, ast.Call) and last_name(loop.iter.func) == "enumerate"
    return _variables(*getattr(loop.target, "elts", [])[:1]) if counts else set()


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._changing: set[str] = set()  # the variables that the loops around this node assign
        self._counters: set[str] = set()
        self._purpose = ""  # the name that this node's value gets, or what it is compared with

    def _inside(self, node: ast.AST, **state: Any) -> None:
        before = vars(self).copy()
        vars(self).update({f"_{name}": value for name, value in state.items()})
        self.generic_visit(node)
        vars(self).update(before)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if not any("jit" in ast.unparse(each) for each in node.decorator_list):  # it reads bytecode
            self._inside(node, changing=set(), counters=set(), purpose=node.name)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self._inside(node, purpose=" ".join(map(last_name, node.targets)))
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self._inside(node, purpose=ast.unparse(node))
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        changing = self._changing | _variables(node, stored=True)
        self._inside(node, changing=changing, counters=_counters(node))
        node.iter = _through("each", node.iter)
        return node

    def _visit_comprehension(self, node: _Comprehension) -> ast.AST:
        loops = [loop for loop in node.generators if not loop.is_async]
        items = (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,)
        carries = not isinstance(node, ast.SetComp) and (
            _variables(*items) & _variables(*(loop.target for loop in loops))
        )
        self._inside(node, counters=_counters(node.generators[-1]))
        for loop in loops:
            is_later = isinstance(node, ast.GeneratorExp) and loop is not node.generators[0]
            noted = _through("note", loop.iter) if carries and not is_later else loop.iter
            loop.iter = _through("each", noted)
        return _carrying(node) if carries else node

    visit_ListComp = visit_DictComp = visit_GeneratorExp = visit_SetComp = _visit_comprehension

    def visit_List(self, node: ast.List) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load) and any(isinstance(e, ast.Starred) for e in node.elts):
            node.elts = [
                _through("note", e) if isinstance(e, ast.Starred) else e for e in node.elts
            ]
            return _carrying(node)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        index, is_slice = _variables(node.slice), isinstance(node.slice, ast.Slice)
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            if is_slice or any("rank" in name.lower() for name in index):
                node.value = _through("parted", node.value)
        elif is_slice and not index:
            node.value = _through("forget", node.value)
        elif index & self._changing:
            node.value = _through("fills", node.value, bool(index & self._counters))
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        left, right = node.left, node.right
        if isinstance(node.op, ast.Mod) and not isinstance(left, ast.Constant | ast.JoinedStr):
            if _SHARES.search(f"{self._purpose} {ast.unparse(right)}"):
                counts = bool(_variables(left) & self._counters)
                return ast.copy_location(_through("remainder", left, right, counts), node)
        elif isinstance(node.op, _ARITHMETIC) and any(map(_carries, (left, right))):
            node.left, node.right = _through("note", left), _through("note", right)
            return _carrying(node)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name, varies = last_name(node.func), _variables(*node.args) & self._changing
        self.generic_visit(node)

        def pass_arguments(function: str, *more: Any, count: int | None = None) -> None:
            node.args[:count] = [_through(function, each, *more) for each in node.args[:count]]

        def pass_owner(function: str, *more: Any) -> None:
            node.func.value = _through(function, node.func.value, *more)  # type: ignore[attr-defined]

        is_method = isinstance(node.func, ast.Attribute)
        if name in _FUNCTIONS:
            pass_arguments("note")
        elif name in ("hash", "id") and not is_method:
            pass_arguments("note_hashed", name == "id")
        elif _OPTIMIZERS.fullmatch(name):
            pass_arguments("note_within", count=1)
        elif is_method and name in _METHODS | _OF_ALL_MODULES:
            pass_owner("note" if name in _METHODS else "note_within")
        else:
            if name in _BY_POSITION:
                pass_arguments("paired", name, count=1)
            elif re.fullmatch(r"(broadcast|(all_)?gather|scatter|send|recv)_object(_list)?", name):
                pass_arguments("sent")
                for keyword in node.keywords:
                    keyword.value = _through("sent", keyword.value)
            elif name == "setattr" and varies:
                pass_arguments("fills", count=1)
            elif is_method and name in _FILLS and varies:
                pass_owner("fills")
            elif is_method and name in _OVERWRITES:
                pass_owner("forget")
            elif is_method and name in ("backward", "load_state_dict"):
                pass_owner("trains" if name == "backward" else "loads")
            return node
        return _carrying(node)
