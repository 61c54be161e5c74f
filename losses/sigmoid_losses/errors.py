"""The error for a call that no kernel can run, and the fallback policy."""

import warnings

_reported_reasons: set[str] = set()


class KernelUnavailableError(RuntimeError):
    """No kernel can run a call. Only `backend="fused"` lets this error reach the caller.

    Attributes:
        reason: Why the kernel is unavailable.
        is_unexpected: Whether a kernel should have worked here, so that a fallback warns.
    """

    def __init__(self, reason: str, *, is_unexpected: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        self.is_unexpected = is_unexpected

    def __str__(self) -> str:
        return (
            f"backend='fused' cannot run this call: {self.reason}. "
            "backend='auto' falls back to the framework's operations"
        )


def check_fallback(error: KernelUnavailableError, backend: str) -> None:
    """Raise `error` if `backend` forbids the composed path; warn once if it is unexpected."""
    if backend == "fused":
        copy = KernelUnavailableError(error.reason, is_unexpected=error.is_unexpected)
        raise copy from error.__cause__
    if backend == "auto" and error.is_unexpected and error.reason not in _reported_reasons:
        _reported_reasons.add(error.reason)
        message = f"sigmoid_losses is using the framework's slower operations: {error.reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
