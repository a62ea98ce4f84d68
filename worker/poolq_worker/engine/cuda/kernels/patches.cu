// Backward for small sliding windows without dilation, unrolled. A thread makes ROWS x COLUMNS
// input pixels of CHANNELS channels. A patch is a whole number of strides each way, so the
// compiler knows which of the windows around it hold which of its pixels.
//
// Either a thread has all channels (FLAT), so that its part of a row is one run of packs, or a
// pack is its channels of one pixel.

using Mode = GRADIENT;
using Total = Mode::Total;

struct Sizes : Shape {
    Index threads;
    Divisor channel_groups, column_groups, row_groups, period;
};

// The windows that a patch reads along an axis, counted from the first of the OWN ones, whose
// indices it checks. Every window is one patch's own.
template <int LENGTH, int KERNEL, int STRIDE, int BEFORE> struct Around {
    static constexpr int OWN = LENGTH / STRIDE;
    static constexpr int FIRST = -((KERNEL - 1 - BEFORE) / STRIDE);  // BEFORE is below KERNEL.
    static constexpr int END = (LENGTH - 1 + BEFORE) / STRIDE + 1;

    static INLINE bool owns(int window) { return window >= 0 && window < OWN; }
    static INLINE int tap(int window, int pixel) { return pixel + BEFORE - window * STRIDE; }
    static INLINE bool holds(int window, int pixel) {
        return tap(window, pixel) >= 0 && tap(window, pixel) < KERNEL;
    }
};
using Down = Around<ROWS, KERNEL_H, STRIDE_H, BEFORE_H>;
using Across = Around<COLUMNS, KERNEL_W, STRIDE_W, BEFORE_W>;

constexpr int WIDTH = COLUMNS * CHANNELS;
constexpr int LOAD = FLAT ? 1 : CHANNELS;
constexpr int AREA = KERNEL_H * KERNEL_W;

struct Choice {
    int tap;  // Counted as a `mask` index. It means nothing unless the choice is valid.
    bool valid;
};

INLINE bool below(Index n, Index end) { return (n >= 0) & (n < end); }

// Reads the index of the window whose first tap lies at `start`. Nothing short-circuits, since a
// branch would make the next loads wait for this one.
INLINE Choice choice_of(const Shape& s, Number index, const Point& start) {
    if (INDEX_MODE == mask_indices) {
        const uint32 tap = index;
        const bool valid = (uint64(index) < KERNEL_D * AREA)
            & (RANK < 3 || below(start.d + Index(tap / AREA), s.d.size.value))
            & (EVEN || below(start.h + Index(tap / KERNEL_W % KERNEL_H), s.h.size.value))
            & (EVEN || below(start.w + Index(tap % KERNEL_W), s.w.size.value));
        return {int(tap), valid};
    }
    const bool in_plane = uint64(index) < s.d.size.value * s.h.size.value * s.w.size.value;
    Index rest = in_plane ? index : 0;
    const Index w = s.w.size.peel(rest) - start.w;
    const Index h = (RANK > 2 ? s.h.size.peel(rest) : rest) - start.h;
    const Index d = RANK > 2 ? rest - start.d : 0;
    const bool valid = in_plane & below(d, KERNEL_D) & below(h, KERNEL_H) & below(w, KERNEL_W);
    return {int((uint32(d) * KERNEL_H + uint32(h)) * KERNEL_W + uint32(w)), valid};
}

// One axis's factor of a window's weight. EVEN says that it is the same for all windows.
template <int KERNEL> INLINE Total weight(const Axis& axis, Index i) {
    return Total(1) / Total(EVEN ? KERNEL : axis.sliding(i).counted<Mode>());
}

INLINE Index nearest(const Axis& axis, Index i) {
    return max(Index(0), min(i, axis.out.value - 1));
}

