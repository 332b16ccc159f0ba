"""The one transfer verb: any worker can fetch pages by name from any other.

1. The receiver reserves the pages that it lacks, and sends `Fetch`.
2. The holder sends `Pages` as soon as they are in its cache: at once, or chunk by chunk as a
   prefill worker computes them. Meanwhile `Computing` tells the receiver to keep waiting.
3. The receiver writes each frame itself and answers `Landed`, which lets the holder send more.
4. The receiver ends with `EndFetch`, whether it is done, cancelled, preempted or out of patience.

A frame for a fetch that has ended has nowhere to land. A failed fetch is only a cache miss: the
receiver asks its next source for whatever has not arrived, and in the end computes it.
"""
