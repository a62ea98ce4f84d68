// Sizes and windows. Every field is one `Index`, in the order that sizes.py writes them.

using Index = INDEX;

// Divides numbers that are not negative, by a multiplication and a shift.
struct Divisor {
    Index value, multiplier, shift;

    INLINE Index divide(Index n) const {
        if constexpr (sizeof(Index) == 4) return (__umulhi(n, multiplier) + uint32(n)) >> shift;
        else return (__umul64hi(n, multiplier) + uint64(n)) >> shift;
    }

    INLINE Index divide_up(Index n) const { return divide(n + value - 1); }

    // Takes the last digit off a mixed-radix number.
    INLINE Index peel(Index& n) const {
        const Index rest = divide(n), digit = n - rest * value;
        n = rest;
        return digit;
    }
};

struct Window {
    Index first;   // Its first input element; the others follow at steps of the dilation.
    Index count;   // Its input elements.
    Index padded;  // Its taps in the input or the declared padding.

    template <class Reducer> INLINE typename Reducer::Count counted() const {
        return Reducer::COUNTS_PADDING ? padded : count;
    }
};

struct Axis {
    Index size;
    Divisor out;
    Index kernel, stride;
    Divisor dilation;
    Index before, after, adaptive;

    INLINE Window sliding(Index i) const {
        const Index start = i * stride - before;
        const Index skipped = dilation.divide_up(max(-start, Index(0)));
        const Index inside = min(kernel, dilation.divide_up(size - start));
        const Index padded = min(kernel, dilation.divide_up(size + after - start));
        return {start + skipped * dilation.value, inside - skipped, padded};
    }

    INLINE Window window(Index i) const {
        if (!adaptive) return sliding(i);
        // With the whole part taken out, no product passes `out` squared, which fits an Index.
        const Index whole = out.divide(size), rest = size - whole * out.value;
        const Index first = i * whole + out.divide(i * rest);
        const Index count = (i + 1) * whole + out.divide_up((i + 1) * rest) - first;
        return {first, count, count};
    }
};

// A kernel built for one problem has its sizes as constants, and ignores the argument.
template <class Sizes> INLINE Sizes known(const Sizes& given) {
#ifdef SIZES
    return Sizes{SIZES};
#else
    return given;
#endif
}
