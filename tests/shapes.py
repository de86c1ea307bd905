"""The run-time check of shape annotations, which ``conftest`` puts on the whole library."""

import inspect
import typing

import jaxtyping
from beartype import BeartypeConf, beartype

_CHECKED = beartype(conf=BeartypeConf(is_pep484_tower=True))  # An int is a float, as it is to mypy.


def _names_an_array(hint):
    if isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray):
        return True
    return any(map(_names_an_array, typing.get_args(hint)))


def check_shapes(function):
    """Check the arguments and the result that have a shape annotation, and no others.

    The other types are mypy's to check. Checked here, they would hide the library's own messages for wrong arguments.
    """
    hints = inspect.get_annotations(function)
    function.__annotations__ = {name: hint for name, hint in hints.items() if _names_an_array(hint)}
    return _CHECKED(function) if function.__annotations__ else function


def only_where_shaped(jaxtyped):
    """``jaxtyping.jaxtyped``, for the import hook, which would otherwise slow every function of the library."""

    def decorator(*arguments, **options):
        if arguments:
            return jaxtyped(*arguments, **options)

        def decorate(target):
            hints = getattr(target, "__annotations__", {}).values()
            shaped = not inspect.isfunction(target) or any(map(_names_an_array, hints))
            return jaxtyped(**options)(target) if shaped else target

        return decorate

    return decorator
