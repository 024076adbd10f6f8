"""Every constant that kernels are tuned by, in one record for each processor family.

They change only speed and the order of sums. `python -m bench calibrate` measures a record on the machine at hand.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Costs:
    """Times are in cycles of one core, and speeds in bytes for each cycle."""

    # These describe the core and its memory.
    fma_latency: int = 4
    fma_units: int = 2
    spare_adders: bool = False  # Float additions have units of their own, beside the multipliers.
    slow_denormals: bool = True  # Multiplying a denormal takes many times as long.
    memory_speed: float = 3
    shared_cache_speed: float = 16
    shared_cache_bytes: int = 4 << 20  # A kernel can count on keeping this much in the last-level cache.
    first_level_bytes: int = 12 << 10  # It can count on this much of the first level.
    prefetch_level: int = 2  # Coming data is best asked for in this cache.
    overlap_loss: float = 0.3  # When computing and waiting overlap, this share of the shorter one still counts.
    step_cycles: int = 4_000  # Another step costs this much, in waiting for the threads.

    # These set the size of tasks.
    gemm_task_cycles: int = 8_000
    stencil_task_cycles: int = 6_000
    encoding_task_cycles: int = 4_000
    loop_task_work: int = 1 << 16  # It counts elements times instructions.
    top_k_task_elements: int = 1 << 13
    tree_task_rows: int = 256  # A task also makes at least this many walks.
    streamed_task_bytes: int = 32 << 10
    expanded_task_tiles: int = 32  # A task takes this many tiles past a panel that it had to fetch or expand.
    enough_tasks: int = 32

    # These shape loops.
    reduction_vectors: int = 4  # This many sums at once hide the latency of each addition.
    transposed_side: int = 64
    fused_rows: int = 24
    trees_together: int = 8
    unrolled_taps: int = 16
    unrolled_steps: int = 16  # A tile one vector wide has this many steps of depth written out.
    unrolled_epilogue: int = 12  # An epilogue of more instructions waits until there are several vectors for it.

    # These choose and block matrix products.
    most_tile_rows: int = 8  # Each row may need an address register.
    streamed_rows: int = 3  # Up to this many rows are multiplied one by one.
    few_tiles: int = 64  # Over more tiles of rows, the wait for a block's first use is lost in the rest.
    very_few_tiles: int = 10
    shortest_band: int = 3
    stream_lead_bytes: int = 2 << 10
    skipped_depth: int = 64  # A tap this deep is worth skipping where it reads only padding.
    encoding_scale: float = 1  # It multiplies what each micro-kernel states for encoding a value.
    row_scale_cycles: float = 25  # It takes this long to find the scale of a row or of a chunk of one.
    copy_cycles: float = 0.1  # A value takes this long to pass through memory.
    microkernel_margin: float = 0.95  # Another micro-kernel must take less than this share of the plain one's time.

    # These choose and block Winograd's algorithm.
    winograd_margin: float = 0.9
    transform_cycles: float = 1.75  # Each vector of each plane takes this long in each pass.
    pixel_cycles: float = 2  # It takes this long to find an input pixel.
    gauge_cycles: float = 2  # It takes this long to test one.
    expanding_cycles: float = 7  # It takes this long to transform a vector of weights at run time.
    most_expanding: float = 0.1  # Memory is not worth a larger share of the products' time.
    resident_cycles: float = 0.1  # This is the price of a byte of weights, since memory counts besides time.
    fused_tiles: int = 24
    bundle_channels: int = 128
    prefetched_weights: int = 1024
    crowded_share: float = 0.6  # With that share of direct tiles, the others' products cost more than they save.


# The keys are LLVM's names for the processors. Others take the defaults of their architecture.
FAMILIES = {
    "x86_64": Costs(),
    "aarch64": Costs(slow_denormals=False),
    "znver3": Costs(spare_adders=True),
    "znver4": Costs(spare_adders=True),
    "znver5": Costs(spare_adders=True, slow_denormals=False, memory_speed=5, prefetch_level=1),
}
