"""The fused layers' parts for GPUs: Triton kernels, and torch for the dense work. None waits for the device."""

TILE = 16384  # atoms whose wide rows exist at once


def tiles(rows: range, size: int = TILE) -> list[slice]:
    return [slice(start, min(start + size, rows.stop)) for start in rows[::size]]
