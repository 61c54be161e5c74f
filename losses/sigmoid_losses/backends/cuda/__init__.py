"""The CUDA back end: it launches a kernel on the framework's current stream."""

# Imported first, so that the version check raises before any newer Triton API is used.
from . import requirement as requirement

# isort: split
import ctypes
import math
from collections.abc import Collection
from typing import NamedTuple

from ...dtypes import FLOAT32_OVERFLOW, overflow_to_infinity
from ...errors import KernelUnavailableError
from ..compilation import guard_compilation
from ..framework import FrameworkAdapter, Tensor
from ..kernel import KernelSpec, LaunchArguments
from . import compiler, driver, tiles

IS_CPU = False
MIN_CAPABILITY = 60


def _get_device_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def check_support(device: str, dtypes: Collection[str]) -> None:
    capability = driver.get_capability(_get_device_index(device))
    if capability < MIN_CAPABILITY or not compiler.supports_capability(capability):
        reason = f"this Triton cannot compile for compute capability {capability / 10}"
        raise KernelUnavailableError(reason, is_unexpected=True)


def allocate_history(device: str) -> ctypes.Array[ctypes.c_double]:
    return driver.allocate_pinned_doubles(_get_device_index(device), 2)


class TiledKernel[T: Tensor]:
    """The loaded code of a `KernelSpec` for one `Tiling`."""

    def __init__(
        self, adapter: FrameworkAdapter[T], spec: KernelSpec, tiling: tiles.Tiling
    ) -> None:
        self.adapter, self.spec, self.tiling = adapter, spec, tiling
        self.device_index, self.is_mean = _get_device_index(spec.device), spec.is_mean
        self.sum_count = spec.output_count if spec.has_sums else 0
        self.is_verified = False
        with guard_compilation():
            self.function = driver.load_function(
                compiler.make_loss_kernel(spec, tiling), self.device_index
            )
            if spec.has_sums:  # now, so that a larger batch compiles nothing
                source = compiler.make_reduction_kernel(spec.precision, spec.is_mean)
                self.reduce_partials = driver.load_function(source, self.device_index)

    def launch(self, like: T, arguments: LaunchArguments) -> T | float:
        grid = tiles.choose_grid(self.spec, self.tiling, arguments.size, arguments.columns)
        return self.run_grid(like, arguments, grid)

    def run_grid(self, like: T, arguments: LaunchArguments, grid: tiles.Grid) -> T | float:
        adapter, size, columns, scalars = (
            self.adapter,
            arguments.size,
            arguments.columns,
            arguments.scalars,
        )
        scale: T | float = arguments.nominal_scale
        scale_address = partials_address = 0
        if self.is_mean:
            scale = adapter.empty(like, (), "float64")
            scale_address = scale.data_ptr()
        sum_count = self.sum_count * grid.row_count
        if needs_reduction := sum_count and grid.programs_per_row > 1:
            # A mean's counts of ignored elements follow its partial sums.
            partials = adapter.empty(like, ((sum_count + 1) * grid.programs_per_row,), "float64")
            partials_address = partials.data_ptr()
        scalars = [*scalars, *[1.0 - scalar for scalar in scalars]]
        if not max(map(abs, scalars), default=0) < FLOAT32_OVERFLOW:
            scalars = [overflow_to_infinity(scalar, self.spec.precision) for scalar in scalars]
        history, prediction = arguments.history, arguments.predicted_grad_output
        stream = adapter.get_stream(self.device_index)
        self.function.launch(
            grid.program_count, stream, *arguments.addresses, arguments.value_address,
            arguments.gradient_address, partials_address, scale_address,
            0 if history is None else ctypes.addressof(history), *arguments.repeats,
            *arguments.periods, *arguments.labels, size // columns, columns, grid.row_count,
            grid.row_width, grid.programs_per_row, grid.tiles_per_program, grid.tiles_per_row,
            arguments.nominal_scale, math.nan if prediction is None else prediction, *scalars, 0.0,
        )  # fmt: skip
        if needs_reduction:
            self.reduce_partials.launch(
                sum_count, stream, partials_address, arguments.value_address, scale_address,
                grid.programs_per_row, size, arguments.nominal_scale,
            )  # fmt: skip
        return scale


class _Selection[T: Tensor](NamedTuple):
    key: tuple[object, ...]
    code: TiledKernel[T]
    grid: tiles.Grid


class CudaKernel[T: Tensor]:
    """Selects and caches the `TiledKernel` for the shapes and alignment of each launch."""

    def __init__(self, adapter: FrameworkAdapter[T], spec: KernelSpec) -> None:
        self.adapter, self.spec = adapter, spec
        self.code_by_tiling: dict[tiles.Tiling, TiledKernel[T]] = {}
        self.last_selection: _Selection[T] | None = None

    def _select_code(self, arguments: LaunchArguments) -> _Selection[T]:
        outputs = (arguments.value_address | arguments.gradient_address) & 15
        key = (
            arguments.size, arguments.columns, arguments.repeats, arguments.periods,
            arguments.labels.class_stride, outputs,
            [address & 15 for address in arguments.addresses],
        )  # fmt: skip
        if (selection := self.last_selection) is None or selection.key != key:
            tiling = tiles.choose_tiling(self.spec, arguments)
            if (code := self.code_by_tiling.get(tiling)) is None:
                code = self.code_by_tiling[tiling] = TiledKernel(self.adapter, self.spec, tiling)
            grid = tiles.choose_grid(self.spec, tiling, arguments.size, arguments.columns)
            selection = self.last_selection = _Selection(key, code, grid)
        return selection

    def launch(self, like: T, arguments: LaunchArguments) -> T | float:
        _, code, grid = self._select_code(arguments)
        if not code.is_verified and arguments.verify_code is not None:
            index = code.device_index
            if not driver.is_capturing(index, self.adapter.get_stream(index)):
                arguments.verify_code(code, arguments)
                code.is_verified = True
        return code.run_grid(like, arguments, grid)


make_kernel = CudaKernel
