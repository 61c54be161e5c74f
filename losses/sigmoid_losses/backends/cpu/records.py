"""The memory layouts through which Python describes a kernel and a launch to the outer loop."""

import numpy as np

from ..kernel import LabelArguments
from .intrinsics import make_record_view
from .vectors import STEP_BYTES

BLOCK_SIZE = 2048  # elements; the scratch buffers of one block stay in the L1 cache
# Two blocks of float64, so that a periodic input can start at any offset, and one more step.
BUFFER_BYTES = 2 * BLOCK_SIZE * 8 + 2 * STEP_BYTES
MAX_BUFFERS = 24
MAX_SUMS = 5
MAX_PARTIALS = 1024  # a sum is split into at most this many parts, for any number of threads
# A launch returns this times the number of ignored elements, plus 1 if any input is invalid.
STATUS_PER_IGNORED_ELEMENT = 2

ELEMENTWISE, ROW_SUMS, SUM, MEAN = range(4)
DENSE, INDICES, SPARSE, CLASS_MAP = range(4)
IGNORED_COUNT, INVALID_COUNT, FIRST_SUM = range(3)  # the doubles that the inner loop returns

KERNEL = np.dtype(
    [
        # The addresses of compiled functions.
        ("worker", "i8"),
        ("inner_loop", "i8"),
        ("parallel", "i8"),
        ("get_thread_index", "i8"),
        ("get_thread_count", "i8"),
        ("output", "i8"),  # ELEMENTWISE, ROW_SUMS, SUM or MEAN
        ("sum_count", "i8"),
        ("encoding", "i8"),  # DENSE, INDICES, SPARSE or CLASS_MAP
        ("itemsize", "i8"),  # of the compute dtype
        ("index_itemsize", "i8"),
        ("ignore_index", "f8"),
        ("label_tolerance", "f8"),
        ("input_count", "i8"),  # the buffers before the value and the gradient
        ("buffer_itemsizes", "i8", MAX_BUFFERS),  # 0 for a buffer that is not streamed
    ],
    align=True,
)

LAUNCH = np.dtype(
    [
        ("kernel", "i8"),
        ("thread_count", "i8"),
        ("size", "i8"),
        ("columns", "i8"),
        *((name, "i8") for name in LabelArguments._fields),
        ("scale", "f8"),
    ],
    align=True,
)
LAUNCH_BYTES = LAUNCH.itemsize


def get_launch_format(input_count: int, scalar_count: int) -> str:
    """Return the `struct` format of a launch.

    After the LAUNCH record come the addresses of the inputs, the value and the gradient; the
    inputs' repeats; their periods; and the scalars.
    """
    return f"{LAUNCH_BYTES // 8 - 1}qd{3 * input_count + 2}q{scalar_count}d"


# How the work is partitioned. A group is the elements of one sum, or as many short rows as fit in
# a block. It is split into parts, and one thread processes each part.
PARTITION = np.dtype(
    [
        ("launch", "i8"),
        ("group_size", "i8"),
        ("parts_per_group", "i8"),
        ("part_size", "i8"),
        ("part_count", "i8"),
        ("has_short_rows", "i8"),
        ("is_invalid", "i8"),
        ("ignored_counts", "f8", MAX_PARTIALS),
        ("sums", "f8", MAX_SUMS * MAX_PARTIALS),
    ],
    align=True,
)
PARTITION_BYTES = PARTITION.itemsize

view_kernel, view_launch, view_partition = map(make_record_view, (KERNEL, LAUNCH, PARTITION))
