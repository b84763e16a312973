"""Turns the arrays that inner `jit`s close over into arguments of the whole module.

Every control-flow primitive takes its operands differently, and differently again in the next JAX
release. So each array is first replaced, where it stands, by a numbered marker that needs no operand.
The markers become arguments after lowering, when only plain function calls are left to pass them through.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

MARKER = "autotune.constant"

_marker = core.Primitive("autotune_constant")
_marker.def_abstract_eval(lambda *, aval, index: aval)


def _lower_marker(context: mlir.LoweringRuleContext, *, aval: Any, index: int) -> Any:
    return jax.ffi.ffi_lowering(MARKER)(context, index=index)


mlir.register_lowering(_marker, _lower_marker)


class Marking:
    """Replaces the constants of nested jaxprs by markers. Marker `i` stands for `arrays[i]`."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self._done: dict[int, Any] = {}  # By identity, so that a function called twice stays one function.

    def jaxpr(self, jaxpr: core.Jaxpr) -> core.Jaxpr:
        """`jaxpr` with all that is nested in it marked; the same object if nothing needed it."""
        equations = [self._equation(equation) for equation in jaxpr.eqns]
        return jaxpr if _same(equations, jaxpr.eqns) else jaxpr.replace(eqns=equations)

    def _equation(self, equation: core.JaxprEqn) -> core.JaxprEqn:
        params = {name: self._param(value) for name, value in equation.params.items()}
        unchanged = _same(list(params.values()), list(equation.params.values()))
        return equation if unchanged else equation.replace(params=params)

    def _param(self, value: Any) -> Any:
        if type(value) is tuple:
            items = tuple(map(self._param, value))
            return value if _same(items, value) else items
        if not isinstance(value, core.ClosedJaxpr | core.Jaxpr):
            return value
        if id(value) not in self._done:
            marked = self._closed(value) if isinstance(value, core.ClosedJaxpr) else self.jaxpr(value)
            self._done[id(value)] = marked
        return self._done[id(value)]

    def _closed(self, closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
        jaxpr = self.jaxpr(closed.jaxpr)
        if jaxpr is closed.jaxpr and not closed.consts:
            return closed
        markers = []
        for variable, array in zip(jaxpr.constvars, closed.consts, strict=True):
            params = {"aval": variable.aval, "index": len(self.arrays)}
            markers.append(core.new_jaxpr_eqn([], [variable], _marker, params, core.no_effects))
            self.arrays.append(array)
        return core.ClosedJaxpr(jaxpr.replace(constvars=[], eqns=[*markers, *jaxpr.eqns]), [])


def _same(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def replace_markers(module: ir.Module, first: int) -> None:
    """Replace marker `i` by argument `first + i` of `main`. ValueError if one is out of reach."""
    functions = {op.name.value: op for op in module.body if isinstance(op, func.FuncOp)}
    needs: dict[str, list[int]] = {}

    def visit(name: str) -> list[int]:
        """Rewrite one function and its callees, and list the markers whose arrays it now takes."""
        if name in needs:
            return needs[name]
        function, taken = functions[name], dict[int, ir.Value]()
        block = function.entry_block

        def argument(index: int, like: ir.Type) -> ir.Value:
            if name == "main":
                return block.arguments[first + index]
            if index not in taken:
                taken[index] = block.add_argument(like, ir.Location.unknown())
            return taken[index]

        for op in _operations(function):
            if _is_marker(op):
                index = ir.IntegerAttr(ir.DictAttr(op.attributes["mhlo.backend_config"])["index"]).value
                op.result.replace_all_uses_with(argument(index, op.result.type))
                op.erase()
            elif op.name == "func.call":
                callee = ir.FlatSymbolRefAttr(op.attributes["callee"]).value
                if indices := visit(callee):
                    types = functions[callee].type.inputs[len(op.operands) :]
                    _extend_call(op, callee, list(map(argument, indices, types)))
        if taken:
            _retype(function)
        needs[name] = list(taken)
        return needs[name]

    with module.context, ir.Location.unknown():
        visit("main")
    if any(map(_is_marker, _operations(module.operation))):
        raise ValueError("a composite operation closes over an array")


def _operations(root: Any) -> list[ir.Operation]:
    found: list[ir.Operation] = []

    def note(op: ir.Operation) -> ir.WalkResult:
        found.append(op)
        return ir.WalkResult.ADVANCE

    root.operation.walk(note)
    return found


def _is_marker(op: ir.Operation) -> bool:
    return (
        op.name == "stablehlo.custom_call"
        and ir.StringAttr(op.attributes["call_target_name"]).value == MARKER
    )


def _extend_call(call: ir.Operation, callee: str, extra: list[ir.Value]) -> None:
    with ir.InsertionPoint(call):
        extended = func.CallOp([result.type for result in call.results], callee, [*call.operands, *extra])
    for old, new in zip(call.results, extended.results, strict=True):
        old.replace_all_uses_with(new)
    call.erase()


def _retype(function: func.FuncOp) -> None:
    """Make a function's type and argument attributes cover the arguments added to its body."""
    inputs = [argument.type for argument in function.entry_block.arguments]
    if "arg_attrs" in function.attributes:
        attributes = list(ir.ArrayAttr(function.attributes["arg_attrs"]))
        attributes += [ir.DictAttr.get({})] * (len(inputs) - len(attributes))
        function.attributes["arg_attrs"] = ir.ArrayAttr.get(attributes)
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, function.type.results))
