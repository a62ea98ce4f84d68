// Each mode, once. The loops know a mode only by these members:
//
//   start()              the state of no elements
//   step(value, at)      the state of one element, which lies at flat position `at` of the input
//   merge(a, b)          the state of both; it is called in any order and grouping
//   finish(state, count) the output, where `count` is the window's elements, and its taps in the
//                        declared padding too if COUNTS_PADDING

template <class T> struct Max {
    using In = T;
    using Out = T;
    using State = decltype(widen(T()));
    using Count = uint32;
    static constexpr bool COUNTS_PADDING = false;

    static INLINE State start() { return lowest<State>(); }
    static INLINE State step(In value, int64) { return widen(value); }
    static INLINE State merge(State a, State b) { return greater(a, b); }
    static INLINE Out finish(State state, Count) { return convert<Out>(state); }
};

// `Sum` holds any window's sum, and `Divisor` twice any window's count.
template <class T, class Sum, class Divisor, bool INCLUSIVE> struct Average {
    using In = T;
    using Out = T;
    using State = Sum;
    using Count = Divisor;
    static constexpr bool COUNTS_PADDING = INCLUSIVE;

    static INLINE State start() { return 0; }
    static INLINE State step(In value, int64) { return convert<Sum>(widen(value)); }
    static INLINE State merge(State a, State b) { return a + b; }
    static INLINE Out finish(State state, Count count) { return mean<Out>(state, count); }
};