// Adds one plane of windows to the patch whose first own window is `own`, and says whether an index
// strays. Loads are clamped, not skipped, so that all are in flight together.
INLINE bool add_plane(
    const Context& c, const Point& own, Index d, Index channel, Total (*totals)[WIDTH]
) {
    const Shape& s = c.shape;
    const Index inner = FLAT ? CHANNELS : s.inner.value;
    const Index start_d = RANK > 2 ? own.d * s.d.stride.value - s.d.before : 0;
    const Index plane = (own.outer * s.d.out.value + own.d) * s.h.out.value;
    bool stray = false;
#pragma unroll
    for (int j = Down::FIRST; j < Down::END; ++j) {
        const Index oh = nearest(s.h, own.h + j);
        const Total row_weight = weight<KERNEL_D>(s.d, own.d) * weight<KERNEL_H>(s.h, oh);
        // Without indices, a row of windows gives the same line to every row that it holds.
        Total line[WIDTH] = {};
#pragma unroll
        for (int k = Across::FIRST; k < Across::END; ++k) {
            const Index ow = nearest(s.w, own.w + k);
            const bool real = (oh == own.h + j) & (ow == own.w + k);
            const Index at = ((plane + oh) * s.w.out.value + ow) * inner + channel;
            const Point start{0, start_d, oh * STRIDE_H - BEFORE_H, ow * STRIDE_W - BEFORE_W};
#pragma unroll
            for (int i = 0; i < CHANNELS; ++i) {
                const Index pack = at + i / LOAD * LOAD;
                const In gradient = Pack<In, LOAD>::load(c.x + pack).values[i % LOAD];
                const Total share
                    = Mode::share(real ? gradient : In{}, row_weight * weight<KERNEL_W>(s.w, ow));
                if constexpr (SELECTS) {
                    const auto named = Pack<Number, LOAD>::load(c.indices + pack);
                    const Choice choice = choice_of(s, named.values[i % LOAD], start);
                    if (Down::owns(j) && Across::owns(k)) stray |= !choice.valid;
                    const uint32 tap = uint32(choice.tap) - uint32(d - start_d) * AREA;
#pragma unroll
                    for (int e = 0; e < ROWS * COLUMNS; ++e) {
                        const int r = e / COLUMNS, q = e % COLUMNS;
                        if (!Down::holds(j, r) || !Across::holds(k, q)) continue;
                        Total& total = totals[r][q * CHANNELS + i];
                        const Total sum = OVERLAP ? add(total, share) : share;
                        total = tap == Down::tap(j, r) * KERNEL_W + Across::tap(k, q) ? sum : total;
                    }
                } else {
#pragma unroll
                    for (int q = 0; q < COLUMNS; ++q) {
                        Total& total = line[q * CHANNELS + i];
                        if (Across::holds(k, q))
                            total = Across::holds(k - 1, q) ? add(total, share) : share;
                    }
                }
            }
        }
#pragma unroll
        for (int e = 0; e < (SELECTS ? 0 : ROWS * WIDTH); ++e) {
            const int r = e / WIDTH, i = e % WIDTH;
            const bool first = RANK < 3 && !Down::holds(j - 1, r);
            if (Down::holds(j, r)) totals[r][i] = first ? line[i] : add(totals[r][i], line[i]);
        }
    }
    return stray;
}

// Says whether an index of this thread's patch strays. Unless it WRITES, it reads no gradient.
template <bool WRITES> INLINE bool make_patch(const Context& c, const Sizes& s, Index block) {
    Index n = block * BLOCK + threadIdx.x;
    if (n >= s.threads) return false;
    const Index inner = FLAT ? CHANNELS : s.inner.value;
    const Index channel = FLAT ? 0 : s.channel_groups.peel(n) * CHANNELS;
    const Index column = s.column_groups.peel(n), row = s.row_groups.peel(n);
    const Index plane = n;
    const Index d = RANK > 2 ? s.d.size.peel(n) : 0;

    Total totals[ROWS][WIDTH] = {};
    bool stray = false;
    const Range deep = RANK > 2 ? s.d.spanning(d) : Range{0, 1};
#pragma unroll 1
    for (Index od = deep.first; od < deep.end; ++od)
        stray |= add_plane(c, {n, od, row * Down::OWN, column * Across::OWN}, d, channel, totals);
    if (!WRITES) return stray;

    const Index length = s.w.size.value * inner;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        const Index h = row * ROWS + r;
#pragma unroll
        for (int p = 0; p < WIDTH / PACK; ++p) {
            Pack<Out, PACK> pack;
#pragma unroll
            for (int i = 0; i < PACK; ++i) pack.values[i] = convert<Out>(totals[r][p * PACK + i]);
            const Index at = column * COLUMNS * inner + channel + p * (FLAT ? PACK : inner);
            if (h < s.h.size.value && at < length)
                pack.store(c.y + (plane * s.h.size.value + h) * length + at);
        }
    }
    return stray;
}

// Checks every index. With indices, the last block of each period leaves its writing to `rest`.
extern "C" __global__ void __launch_bounds__(BLOCK) patches(PARAMETERS) {
    const Sizes s = known(given);
    const Context c{s, x, y, mask, indices, settings};
    Index periods = blockIdx.x;
    const bool waits = SELECTS && s.period.peel(periods) == s.period.value - 1;
    if (waits ? make_patch<false>(c, s, blockIdx.x) : make_patch<true>(c, s, blockIdx.x))
        report_stray(scratch);
}

extern "C" __global__ void __launch_bounds__(BLOCK) rest(PARAMETERS) {
    const Sizes s = known(given);
    const Context c{s, x, y, mask, indices, settings};
    if (SELECTS) make_patch<true>(c, s, (blockIdx.x + 1) * s.period.value - 1);
}
