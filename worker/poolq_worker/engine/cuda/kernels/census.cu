// `mode` of large windows, in linear time: each window's values are counted in a hash table.
// Counts do not depend on the order of the atomics, so results repeat.
//
// `census` gives a window one block. For a few huge windows, `clear`, `count` and `elect` do the
// same in three launches, with the grid's y splitting each window.

using Key = KEY;
using Tally = TALLY;

struct Sizes : Shape {
    Index outputs, taps, slots;
    Divisor taps_h, taps_w;
};

// Key 0 marks a free slot, so value 0 is counted in slot 0. There are more slots than values.
struct Slot {
    Key key;
    Tally votes;
};

INLINE void add_votes(Slot* table, Index slots, Key key, Tally votes) {
    Index at = 0;
    if (key != 0) {
        constexpr uint64 GOLDEN = 0x9e3779b97f4a7c15;
        const uint64 mixed = key * GOLDEN;
        at = 1 + __umul64hi((mixed ^ mixed >> 32) * GOLDEN, slots - 1);
        for (;; at = at + 1 < slots ? at + 1 : 1) {
            Key held = static_cast<volatile Slot*>(table)[at].key;
            if (held == 0) held = atomicCAS(&table[at].key, Key(0), key);
            if (held == 0 || held == key) break;
        }
    }
    atomicAdd(&table[at].votes, votes);
}

INLINE Index member() { return Index(blockIdx.y) * blockDim.x + threadIdx.x; }
INLINE Index members() { return Index(gridDim.y) * blockDim.x; }

INLINE void clear_table(const Sizes& s, Slot* table) {
    for (int64 at = member(); at < s.slots; at += members()) table[at] = {0, 0};
}

// Labels come in long runs, and each run costs one atomic.
INLINE void count_window(const Context& c, const Sizes& s, Index out_at, Slot* table) {
    const Index channel = s.inner.peel(out_at);
    const Box box(s, out_at);
    Slot run{0, 0};
    for (Index tap = member(); tap < s.taps; tap += members()) {
        Index d = tap;
        const Index w = s.taps_w.peel(d), h = s.taps_h.peel(d);
        if (d >= box.d.count || h >= box.h.count || w >= box.w.count) continue;
        const Index at = box.pixel(s, d, h, w) * s.inner.value + channel;
        const In value = c.x[at];
        if (!c.keeps(value, at)) continue;
        if (Key(value) != run.key) {
            if (run.votes > 0) add_votes(table, s.slots, run.key, run.votes);
            run = {Key(value), 0};
        }
        ++run.votes;
    }
    if (run.votes > 0) add_votes(table, s.slots, run.key, run.votes);
}

INLINE Slot better(Slot a, Slot b) {
    return a.votes > b.votes || (a.votes == b.votes && In(a.key) < In(b.key)) ? a : b;
}

// The block's size is a power of two.
INLINE void elect_winner(const Context& c, Index slots, Index out_at, const volatile Slot* table) {
    __shared__ Slot board[BLOCK];
    Slot best{0, 0};
#pragma unroll 4
    for (Index at = threadIdx.x; at < slots; at += blockDim.x)
        best = better(best, {table[at].key, table[at].votes});
    board[threadIdx.x] = best;
    __syncthreads();
    for (int half = blockDim.x / 2; half > 0; half /= 2) {
        if (threadIdx.x < half) board[threadIdx.x] = best = better(best, board[threadIdx.x + half]);
        __syncthreads();
    }
    if (threadIdx.x == 0) c.y[out_at] = best.votes > 0 ? Out(best.key) : c.settings.fill;
}

INLINE Slot* own_table(const Sizes& s, void* scratch) {
    return static_cast<Slot*>(scratch) + int64(blockIdx.x) * s.slots;
}

// Without scratch, the table lies in shared memory.
extern "C" __global__ void __launch_bounds__(BLOCK) census(PARAMETERS) {
    extern __shared__ Slot near_table[];
    const Sizes s = known(given);
    const Context c{s, x, y, mask, indices, settings};
    Slot* table = scratch ? own_table(s, scratch) : near_table;
    for (Index at = blockIdx.x; at < s.outputs; at += gridDim.x) {
        clear_table(s, table);
        __syncthreads();
        count_window(c, s, at, table);
        __syncthreads();
        elect_winner(c, s.slots, at, table);
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK) clear(PARAMETERS) {
    const Sizes s = known(given);
    clear_table(s, own_table(s, scratch));
}

extern "C" __global__ void __launch_bounds__(BLOCK) count(PARAMETERS) {
    const Sizes s = known(given);
    count_window({s, x, y, mask, indices, settings}, s, blockIdx.x, own_table(s, scratch));
}

extern "C" __global__ void __launch_bounds__(BLOCK) elect(PARAMETERS) {
    const Sizes s = known(given);
    elect_winner({s, x, y, mask, indices, settings}, s.slots, blockIdx.x, own_table(s, scratch));
}
