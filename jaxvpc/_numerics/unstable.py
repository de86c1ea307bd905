"""Every use of an interface that JAX or XLA does not promise to keep. After an upgrade of JAX, look here first.

All but one are optional: without such an interface the results are the same, and come more slowly.

Nothing can stand in for the section that reads traced programs: that is how the switches of an ODE and the jumps of
an expectation are found. If it fails, those and checkpoints are refused, and all else still works.
"""

import contextlib
import contextvars
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, ParamSpec, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, PyTree, Shaped

from jaxvpc._numerics.programs import Operation, TracedProgram, Variable

P = ParamSpec("P")
T = TypeVar("T")


def _version() -> tuple[int, ...]:
    return tuple(int(part) for part in jax.__version__.split(".")[:2])


# Hints to the compiler


def barrier(tree: T) -> T:
    """Have XLA compute these values once and store them, where it would compute them again for each use."""
    hint = getattr(jax.lax, "optimization_barrier", None)
    if hint is None:
        return tree
    if _LASTING_BARRIERS.value and jax.tree.leaves(tree):
        return jax.lax.platform_dependent(tree, cpu=_through_call, default=hint)
    return hint(tree)


def lasting_barriers(wanted: bool) -> contextlib.AbstractContextManager[None]:
    """Inside, ``barrier`` holds on a CPU without the options of ``tuned_jit``. From JAX 0.11 on it always does."""
    return _LASTING_BARRIERS(True) if wanted and _version() < (0, 11) else contextlib.nullcontext()


def _through_call(tree: T) -> T:
    """XLA fuses nothing across a call that it may not inline. This costs a copy."""
    try:
        from jax.experimental.xla_metadata import set_xla_metadata
    except ImportError:
        return tree
    with set_xla_metadata(inlineable="false"):
        return jax.jit(jax.lax.optimization_barrier)(tree)


def as_one_cpu_kernel(function: Callable[..., T]) -> Callable[..., T]:
    """Have XLA's CPU compiler make one piece of machine code of a loop of plain arithmetic."""
    if _version() < (0, 12):
        return function
    try:
        from jax.experimental.xla_metadata import xla_metadata_call

        return xla_metadata_call(function, xla_cpu_small_call="true", inlineable="false")
    except (ImportError, TypeError):
        return function


def tuned_jit(function: Callable[..., T], *, static_argnums: tuple[int, ...], for_cpu: bool) -> Callable[..., T]:
    """``jax.jit``, with those of the options for a CPU that this XLA accepts."""
    options = {name: value for name, value in _cpu_options().items() if _accepts(name, value)} if for_cpu else {}
    if not options:
        return jax.jit(function, static_argnums=static_argnums)
    return jax.jit(function, static_argnums=static_argnums, compiler_options=options)


def _cpu_options() -> dict[str, int | str]:
    options: dict[str, int | str] = {"xla_cpu_prefer_vector_width": 512}
    if _version() < (0, 11):
        # These versions drop optimisation barriers before they fuse, and so repeat the work behind them.
        # Their emitter for small loops cannot take a barrier.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander,small-while-loop-hoisting"
    return options


@functools.cache
def _accepts(option: str, value: int | str) -> bool:
    """XLA has no list of its options, so compile an empty program with this one."""
    try:
        jax.jit(lambda: None, compiler_options={option: value}).lower().compile()
    except (RuntimeError, TypeError, ValueError):
        return False
    return True


def static_arguments(jitted: object) -> tuple[tuple[int, ...], tuple[str, ...]] | None:
    """The ``static_argnums`` and ``static_argnames`` that ``jax.jit`` was given, or None if they cannot be read."""
    try:
        return jitted._jit_info.static_argnums, jitted._jit_info.static_argnames  # type: ignore[attr-defined]
    except AttributeError:
        return None


def strongly_typed(array: ArrayLike) -> ArrayLike:
    """An array that came from a Python number would compile a kernel again, unless it is given its type."""
    return array.astype(array.dtype) if isinstance(array, jax.Array) and getattr(array, "weak_type", False) else array


def use_compilation_cache(folder: Callable[[], str | None]) -> None:
    """Keep all compiled code in ``folder()``, if that names one and the user has not chosen another."""
    with contextlib.suppress(AttributeError):
        if jax.config.jax_compilation_cache_dir is None and (path := folder()):  # type: ignore[attr-defined]
            jax.config.update("jax_compilation_cache_dir", path)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


