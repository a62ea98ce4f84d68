// Backward for any windows. A thread makes PACK channels of one input pixel, from the windows
// that hold it, in row-major order.
//
// With ALONG, there is one channel and a pack holds neighbouring pixels of the same windows.

using Mode = GRADIENT;

struct Sizes : Shape {
    Index threads, outputs;
    Divisor packs;
};

// Terms are added in chains of this length, so that a long sum does not drift.
constexpr int CHAIN = 1024;
constexpr int CHANNELS = ALONG ? 1 : PACK;

// Calls `visit(i, window, tap)` for each window of a POOLED axis that holds element `at`.
template <bool POOLED, class Visit> INLINE void holders(const Axis& axis, Index at, Visit visit) {
    if constexpr (!POOLED) {
        visit(0, Window{0, 1, 1, 0, 1}, 0);
    } else {
        const Range range = axis.spanning(at);
#pragma unroll 1
        for (Index i = range.first; i < range.end; ++i) {
            const Window window = axis.window(i);
            Index tap = at - window.start;
            if (axis.dilation.peel(tap) == 0) visit(i, window, tap);
        }
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK) elements(PARAMETERS) {
    const Sizes s = known(given);
    const Index n = Index(blockIdx.x) * BLOCK + threadIdx.x;
    if (n >= s.threads) return;
    Index pixel = ALONG ? n * PACK : n;
    const Index channel = ALONG ? 0 : s.packs.peel(pixel) * PACK;
    const Point p = s.point(pixel);

    double chain[PACK] = {}, total[PACK] = {};
    uint32 terms = 0;
    const auto take = [&](Index at, uint64 own_index, double count) {
        const auto gradients = Pack<In, CHANNELS>::load(x + at);
        using Numbers = Pack<Number, CHANNELS>;
        const Numbers named = SELECTS ? Numbers::load(indices + at) : Numbers{};
        const double weight = 1 / count;
#pragma unroll
        for (int i = 0; i < PACK; ++i)
            if (!SELECTS || uint64(named.values[i % CHANNELS]) == own_index + i / CHANNELS)
                chain[i] += Mode::share(gradients.values[i % CHANNELS], weight);
        if (++terms % CHAIN != 0) return;
#pragma unroll
        for (int i = 0; i < PACK; ++i) total[i] += chain[i], chain[i] = 0;
    };
    holders<(RANK > 2)>(s.d, p.d, [&](Index od, const Window& d, uint64 tap_d) {
        holders<(RANK > 1)>(s.h, p.h, [&](Index oh, const Window& h, uint64 tap_h) {
            const Index row = (p.outer * s.d.out.value + od) * s.h.out.value + oh;
            holders<true>(s.w, p.w, [&](Index ow, const Window& w, uint64 tap_w) {
                take(
                    (row * s.w.out.value + ow) * s.inner.value + channel,
                    INDEX_MODE == image_indices ? s.pixel({0, p.d, p.h, p.w})
                        : (tap_d * h.taps + tap_h) * w.taps + tap_w,
                    d.counted<Mode>() * h.counted<Mode>() * w.counted<Mode>());
            });
        });
    });

    Pack<Out, PACK> pack;
#pragma unroll
    for (int i = 0; i < PACK; ++i) pack.values[i] = convert<Out>(total[i] + chain[i]);
    pack.store(y + n * PACK);
}

// Takes one axis's digit off an index, and says whether it names an element of the window.
INLINE bool peel_inside(const Axis& axis, const Window& window, uint64& index) {
    const uint64 base = INDEX_MODE == image_indices ? axis.size.value : window.taps;
    const Index digit = index % base;
    index /= base;
    const Index at
        = INDEX_MODE == image_indices ? digit : window.start + digit * axis.dilation.value;
    Index steps = at - window.first;
    return steps >= 0 && axis.dilation.peel(steps) == 0 && steps < window.count;
}

// A thread checks one index.
extern "C" __global__ void __launch_bounds__(BLOCK) check(PARAMETERS) {
    const Sizes s = known(given);
    const Index at = Index(blockIdx.x) * BLOCK + threadIdx.x;
    if (at >= s.outputs) return;
    const Box box(s, s.inner.divide(at));
    uint64 index = indices[at];
    const bool inside = peel_inside(s.w, box.w, index)
        && (RANK < 2 || peel_inside(s.h, box.h, index))
        && (RANK < 3 || peel_inside(s.d, box.d, index));
    if (!inside || index != 0) report_stray(scratch);
}
