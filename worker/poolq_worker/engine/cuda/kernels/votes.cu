// `mode` of small windows. A thread holds a window in registers and compares every pair. It makes
// EACH outputs, a block apart, so that enough loads are in flight.

struct Sizes : Shape {
    Index outputs;
};

constexpr int TAPS = TAPS_D * TAPS_H * TAPS_W;

INLINE Out most_frequent(const Context& c, Index out_at) {
    const Shape& s = c.shape;
    const Index channel = SCALAR ? 0 : s.inner.peel(out_at);
    const Box box(s, out_at);
    decltype(widen(In())) values[TAPS];
    bool kept[TAPS];
#pragma unroll
    for (int t = 0; t < TAPS; ++t) {
        const int d = t / (TAPS_H * TAPS_W), h = t / TAPS_W % TAPS_H, w = t % TAPS_W;
        const bool inside = EVEN || (d < box.d.count && h < box.h.count && w < box.w.count);
        const Index pixel = inside ? box.pixel(s, d, h, w) : 0;
        const Index at = SCALAR ? pixel : pixel * s.inner.value + channel;
        values[t] = c.x[at];
        kept[t] = inside & c.keeps(values[t], at);
    }
    // A value's first tap sees all its votes, so no tap needs to look back.
    Out winner = c.settings.fill;
    int most = 0;
#pragma unroll
    for (int t = 0; t < TAPS; ++t) {
        int votes = 1;
#pragma unroll
        for (int later = t + 1; later < TAPS; ++later)
            votes += kept[later] & (values[later] == values[t]);
        if (kept[t] & ((votes > most) | ((votes == most) & (values[t] < winner)))) {
            most = votes;
            winner = values[t];
        }
    }
    return winner;
}

extern "C" __global__ void __launch_bounds__(BLOCK) votes(PARAMETERS) {
    const Sizes s = known(given);
    const Context c{s, x, y, mask, indices, settings};
    const Index first = Index(blockIdx.x) * (EACH * BLOCK) + threadIdx.x;
    Out winners[EACH];
#pragma unroll
    for (int i = 0; i < EACH; ++i)
        winners[i] = most_frequent(c, min(first + i * BLOCK, s.outputs - 1));
#pragma unroll
    for (int i = 0; i < EACH; ++i)
        if (first + i * BLOCK < s.outputs) y[first + i * BLOCK] = winners[i];
}