# Threads and processes


class ThreadSetting(Protocol):
    """A value that a ``with`` block sets for one thread."""

    @property
    def value(self) -> Any: ...

    def __call__(self, value: Any, /) -> contextlib.AbstractContextManager[None]: ...


_OWN_SETTINGS: list[ThreadSetting] = []


class _PlainSetting:
    """A ``ThreadSetting`` that jit does not know of, so a program that was traced under another value may be reused."""

    def __init__(self) -> None:
        self._variable = contextvars.ContextVar[object]("setting", default=None)

    @property
    def value(self) -> object:
        return self._variable.get()

    @contextlib.contextmanager
    def __call__(self, value: object, /) -> Iterator[None]:
        token = self._variable.set(value)
        try:
            yield
        finally:
            self._variable.reset(token)


def thread_setting() -> ThreadSetting:
    """A new setting, None at first. As JAX's own, it is part of jit's cache key, and ``with_jax_settings`` keeps it."""
    _OWN_SETTINGS.append(jax.make_user_context(None) if hasattr(jax, "make_user_context") else _PlainSetting())
    return _OWN_SETTINGS[-1]


_LASTING_BARRIERS = thread_setting()


_Settings = dict[Callable[..., contextlib.AbstractContextManager[None]], object]


def _settings() -> _Settings | None:
    """This thread's value of each option that JAX offers as a context manager, or None if they cannot be read."""
    try:
        kind = type(jax.enable_x64)
        values: _Settings = {option: option.value for option in vars(jax).values() if isinstance(option, kind)}
        values |= {option: option.value for option in _OWN_SETTINGS}
        return {**values, jax.disable_jit: jax.config.jax_disable_jit}  # type: ignore[attr-defined]
    except AttributeError:
        return None


def with_jax_settings(function: Callable[P, T], device: jax.Device | None) -> Callable[P, T]:
    """``function``, to be run on ``device`` by a thread of ``thread_pool`` as this thread would run it.

    What JAX's context managers set, such as ``jax.enable_x64``, is local to a thread.
    """
    wanted: _Settings = {**(_settings() or {}), jax.default_device: device}

    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        present = _settings() or {}
        with contextlib.ExitStack() as stack:
            for option, value in wanted.items():
                if option not in present or present[option] != value:
                    stack.enter_context(option(value))
            return function(*arguments, **keywords)

    return call


class _SameThread(Executor):
    """Runs each job as it is submitted."""

    def submit(self, function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        try:
            future.set_result(function(*arguments, **keywords))
        except Exception as error:
            future.set_exception(error)
        return future


def thread_pool(threads: int) -> Executor:
    """Threads for JAX's work. If they could not be given the caller's settings, the caller does the work itself."""
    return _SameThread() if _settings() is None else ThreadPoolExecutor(threads)


def chosen_device() -> jax.Device | None:
    """The device of ``jax.default_device``, or None."""
    try:
        return jax.config.jax_default_device  # type: ignore[attr-defined]
    except AttributeError:
        with jax.ensure_compile_time_eval():
            (device,) = jnp.zeros(1).devices()
        return None if device == jax.local_devices()[0] else device


def from_all_processes(own: Shaped[np.ndarray, " item"]) -> Shaped[np.ndarray, "process item"]:
    """Each process gives one row, and gets them all."""
    try:
        from jax.experimental.multihost_utils import process_allgather
    except ImportError:
        one_each = {device.process_index: device for device in jax.devices()}
        mesh = Mesh([one_each[index] for index in sorted(one_each)], "process")
        rows = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("process")), own[None])
        return np.asarray(jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))(rows))
    return process_allgather(own)


# Tracers


def _tracer_class() -> type:
    try:
        return jax.core.Tracer
    except AttributeError:
        ancestors: list[type] = []
        jax.eval_shape(lambda x: ancestors.extend(type(x).__mro__), 0.0)
        return [kind for kind in ancestors if kind.__name__.endswith("Tracer")][-1]


Tracer = _tracer_class()
"""The class of what stands for an array under ``jit``, ``grad`` or ``vmap``."""


# Traced programs. These are read from the result of ``jax.make_jaxpr``, through the attributes that JAX's guide to
# writing interpreters uses. None of JAX's classes is imported, since they move between its versions: hence ``Any``.

