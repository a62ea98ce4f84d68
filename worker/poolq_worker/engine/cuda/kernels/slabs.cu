// Overlapping windows over any channels, an axis at a time, so that a wide window costs about as
// much as a narrow one. A block makes a tile of ITEMS x TILE_D x TILE_H x TILE_W windows of CHANNELS
// channels, in three passes through shared memory. Neighbouring threads always read and write
// neighbouring elements of the arrays, whatever the sizes and their alignment.
//
// The first pass reduces D as it loads, the second W, and the third H as it stores. With DIRECT, H
// is not pooled and a pixel's channels fill a sector, so the second pass stores.

using Reducer = REDUCER;
using State = Reducer::State;

struct Sizes : Shape {
    Index outer;
    Divisor slabs, tiles_w, tiles_h, tiles_d;
};

constexpr int IN_D = (TILE_D - 1) * STRIDE_D + KERNEL_D;
constexpr int IN_H = (TILE_H - 1) * STRIDE_H + KERNEL_H;
constexpr int IN_W = (TILE_W - 1) * STRIDE_W + KERNEL_W;
constexpr int LINES = ITEMS * TILE_D * IN_H;

// The first window of a tile.
struct Corner {
    Index outer, d, h, w, channel;
};

// Takes the last digit off a mixed-radix number.
template <uint32 RADIX> INLINE int peel(uint32& n) {
    const uint32 digit = n % RADIX;
    n /= RADIX;
    return digit;
}

// A thread's tasks come in batches with no branch between them, so that their loads overlap.
template <int TASKS, int BATCH = 1, class Task> INLINE void share_out(Task task) {
    constexpr int BATCHED = BATCH > 1 ? TASKS - TASKS % (BATCH * BLOCK) : 0;
#pragma unroll 1
    for (int first = 0; first < BATCHED; first += BATCH * BLOCK) {
#pragma unroll
        for (int i = 0; i < BATCH; ++i) task(first + i * BLOCK + threadIdx.x);
    }
#pragma unroll 1
    for (uint32 n = BATCHED + threadIdx.x; n < TASKS; n += BLOCK) task(n);
}

// Gives `put` the states of RUN neighbouring windows, over the states that `get` gives.
template <int KERNEL, int STRIDE, int RUN, class Get, class Put> INLINE void slide(Get get, Put put) {
    constexpr int SPAN = (RUN - 1) * STRIDE + KERNEL;
    State line[SPAN];
#pragma unroll
    for (int i = 0; i < SPAN; ++i) line[i] = get(i);
#pragma unroll
    for (int i = 0; i < RUN; ++i) put(i, fold<Reducer, KERNEL, 1, 1>(line, i * STRIDE));
}

INLINE bool below(Index n, Index end) {
    return sizeof(Index) == 4 ? uint32(n) < uint32(end) : uint64(n) < uint64(end);
}

INLINE bool is_output(const Sizes& s, const Corner& o) {
    return (o.outer < s.outer) & (o.d < s.d.out.value) & (o.h < s.h.out.value)
        & (o.w < s.w.out.value) & (o.channel < s.inner.value);
}

INLINE Index position(const Sizes& s, const Corner& o) {
    const Index row = (o.outer * s.d.out.value + o.d) * s.h.out.value + o.h;
    return (row * s.w.out.value + o.w) * s.inner.value + o.channel;
}

// Says whether the output needs mending.
INLINE bool finish(const Context& c, const Sizes& s, const Corner& o, State state) {
    const auto count = counted<Reducer, KERNEL_D>(s.d, o.d) * counted<Reducer, KERNEL_H>(s.h, o.h)
        * counted<Reducer, KERNEL_W>(s.w, o.w);
    return is_output(s, o)
        && write<Reducer, 1>(c, position(s, o), &state, [&](int) { return count; });
}

