// The reducers of lp and, with GEM, of gem.

template <bool GEM> INLINE double base_of(In value) {
    const double wide = convert<double>(widen(value));
    return GEM ? greater(wide, 1e-6) : fabs(wide);
}

// For a P of 1, 2 or 3 and any input but float64, whose powers a double holds as they are.
template <bool GEM, class Counter, int P> struct SmallPower : Counting<Counter> {
    using State = double;

    static INLINE State start() { return 0; }
    static INLINE State step(const Context&, In value, Index) {
        const double base = base_of<GEM>(value);
        return P == 1 ? base : P == 2 ? base * base : base * base * base;
    }
    static INLINE State merge(State a, State b) { return a + b; }
    static INLINE Out finish(const Context&, State sum, Counter count) {
        if (GEM) sum /= double(count);
        return convert<Out>(P == 1 ? sum : P == 2 ? sqrt(sum) : cbrt(sum));
    }
};

// For any p. A state stands for `sum * 2 ** exponent` with a whole exponent, so it has no limits
// of range, and rescaling it is exact. ROUGH takes each power to float32's precision only.
// The long functions stay out of line, which keeps an unrolled loop quick to compile.
template <bool GEM, class Counter, bool ROUGH> struct Power : Counting<Counter> {
    struct State {
        double sum, exponent;
    };
    static constexpr double FAR = 1e300;  // Beyond the exponent of any power.

    static INLINE State start() { return {0, -FAR}; }
    static INLINE State step(const Context& c, In value, Index) {
        const double base = base_of<GEM>(value), p = c.settings.p;
        const State power = ROUGH ? rough_power(base, p) : fine_power(base, p);
        const bool ordinary = base > 0 && base < highest<double>();
        return {ordinary ? power.sum : base, ordinary ? power.exponent : -FAR};
    }
    static INLINE State merge(State a, State b) {
        const bool ordered = a.exponent >= b.exponent;
        // The scale stays above zero, so that an infinity stays one.
        const int gap = int(fmin(fabs(a.exponent - b.exponent), 1000.0));
        const double scale = __hiloint2double((1023 - gap) << 20, 0);
        return {
            fma(ordered ? b.sum : a.sum, scale, ordered ? a.sum : b.sum),
            ordered ? a.exponent : b.exponent,
        };
    }
    static INLINE Out finish(const Context& c, State state, Counter count) {
        const double sum = GEM ? state.sum / double(count) : state.sum;
        return convert<Out>(root(sum, state.exponent, c.settings.p));
    }

    static INLINE State rough_power(double base, double p) {
        const uint64 bits = __double_as_longlong(base);
        const float fraction = __uint_as_float(0x3f800000 | (uint32(bits >> 29) & 0x7fffff));
        const double log = p * (double(int(bits >> 52) - 1023) + double(__log2f(fraction)));
        const double whole = floor(log);
        return {exp2f(float(log - whole)), whole};
    }

    static __device__ __noinline__ State fine_power(double base, double p) {
        const double log = p * log2(base), whole = rint(log);
        return {exp2(log - whole), whole};
    }

    static __device__ __noinline__ double root(double sum, double exponent, double p) {
        if (!(sum > 0 && sum < highest<double>())) return sum;
        const double log = (log2(sum) + exponent) / p, result = exp2(log);
        // Rounding errors alone must not carry the type's largest number to infinity.
        constexpr bool WIDE = sizeof(Out) == 8;
        constexpr double LARGEST = WIDE ? 1.7976931348623157e308 : 3.4028234663852886e38;
        return log <= (WIDE ? 1024 + 5e-13 : 128 + 2e-6) ? fmin(result, LARGEST) : result;
    }
};
