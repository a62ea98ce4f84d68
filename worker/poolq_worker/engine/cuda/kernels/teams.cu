// Any windows, with all geometry left to run time. A block's x runs over `width` packs of channels
// for each member of the team that shares a window's taps, and its y over windows. The grid's y
// splits windows into parts, whose states `join` then merges. The order of merges is fixed, so
// results repeat.
//
// With ALONG, there is one channel and a pack holds neighbouring taps of one window. With
// BY_PIXEL, only a mask of pixels leaves taps out, and those are not read.

using Reducer = REDUCER;
using State = Reducer::State;

struct Sizes : Shape {
    Index windows, taps, team, parts;
    Divisor width, channel_blocks, taps_h, taps_w;
};

constexpr int CHANNELS = ALONG ? 1 : PACK;

// The taps that a thread has in flight at a time. One outside its window is the window's first.
struct Batch {
    Index at[BATCH];
    bool inside[BATCH];
    Flag flags[BATCH];
};

INLINE Batch locate(const Context& c, const Sizes& s, const Box& box, Index first, Index tap) {
    const Index pitch_w = ALONG ? 1 : s.inner.value, pitch_h = s.w.size.value * pitch_w;
    const Index pitch_d = s.h.size.value * pitch_h;
    Batch batch;
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
        Index rest = tap + b * s.team * s.parts;
        const Index w = (RANK > 1 ? s.taps_w.peel(rest) : rest) * (ALONG ? PACK : 1);
        const Index h = RANK > 2 ? s.taps_h.peel(rest) : RANK > 1 ? rest : 0;
        const Index d = RANK > 2 ? rest : 0;
        batch.inside[b] = w < box.w.count && h < box.h.count && d < box.d.count;
        batch.at[b] = !batch.inside[b] ? first
            : first + d * s.d.dilation.value * pitch_d + h * s.h.dilation.value * pitch_h
                + w * s.w.dilation.value * pitch_w;
        if constexpr (BY_PIXEL) batch.flags[b] = __ldg(c.mask + s.inner.divide(batch.at[b]));
    }
    return batch;
}

// Merges this thread's taps of a window into `states`. The next batch's flags travel with this
// one's values, or each batch would wait for memory twice.
INLINE void reduce_share(
    const Context& c, const Sizes& s, const Box& box, Index channel, Index member, State* states
) {
    const Index plane = box.outer * s.d.size.value + box.d.first;
    const Index pixel = (plane * s.h.size.value + box.h.first) * s.w.size.value + box.w.first;
    const Index first = pixel * (ALONG ? 1 : s.inner.value) + channel;
    const Index step = BATCH * s.team * s.parts;
    Index tap = (s.parts > 1 ? blockIdx.y : 0) * s.team + member;
    Batch next;
    if constexpr (BY_PIXEL) next = locate(c, s, box, first, tap);
    for (; tap < s.taps; tap += step) {
        const Batch batch = BY_PIXEL ? next : locate(c, s, box, first, tap);
        Pack<In, PACK> packs[BATCH];
        bool kept[BATCH];
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
            if constexpr (BY_PIXEL) kept[b] = batch.flags[b] != 0;
            packs[b] = Pack<In, PACK>::load(c.x + (BY_PIXEL && !kept[b] ? first : batch.at[b]));
        }
        if constexpr (BY_PIXEL) next = locate(c, s, box, first, tap + step);
#pragma unroll
        for (int i = 0; i < PACK; ++i) {
            State merged = Reducer::start();
#pragma unroll
            for (int b = 0; b < BATCH; ++b) {
                const Index at = batch.at[b] + i;
#if BY_PIXEL
                const State state = Reducer::step_if(kept[b], c, packs[b].values[i], at);
#else
                const State state = Reducer::step(c, packs[b].values[i], at);
#endif
                merged = Reducer::merge(merged, batch.inside[b] ? state : Reducer::start());
            }
            states[i % CHANNELS] = Reducer::merge(states[i % CHANNELS], merged);
        }
    }
}

// Leaves the whole team's states with its first member. `team` is a power of two, and its members
// lie `apart` threads from each other.
template <int N> INLINE void merge_team(int team, int member, int apart, State* states) {
    __shared__ State board[N][BLOCK];
    const int me = threadIdx.y * blockDim.x + threadIdx.x;
    for (int half = team / 2; half > 0; half /= 2) {
        if (member >= half && member < 2 * half) {
#pragma unroll
            for (int i = 0; i < N; ++i) board[i][me] = states[i];
        }
        __syncthreads();
        if (member < half) {
#pragma unroll
            for (int i = 0; i < N; ++i)
                states[i] = Reducer::merge(states[i], board[i][me + half * apart]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK) teams(PARAMETERS) {
    const Sizes s = known(given);
    const Context c{s, x, y, mask, indices, settings};
    State* partial = static_cast<State*>(scratch);
    Index block = blockIdx.x;
    // Where the sizes are constants, a lone thread's taps then lie at constant offsets.
    const Index member = s.team > 1 ? s.width.divide(threadIdx.x) : 0;
    const Index lane = threadIdx.x - member * s.width.value;
    const Index channel = (s.channel_blocks.peel(block) * s.width.value + lane) * CHANNELS;
    const Index n = block * blockDim.y + threadIdx.y;
    const bool active = n < s.windows && channel < s.inner.value;
    const Box box(s, active ? n : 0);

    State states[CHANNELS];
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) states[i] = Reducer::start();
    if (active) reduce_share(c, s, box, channel, member, states);
    merge_team<CHANNELS>(s.team, member, s.width.value, states);
    if (!active || member > 0) return;

    const Index at = n * s.inner.value + channel;
    if (s.parts > 1) {
#pragma unroll
        for (int i = 0; i < CHANNELS; ++i)
            partial[int64(at + i) * s.parts + blockIdx.y] = states[i];
        return;
    }
    write<Reducer, CHANNELS>(c, at, states, [&](int) { return box.count<Reducer>(); });
}

// A block's x runs over outputs, and its y over the parts of each.
extern "C" __global__ void __launch_bounds__(BLOCK) join(PARAMETERS) {
    const Sizes s = known(given);
    const Context c{s, x, y, mask, indices, settings};
    const State* partial = static_cast<State*>(scratch);
    const Index at = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    const bool active = at < s.windows * s.inner.value;
    State state = Reducer::start();
    for (Index part = threadIdx.y; active && part < s.parts; part += blockDim.y)
        state = Reducer::merge(state, partial[int64(at) * s.parts + part]);
    merge_team<1>(blockDim.y, threadIdx.y, blockDim.x, &state);
    if (!active || threadIdx.y > 0) return;
    const Box box(s, s.inner.divide(at));
    write<Reducer, 1>(c, at, &state, [&](int) { return box.count<Reducer>(); });
}
