// What the kernels that unroll sliding windows share.

// Merges the window at `start` of a line whose states lie PITCH apart. It works outwards from a
// pivot that overlapping windows share, so the compiler finds their common parts, and a window
// costs about three merges whatever its length.
template <class Reducer, int KERNEL, int DILATION, int PITCH, class State>
INLINE State fold(const State* line, int start) {
    const int pivot = KERNEL - start / DILATION % KERNEL;
    const State* taps = line + start * PITCH;
    State left = taps[(pivot - 1) * DILATION * PITCH];
#pragma unroll
    for (int t = KERNEL - 2; t >= 0; --t)
        if (t < pivot - 1) left = Reducer::merge(taps[t * DILATION * PITCH], left);
    if (pivot == KERNEL) return left;
    State right = taps[pivot * DILATION * PITCH];
#pragma unroll
    for (int t = 1; t < KERNEL; ++t)
        if (t > pivot) right = Reducer::merge(right, taps[t * DILATION * PITCH]);
    return Reducer::merge(left, right);
}