// With WITHIN, the tile's span of D lies wholly in the input, so no load needs a check.
template <bool WITHIN>
INLINE void reduce_deep(const Context& c, const Sizes& s, const Corner& tile, State* board) {
    const Index top = tile.d * STRIDE_D - s.d.before;
    const int64 pitch = s.h.size.value * s.w.size.value * s.inner.value;
    share_out<ITEMS * IN_H * IN_W * CHANNELS, LOAD_BATCH>([&](uint32 n) {
        const int channel = peel<CHANNELS>(n), column = peel<IN_W>(n), row = peel<IN_H>(n);
        const Point p{
            tile.outer + Index(n),
            0,
            tile.h * STRIDE_H - s.h.before + row,
            tile.w * STRIDE_W - s.w.before + column,
        };
        const bool real = (p.outer < s.outer) & below(p.h, s.h.size.value)
            & below(p.w, s.w.size.value) & (tile.channel + channel < s.inner.value);
        const Index depth = real ? s.d.size.value : 0;
        const auto is_inside = [&](int i) { return WITHIN || below(top + i, depth); };
        // Unchecked, a line outside the input reads the first one instead, and drops what it made.
        const int64 first
            = (real ? s.pixel(p) * s.inner.value + tile.channel + channel : 0) + top * pitch;
        State* to = board + (n * TILE_D * IN_H + row) * WIDE_PITCH + column * CHANNELS + channel;

        // Hidden from the compiler, which would work it out anew for each load that has a check.
        const In* from = c.x + first;
        asm("" : "+l"(from));

        // All loads are in flight before the first is used.
        In values[IN_D];
#pragma unroll
        for (int i = 0; i < IN_D; ++i)
            values[i] = is_inside(i) ? Pack<In, 1>::load(from + i * pitch).values[0] : In();
        slide<KERNEL_D, STRIDE_D, TILE_D>(
            [&](int i) {
                const State state = Reducer::step(c, values[i], is_inside(i) ? first + i * pitch : 0);
                return is_inside(i) ? state : Reducer::start();
            },
            [&](int i, State state) {
                to[i * IN_H * WIDE_PITCH] = real || !WITHIN ? state : Reducer::start();
            });
    });
}

INLINE bool reduce_across(
    const Context& c, const Sizes& s, const Corner& tile, const State* board, State* narrow
) {
    bool spoilt = false;
    share_out<TILE_W / RUN_W * LINES * CHANNELS>([&](uint32 n) {
        const int channel = peel<CHANNELS>(n), line = peel<LINES>(n), column = n * RUN_W;
        const State* from = board + line * WIDE_PITCH + column * STRIDE_W * CHANNELS + channel;
        slide<KERNEL_W, STRIDE_W, RUN_W>(
            [&](int i) { return from[i * CHANNELS]; },
            [&](int i, State state) {
                if constexpr (DIRECT) {
                    const Corner o{
                        tile.outer + line / TILE_D, tile.d + line % TILE_D, 0,
                        tile.w + column + i, tile.channel + channel,
                    };
                    spoilt |= finish(c, s, o, state);
                } else {
                    narrow[line * NARROW_PITCH + (column + i) * CHANNELS + channel] = state;
                }
            });
    });
    return spoilt;
}

INLINE bool reduce_down(const Context& c, const Sizes& s, const Corner& tile, const State* narrow) {
    constexpr int PLANES = IN_H == 1 ? TILE_D : 1;
    bool spoilt = false;
    share_out<ITEMS * TILE_D / PLANES * TILE_W * CHANNELS>([&](uint32 n) {
        const int channel = peel<CHANNELS>(n), column = peel<TILE_W>(n);
        const State* from = narrow + n * PLANES * IN_H * NARROW_PITCH + column * CHANNELS + channel;
        const int first = peel<TILE_D / PLANES>(n);
#pragma unroll
        for (int plane = 0; plane < PLANES; ++plane) {
            slide<KERNEL_H, STRIDE_H, TILE_H>(
                [&](int i) { return from[(plane * IN_H + i) * NARROW_PITCH]; },
                [&](int i, State state) {
                    const Corner o{
                        tile.outer + Index(n), tile.d + first + plane, tile.h + i,
                        tile.w + column, tile.channel + channel,
                    };
                    spoilt |= finish(c, s, o, state);
                });
        }
    });
    return spoilt;
}

extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT) slabs(PARAMETERS) {
    extern __shared__ uint4 room[];
    State *board = reinterpret_cast<State*>(room), *narrow = board + LINES * WIDE_PITCH;
    const Sizes s = known(given);
    const Context c{s, x, y, mask, indices, settings};
    Index block = blockIdx.x;
    const Index channel = s.slabs.peel(block) * CHANNELS, w = s.tiles_w.peel(block) * TILE_W;
    const Index h = s.tiles_h.peel(block) * TILE_H, d = s.tiles_d.peel(block) * TILE_D;
    const Corner tile{block * ITEMS, d, h, w, channel};

    const Index top = d * STRIDE_D - s.d.before;
    if (top >= 0 && top + IN_D <= s.d.size.value) reduce_deep<true>(c, s, tile, board);
    else reduce_deep<false>(c, s, tile, board);
    __syncthreads();
    bool spoilt = reduce_across(c, s, tile, board, narrow);
    if constexpr (!DIRECT) {
        __syncthreads();
        spoilt = reduce_down(c, s, tile, narrow);
    }
    if (!MENDS || !__syncthreads_or(spoilt)) return;
    share_out<ITEMS * TILE_D * TILE_H * TILE_W * CHANNELS>([&](uint32 n) {
        Corner o = tile;
        o.channel += peel<CHANNELS>(n), o.w += peel<TILE_W>(n), o.h += peel<TILE_H>(n);
        o.d += peel<TILE_D>(n), o.outer += n;
        if (is_output(s, o)) mend(c, position(s, o));
    });
}