_CONTINUOUS_IN_JAX = re.compile(r"jax._src.(scipy.special\.py:|numpy.\w+\.py:_?sinc$)")
"""The places in JAX's source that choose among formulas for something continuous."""


class UnreadableProgram(RuntimeError):
    """This version of JAX has changed the form of its traced programs."""


def trace(
    function: Callable[..., PyTree[ArrayLike]], *examples: object
) -> tuple[TracedProgram, tuple[Array, ...], PyTree[jax.ShapeDtypeStruct]]:
    """A function's program, the values of the program's ``closed_over``, and the shapes of the function's result."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    try:
        closed_over: tuple[Any, ...] = tuple(x for x in traced.consts if isinstance(x, Tracer))
        return _read_program(traced, {}), closed_over, shapes
    except (AttributeError, TypeError) as error:
        raise UnreadableProgram(
            f"jaxvpc cannot read the traced programs of JAX {jax.__version__}, as it must to solve an ODE or to "
            "differentiate an expectation. Upgrade jaxvpc, or install an earlier JAX."
        ) from error


def text_and_constants(jitted: Callable[..., object], *arguments: object) -> tuple[str, list[ArrayLike]] | None:
    """All that a function from ``jax.jit`` computes, or None if that cannot be read."""
    try:
        traced = jitted.trace(*arguments)  # type: ignore[attr-defined]
        text, program = traced.lower().as_text(), _read_program(traced.jaxpr, {})
    except (AttributeError, TypeError):
        return None
    # JAX 0.12 passes constants of more than a kilobyte as hidden arguments, so the text has only their shapes.
    return None if program.closed_over else (text, list(program.constant_arrays()))


def _read_program(closed: Any, already_read: dict[int, TracedProgram]) -> TracedProgram:
    """Depending on the operation and on JAX's version, a jaxpr comes with its constants or has none."""
    if id(closed) in already_read:
        return already_read[id(closed)]
    jaxpr = getattr(closed, "jaxpr", closed)
    variables: dict[object, Variable] = {}

    def read(atom: Any) -> Variable:
        return _variable(atom, atom.val) if hasattr(atom, "val") else variables[atom]

    def define(atoms: Sequence[Any]) -> tuple[Variable, ...]:
        variables.update((atom, _variable(atom)) for atom in atoms)
        return tuple(variables[atom] for atom in atoms)

    constants = zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False)
    variables.update((atom, _variable(atom, x)) for atom, x in constants if not isinstance(x, Tracer))
    closed_over, inputs = define([atom for atom in jaxpr.constvars if atom not in variables]), define(jaxpr.invars)
    operations = tuple(
        _read_operation(equation, tuple(map(read, equation.invars)), define(equation.outvars), already_read)
        for equation in jaxpr.eqns
    )
    already_read[id(closed)] = TracedProgram(closed_over, inputs, operations, tuple(map(read, jaxpr.outvars)))
    return already_read[id(closed)]


def _variable(atom: Any, constant: ArrayLike | None = None) -> Variable:
    # A token, which orders side effects, has neither a shape nor a type.
    return Variable(getattr(atom.aval, "shape", ()), getattr(atom.aval, "dtype", np.dtype(bool)), constant)


def _read_operation(
    equation: Any, inputs: tuple[Variable, ...], outputs: tuple[Variable, ...], already_read: dict[int, TracedProgram]
) -> Operation:
    primitive, parameters, context = equation.primitive, equation.params, equation.ctx
    bind, keywords, several = primitive.bind, primitive.get_bind_params, primitive.multiple_results

    def apply(*arrays: ArrayLike) -> list[Array]:
        with context.manager:
            results = bind(*arrays, **keywords(parameters))
        return results if several else [results]

    values = [x for value in parameters.values() for x in (value if isinstance(value, tuple) else [value])]
    programs = tuple(_read_program(x, already_read) for x in values if hasattr(x, "eqns"))
    bodies = [
        parameters[name] for name in ("body_jaxpr", "call_jaxpr", "jaxpr") if hasattr(parameters.get(name), "eqns")
    ]
    body = _read_program(bodies[0], already_read) if bodies else None
    continuous = functools.partial(_is_continuous_in_jax, equation)
    return Operation(
        primitive.name, inputs, outputs, parameters, programs, body, bool(equation.effects), apply, continuous
    )


