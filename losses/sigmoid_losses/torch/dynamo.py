"""Helpers that need Dynamo. Importing it takes a second, so this module is loaded lazily."""

from collections.abc import Callable
from typing import Any

import torch


def _call_function(function: Callable[..., object], *arguments: object) -> object:
    return function(*arguments)


# Dynamo must not trace the eager path, which works with raw addresses.
call_untraced: Callable[..., Any] = torch.compiler.disable(_call_function)  # type: ignore[no-untyped-call]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def can_break_graph() -> bool:
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator
        from torch._dynamo.utils import _get_error_on_graph_break

        translator = InstructionTranslator.current_tx()
        return not (translator.one_graph or translator.export or _get_error_on_graph_break())
    except (ImportError, AttributeError):
        return False
