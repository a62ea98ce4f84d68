// Short windows that lie end to end in memory, as in the global pooling of small planes. A block
// copies its windows to shared memory in whole packs, wherever their edges fall. Its x then runs
// over windows, and its y over the team that shares one.

using Reducer = REDUCER;
using State = Reducer::State;

struct Sizes : Shape {
    Index windows, block_windows, team;
};

// `from` lies on a pack's edge, and `count` is at most BATCH packs for each thread.
INLINE void stage(const In* from, int count, In* staged) {
    const int me = threadIdx.y * blockDim.x + threadIdx.x, whole = count / PACK;
    Pack<In, PACK> packs[BATCH];
#pragma unroll
    for (int b = 0; b < BATCH; ++b)
        if (me + b * BLOCK < whole) packs[b] = Pack<In, PACK>::load(from + (me + b * BLOCK) * PACK);
#pragma unroll
    for (int b = 0; b < BATCH; ++b)
        if (me + b * BLOCK < whole) packs[b].store(staged + (me + b * BLOCK) * PACK);
    if (whole * PACK + me < count) staged[whole * PACK + me] = from[whole * PACK + me];
}

extern "C" __global__ void __launch_bounds__(BLOCK) runs(PARAMETERS) {
    extern __shared__ uint4 room[];
    __shared__ State board[BLOCK];
    const Sizes s = known(given);
    const Context c{s, x, y, mask, indices, settings};
    In* staged = reinterpret_cast<In*>(room);
    const Index first = Index(blockIdx.x) * s.block_windows;
    const int length = s.w.kernel, windows = min(s.block_windows, s.windows - first);
    stage(x + first * length, windows * length, staged);
    __syncthreads();

    const int window = threadIdx.x;
    State state = Reducer::start();
    if (window < windows) {
        // Windows of an even length each begin at another tap, and so in another bank.
        const int turn = length % 2 ? 0 : window % length;
#pragma unroll 8
        for (int t = threadIdx.y; t < length; t += s.team) {
            const int at = window * length + t + turn - (t + turn < length ? 0 : length);
            state = Reducer::merge(state, Reducer::step(c, staged[at], first * length + at));
        }
    }
    if (s.team > 1) {
        board[threadIdx.y * s.block_windows + window] = state;
        __syncthreads();
    }
    if (window >= windows || threadIdx.y > 0) return;
    for (int member = 1; member < s.team; ++member)
        state = Reducer::merge(state, board[member * s.block_windows + window]);
    write<Reducer, 1>(c, first + window, &state, [&](int) { return Reducer::Count(length); });
}
