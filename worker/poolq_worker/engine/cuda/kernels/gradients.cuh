// What the backward kernels know of a mode. They read the output's gradient from `x`, and write
// the input's to `y`. An index is only ever compared, never followed, so a stray one is harmless.

constexpr bool SELECTS = INDEX_MODE != no_indices;

// With DIVIDES, each element of a window gets an even share of its gradient.
template <class Sum, bool DIVIDE, bool INCLUSIVE> struct Gradient : Counting<double, INCLUSIVE> {
    using Total = Sum;
    static constexpr bool DIVIDES = DIVIDE;

    static INLINE Total share(In gradient, Total weight) {
        const Total whole = convert<Total>(widen(gradient));
        return DIVIDES ? multiply(whole, weight) : whole;
    }
};

// The scratch of a backward kernel is a flag that the host reads.
INLINE void report_stray(void* scratch) { *static_cast<int32*>(scratch) = 1; }