def _is_continuous_in_jax(equation: Any) -> bool:
    """If this cannot be told, a jump is assumed, which is safe: it is only differentiated more slowly."""
    with contextlib.suppress(AttributeError):
        for frame in equation.source_info.traceback.frames:
            # The trace of a compiled function is shared by all its callers, so only the frames within it count.
            if frame.function_name.startswith("trace_to_jaxpr"):
                break
            if _CONTINUOUS_IN_JAX.search(f"{frame.file_name}:{frame.function_name}"):
                return True
    return False


# An operation of our own. Without it, ``vmap`` and an export get the program that was first traced.


class CallRules(Protocol):
    """What becomes of a ``call_with_rules``."""

    def batched(self, arrays: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int]:
        """The result under ``vmap``, and its mapped axis."""

    def lowered(self, platforms: Sequence[str], devices: int) -> Callable[..., Array] | None:
        """The function to lower for these platforms and this many devices, or None for the one that was traced."""


def call_with_rules(function: Callable[..., Array], arrays: Sequence[Array], rules: CallRules) -> Array:
    """``function(*arrays)`` as one operation, which is batched and lowered by ``rules`` and differentiated as it is."""
    operation = _call_operation()
    if operation is None or _on_mesh(arrays):
        return function(*arrays)
    program = jax.make_jaxpr(function)(*arrays)
    # A tracer that the user's code closes over is no operand, so a rule could not follow it.
    if program.effects or any(isinstance(x, Tracer) for x in program.consts):
        return function(*arrays)
    return operation.bind(*arrays, program=program, rules=rules)


def _on_mesh(arrays: Sequence[Array]) -> bool:
    """Whether any is spread over devices. Plain ``vmap`` keeps it so, where a loop over tiles would gather it."""
    return any(jax.typeof(x).sharding.mesh.size > 1 for x in arrays)


@functools.cache
def _call_operation() -> Any:
    """The primitive, or None if this JAX lacks a part of what defines it."""

    def run(*arrays: Array, program: Any, rules: CallRules | None = None) -> Array:
        return jaxpr_as_fun(program)(*arrays)[0]

    def batch(arrays: Sequence[Array], axes: Sequence[int | None], *, program: Any, rules: CallRules) -> Any:
        lengths = [x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None]
        # An export may leave the length open.
        if isinstance(lengths[0], int) and lengths[0] and not _on_mesh(arrays):
            return rules.batched(arrays, axes)
        return jax.vmap(functools.partial(run, program=program), tuple(axes))(*arrays), 0

    def differentiate(arrays: Sequence[Array], tangents: Sequence[Any], *, program: Any, rules: CallRules) -> Any:
        # Only in the arrays that move: a zero tangent would cost time, and make NaN of an infinite slope.
        moving = {place: tangent for place, tangent in enumerate(tangents) if not isinstance(tangent, zero)}

        def of_moving(moved: dict[int, Array]) -> Array:
            return run(*(moved.get(place, x) for place, x in enumerate(arrays)), program=program)

        return jax.jvp(of_moving, ({place: arrays[place] for place in moving},), (moving,))

    def lower(context: Any, *values: Any, program: Any, rules: CallRules) -> Any:
        module = context.module_context
        devices = getattr(getattr(module, "axis_context", None), "num_devices", 1)
        function = rules.lowered(context.platforms or getattr(module, "platforms", ()), devices)
        return lower_fun(function or functools.partial(run, program=program), multiple_results=False)(context, *values)

    try:
        from jax.extend.core import Primitive, jaxpr_as_fun
        from jax.interpreters import ad, batching, mlir

        zero, lower_fun, operation = ad.Zero, mlir.lower_fun, Primitive("jaxvpc_call")
        operation.def_impl(run)
        operation.def_abstract_eval(lambda *_, program, rules: program.out_avals[0])
        batching.primitive_batchers[operation] = batch
        ad.primitive_jvps[operation] = differentiate
        mlir.register_lowering(operation, lower)
        # What the rules read only later is tried now, without compiling anything.
        example = jax.ShapeDtypeStruct((), np.float32)
        program = jax.make_jaxpr(lambda x: x)(example)
        if not (program.out_avals and hasattr(program, "effects") and hasattr(program, "consts")):
            return None
        _on_mesh([example])  # type: ignore[list-item]
        if not {"platforms", "module_context"} <= mlir.LoweringRuleContext.__annotations__.keys():
            return None
    except (ImportError, AttributeError, TypeError):
        return None
    return operation
