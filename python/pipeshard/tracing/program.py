"""Writes an exported graph as the program that the C++ importer takes."""

import functools
import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from pipeshard import _core
from pipeshard.batch import FlatBatch, tensors_in
from pipeshard.errors import UnsupportedError
from pipeshard.state import ModelState, Slot, name_of, widened
from pipeshard.tracing.complex_numbers import formula_for, is_pair
from pipeshard.tracing.decompositions import (
    decomposition_of,
    derivative_of,
    fixed_results,
    has_own_derivative,
    without_mkldnn,
)
from pipeshard.tracing.export import Export, describe_line
from pipeshard.tracing.markers import ops
from pipeshard.tracing.sizes import NUMBERS, Sizes

DTYPES = {torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.bool, torch.uint8}
DTYPES |= {torch.int8, torch.int16, torch.int32, torch.int64}
OPERATORS = {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
OPERATORS |= {"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"}
OPERATORS |= {"i" + name: op for name, op in OPERATORS.items()}
CHECKS = ("_assert", "sym_constrain")
BRANCHES = {"where", "masked_fill", "maximum", "minimum", "clamp", "clamp_min", "clamp_max"}
COMPLEX = "8-bit floats, and complex numbers beyond rotary embeddings, are not supported"
DATA_DEPENDENT = "a shape or a number depends on the data; use torch.where or a mask"


@dataclass(frozen=True, eq=False)
class Traced:
    """A tensor of the program. `fake` has its sizes, and tells whose memory it shares."""

    index: int
    fake: torch.Tensor


@dataclass(frozen=True)
class Call:
    """As in compiler/import/torch/program.h."""

    op: str = ""
    arguments: tuple[tuple[str, Any, bool], ...] = ()
    results: tuple[tuple[str, list[int]], ...] = ()
    has_gradients: bool = True
    writes: bool = False
    aliases: bool = False
    module: str = ""
    source: str = ""
    refusal: str = ""


def plain_name(op: Any) -> str:
    """Without the namespace and the overload, and that of an op in place as the op's own."""
    name: str = (
        op.overloadpacket.__name__.strip("_")
        if op.__name__.startswith("__")
        else op.overloadpacket.__name__.removesuffix("_")
    )
    return OPERATORS.get(name, name)


@functools.cache
def is_known(op: Any) -> bool:
    is_ours = op.namespace in ("aten", "pipeshard")
    has_out = any(argument.is_out for argument in op._schema.arguments)
    return is_ours and not has_out and _core.is_known_op(plain_name(op))


def shares_memory(a: torch.Tensor, b: Any) -> bool:
    return isinstance(b, Traced) and a.untyped_storage()._cdata == b.fake.untyped_storage()._cdata


class ProgramWriter:
    def __init__(
        self, export: Export, state: ModelState, batch: FlatBatch, constants: frozenset[str]
    ) -> None:
        self.program = _core.Program(type(state.model).__name__)
        self.constants: list[Slot] = []  # Those whose values are now part of the program.
        self.has_doubles = False
        self._slots = {slot.name: slot for slot in state.slots}
        self._taken_as_constants = constants
        self._has_gradients = True
        self._tensors = 0
        self._used: set[int] = set()
        self._rebound: dict[int, Traced] = {}
        self._decomposing: list[Any] = []
        self._known_result: tuple[Any, Traced] | None = None  # While an op's derivative is traced.
        self._branches = self._refusals = 0  # Counts of calls.
        for slot in state.variables():
            dtype = name_of(slot.dtype)
            self.program.add_state(slot.name, dtype, slot.shape, slot.kind, slot.is_saved)
        exported = export.program
        placeholders = [node for node in exported.graph.nodes if node.op == "placeholder"]
        first_input = len(placeholders) - len(batch.tensors)
        self.sizes = Sizes([node.meta["val"] for node in placeholders[first_input:]])
        inputs = [self._add_lifted(exported, node) for node in placeholders[:first_input]]
        for name, node in zip(batch.tensors, placeholders[first_input:], strict=True):
            given = {"name": name, "counts_rows": batch.counts_rows(name)}
            inputs.append(self._add_source("input", given, node.meta["val"]))
        outputs = self._add_graph(exported.graph_module, inputs)
        for name, output in zip(export.output_names, outputs, strict=True):
            if is_pair(output):
                raise UnsupportedError([f"the output '{name}' is complex; use view_as_real"])
            self.program.add_output(name, output.index)

    def _add_lifted(self, exported: Any, node: Node) -> Any:
        """The model's own tensors are lifted too, but only their stand-ins are used."""
        target = exported.graph_signature.inputs_to_lifted_tensor_constants.get(node.name)
        if target is None or not node.users:
            return None
        return self._add_constant(node.name, exported.constants[target], node.meta["val"])

    def _add_constant(self, name: str, values: torch.Tensor, fake: torch.Tensor) -> Any:
        if values.is_complex():
            with self.sizes.fake_mode:
                parts = torch.empty(*values.shape, 2, dtype=values.dtype.to_real())
            stored = self._add_constant(name, torch.view_as_real(values.resolve_conj()), parts)
            return self.add_op(torch.ops.aten.view_as_complex.default, (stored,), {}, fake, Call())
        if values.dtype in DTYPES:
            self.program.add_constant(name, values.detach().cpu().contiguous())
        return self._add_source("constant", {"name": name}, fake)

    def _add_source(self, op: str, given: dict[str, Any], fake: torch.Tensor) -> Any:
        return self._emit(Call(op), [(name, value, False) for name, value in given.items()], fake)

    def _add_state(self, name: str, node: Node) -> Any:
        slot, fake = self._slots[name], node.meta["val"]
        if not slot.is_constant and name not in self._taken_as_constants:
            return self._add_source("state", {"name": name}, fake)
        if not node.users:
            return None
        self.constants.append(slot)
        return self._add_constant(name, slot.values.to(widened(slot.dtype)), fake)

    def _add_graph(self, module: GraphModule, inputs: list[Any]) -> Any:
        values: dict[Node, Any] = {}
        remaining = iter(inputs)
        for node in module.graph.nodes:
            arguments, keywords = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return arguments[0]
            if node.op == "placeholder":
                values[node] = next(remaining)
            elif node.op == "get_attr":
                values[node] = getattr(module, node.target)
            else:
                at = located(node, self._has_gradients)
                values[node] = self._add_node(node, arguments, keywords, at)

    def _add_node(self, node: Node, arguments: Any, keywords: Any, at: Call) -> Any:
        op, fake = node.target, node.meta.get("val")
        if op is operator.getitem:
            return arguments[0][arguments[1]]
        if isinstance(fake, NUMBERS) or getattr(op, "__name__", "").startswith(CHECKS):
            return fake
        if op is ops.state.default:
            return self._add_state(arguments[2], node)
        if op is ops.rebind.default:
            return self._rebind(arguments[0], arguments[1], at)
        if op is torch._C._set_grad_enabled:
            self._has_gradients = arguments[0]
            return None
        if op is torch.ops.higher_order.wrap_with_autocast:  # The results' types show its casts.
            return self._add_graph(arguments[4], arguments[5:])
        if not isinstance(op, torch._ops.OpOverload):
            return self._emit(
                replace(at, op=op.__name__, refusal="this op is not supported"), [], fake
            )
        return self.add_op(op, arguments, keywords, fake, at)

    def _rebind(self, tensor: Traced, hooked: Traced, at: Call) -> None:
        """The hook would also apply to uses before it, which the program has already been given."""
        target = self._latest(tensor)
        if target.index in self._used:
            refusal = "the tensor was used before it got its hook; register that first"
            hooked = self._emit(replace(at, op="register_hook", refusal=refusal), [], hooked.fake)
        self._rebound[target.index] = hooked

    def _latest(self, tensor: Traced) -> Traced:
        while tensor.index in self._rebound:
            tensor = self._rebound[tensor.index]
        return tensor

    def add_op(self, op: Any, arguments: Any, keywords: Any, fake: Any, at: Call) -> Any:
        if self._known_result is not None and self._known_result[0] is op:
            (_, known), self._known_result = self._known_result, None
            return known
        gives_complex = any(result.is_complex() for result in tensors_in(fake))
        if gives_complex or any(map(is_pair, tree_leaves(arguments, is_leaf=is_pair))):
            return self._add_complex_op(op, arguments, keywords, fake, at)
        schema = op._schema.arguments
        writes = bool(schema and schema[0].alias_info and schema[0].alias_info.is_write)
        at = replace(at, op=plain_name(op), writes=op._schema.is_mutable)
        if not is_known(op):
            decomposed = self._decompose(op, arguments, keywords, at)
            if decomposed is not NotImplemented:
                return decomposed
            at = replace(at, op=str(op.overloadpacket), refusal="this op is not supported")
        elif at.op.startswith("as_strided") and not self._has_plain_memory(arguments[0].fake):
            at = replace(at, refusal="it is supported only for a whole, contiguous tensor")
        given = dict(zip((argument.name for argument in schema), arguments, strict=False)) | dict(
            keywords
        )
        named = []
        for argument in schema:
            value = given.get(argument.name, argument.default_value)
            is_plain = type(value) in (bool, int, float, str)
            named.append((argument.name, value, is_plain and value == argument.default_value))
        results = tensors_in(fake)
        aliases = bool(results and named) and shares_memory(results[0], named[0][1])
        return self._emit(replace(at, aliases=aliases, writes=at.writes or writes), named, fake)

    def _has_plain_memory(self, fake: torch.Tensor) -> bool:
        """Stand-ins are contiguous, whatever the model's own tensors are."""
        tensors = [fake, *(slot.tensor for slot in self._slots.values())]
        return all(each.is_contiguous() and each.storage_offset() == 0 for each in tensors)

    def _add_complex_op(self, op: Any, arguments: Any, keywords: Any, fake: Any, at: Call) -> Any:
        formula = formula_for(op, any(result.is_complex() for result in tensors_in(fake)))
        leaves = tree_leaves(arguments)
        follows_refusal = any(isinstance(x, Traced) and x.fake.is_complex() for x in leaves)
        if formula is not None and not follows_refusal:
            with torch._C._AutoDispatchBelowAutograd():
                made = self._record(formula, arguments, keywords, at)
            if made is not NotImplemented:
                return made
        refused = replace(at, op=plain_name(op), writes=op._schema.is_mutable, refusal=COMPLEX)
        return self._emit(refused, [], fake)

    def _decompose(self, op: Any, arguments: Any, keywords: Any, at: Call) -> Any:
        """NotImplemented if PyTorch has no decomposition, or one that leads back to the op."""
        decomposition = decomposition_of(op)
        if decomposition is None or op in self._decomposing:
            return NotImplemented
        self._decomposing.append(op)
        branches = self._branches
        try:
            with torch._C._AutoDispatchBelowAutograd():
                made = self._record(decomposition, arguments, keywords, at)
            if made is NotImplemented or not at.has_gradients or op._can_decompose():
                return made
            if isinstance(made, tuple) and isinstance(arguments[0], Traced):
                return self._with_fixed_results(op, arguments, keywords, made, at)
            if self._branches > branches and has_own_derivative(op):
                return self._with_own_derivative(op, arguments, keywords, made, at)
            return made
        finally:
            self._decomposing.pop()

    def _record(self, function: Any, arguments: Any, keywords: Any, at: Call) -> Any:
        recorder = Recorder(self, at)
        arguments, keywords = tree_map_only(Traced, recorder.enter, (arguments, keywords))
        try:
            with self.sizes.fake_mode, without_mkldnn(), recorder:
                returned = function(*arguments, **keywords)
            return tree_map_only(torch.Tensor, recorder.leave, returned)
        except Exception:  # It needs values, or has no rule for tensors without any.
            return NotImplemented

    def _with_fixed_results(
        self, op: Any, arguments: Any, keywords: Any, made: tuple[Any, ...], at: Call
    ) -> Any:
        given = tree_map_only(Traced, lambda traced: traced.fake, (arguments, keywords))
        with self.sizes.fake_mode:
            fixed = iter(fixed_results(op, *given[0], **given[1]))

        def finish(result: Any) -> Any:
            is_fixed = next(fixed, False) and result.fake.is_floating_point()
            return self._record(torch.detach, (result,), {}, at) if is_fixed else result

        return tree_map(finish, made)

    def _with_own_derivative(
        self, op: Any, arguments: Any, keywords: Any, made: Any, at: Call
    ) -> Any:
        """That of a decomposition can be NaN, from the branch that is not taken."""
        if not isinstance(made, Traced) or not made.fake.is_floating_point():
            return made
        inner, refusals = replace(at, has_gradients=False), self._refusals
        with torch._C._AutoDispatchBelowAutograd():
            coming = self._record(ops.coming_gradient, (made,), {}, inner)
        inputs, gradients = [], []
        for place, argument in enumerate(arguments):
            if isinstance(argument, Traced) and argument.fake.is_floating_point():
                derivative = functools.partial(derivative_of, op, place)
                self._known_result = op, made
                gradient = self._record(derivative, (coming, *arguments), keywords, inner)
                self._known_result = None
                if isinstance(gradient, Traced):
                    inputs.append(argument)
                    gradients.append(gradient)
                elif gradient is not None:
                    return made
        if self._refusals > refusals:
            return made
        given = [made], [coming], inputs, gradients
        return self.add_op(ops.with_gradients.default, given, {}, [made.fake], at)[0]

    def _emit(self, call: Call, named: list[tuple[str, Any, bool]], fake: Any) -> Any:
        results = tensors_in(fake)
        leaves = tree_leaves([value for _, value, _ in named])
        numbers = [*leaves, *(size for result in results for size in result.shape)]
        if any(map(self.sizes.depends_on_data, numbers)):
            call = replace(call, refusal=DATA_DEPENDENT)
        elif any(r.dtype not in DTYPES for r in results) or any(type(n) is complex for n in leaves):
            call = replace(call, refusal=COMPLEX)
        self._branches += call.op in BRANCHES
        self._refusals += bool(call.refusal)
        self.has_doubles |= any(result.dtype == torch.float64 for result in results)
        if call.has_gradients and call.op != "with_gradients":
            self._used.update(
                self._latest(each).index for each in leaves if isinstance(each, Traced)
            )
        described = tuple(
            (
                name_of(r.dtype) if r.dtype in DTYPES else "float32",
                [self.sizes.index_of(n) for n in r.shape],
            )
            for r in results
        )
        encoded = tuple(
            (name, self._encode(value), is_default) for name, value, is_default in named
        )
        self.program.add_call(replace(call, arguments=encoded, results=described))
        return tree_map_only(torch.Tensor, self._number, fake)

    def _number(self, fake: torch.Tensor) -> Traced:
        self._tensors += 1
        return Traced(self._tensors - 1, fake)

    def _encode(self, value: Any) -> Any:
        if isinstance(value, Traced):
            return (self._latest(value).index,)
        if isinstance(value, list | tuple):
            return [self._encode(each) for each in value]
        if isinstance(value, NUMBERS):
            return self.sizes.index_of(value)
        return None if value is None else str(value)


class Recorder(TorchDispatchMode):
    """Gives the writer the calls that a decomposition makes."""

    def __init__(self, writer: ProgramWriter, at: Call) -> None:
        super().__init__()
        self._writer, self._at = writer, at
        self._traced: dict[int, tuple[torch.Tensor, Traced]] = {}

    def enter(self, traced: Traced) -> torch.Tensor:
        fake = traced.fake.detach()
        self._traced[id(fake)] = fake, traced
        return fake

    def leave(self, fake: torch.Tensor) -> Traced:
        return self._traced[id(fake)][1]

    def __torch_dispatch__(
        self, op: Any, types: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        returned = op(*arguments, **keywords)
        fakes = tensors_in(returned)
        if fakes:
            given = tree_map_only(torch.Tensor, self.leave, (arguments, keywords))
            made = tree_leaves(self._writer.add_op(op, given[0], given[1], returned, self._at))
            traced = [each for each in made if isinstance(each, Traced)]
            self._traced |= {id(f): (f, t) for f, t in zip(fakes, traced, strict=True)}
        return returned


def located(node: Node, has_gradients: bool) -> Call:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    module = paths[-1].removeprefix("model").removeprefix(".") if paths else ""
    source = describe_line(node.meta.get("custom", {}).get("line", ("", 0)))
    return Call(has_gradients=has_gradients, module=module, source=source)
