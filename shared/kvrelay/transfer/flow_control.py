"""How much KV may be in flight. The memory plan needs these sizes, so they import no torch."""

FRAME_BYTES = 4 * 2**20
# Each frame costs both step loops a launch, and on a shared GPU a wait for its turn on the card.
GPU_FRAME_BYTES = 64 * 2**20


def frame_bytes(device_type: str) -> int:
    return GPU_FRAME_BYTES if device_type == "cuda" else FRAME_BYTES


def window_bytes(page_bytes: int, step_pages: int) -> int:
    """Returns how much may be on its way to one peer: two steps' pages, so that sending keeps up.

    This bounds the buffers on both devices and in the sockets, however slow the peer is.
    """
    return max(2 * step_pages * page_bytes, 2 * page_bytes, 2 * FRAME_BYTES)


def staging_bytes(page_bytes: int, step_pages: int, snapshot_bytes: int = 0) -> int:
    """Room for one peer's window, and for the headers and gaps between its frames.

    A snapshot is sent whole, and so may overrun the window.
    """
    return (window_bytes(page_bytes, step_pages) + snapshot_bytes) * 9 // 8
