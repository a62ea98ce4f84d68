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
    Index start;   // Where its first tap lies, which may be in the padding.
    Index taps;    // All its taps.

    template <class Reducer> INLINE typename Reducer::Count counted() const {
        return Reducer::COUNTS_PADDING ? padded : count;
    }
};

// The windows from `first` up to, but not including, `end`.
struct Range {
    Index first, end;
};

struct Axis {
    Divisor size, out;
    Index kernel;
    Divisor stride, dilation;
    Index before, after, adaptive;

    INLINE Window sliding(Index i) const {
        const Index start = i * stride.value - before;
        const Index skipped = dilation.divide_up(max(-start, Index(0)));
        const Index inside = min(kernel, dilation.divide_up(size.value - start));
        const Index padded = min(kernel, dilation.divide_up(size.value + after - start));
        return {start + skipped * dilation.value, inside - skipped, padded, start, kernel};
    }

    INLINE Window window(Index i) const {
        if (!adaptive) return sliding(i);
        // With the whole part taken out, no product passes `out` squared, which fits an Index.
        const Index whole = out.divide(size.value), rest = size.value - whole * out.value;
        const Index first = i * whole + out.divide(i * rest);
        const Index count = (i + 1) * whole + out.divide_up((i + 1) * rest) - first;
        return {first, count, count, first, count};
    }

    // The windows that span an element. Dilated ones may still step over it.
    INLINE Range spanning(Index at) const {
        if (adaptive) return {size.divide(at * out.value), size.divide_up((at + 1) * out.value)};
        const Index past = max(Index(0), at + before - (kernel - 1) * dilation.value);
        return {stride.divide_up(past), min(out.value, stride.divide(at + before) + 1)};
    }
};

struct Point {
    Index outer, d, h, w;
};

// What every kernel's `Sizes` begin with. Only the last RANK axes are pooled.
struct Shape {
    Axis d, h, w;
    Divisor inner;

    // Where the input's pixel `n` lies.
    INLINE Point point(Index n) const {
        const Index at_w = w.size.peel(n), at_h = RANK > 1 ? h.size.peel(n) : 0;
        const Index at_d = RANK > 2 ? d.size.peel(n) : 0;
        return {n, at_d, at_h, at_w};
    }

    INLINE Index pixel(const Point& p) const {
        return ((p.outer * d.size.value + p.d) * h.size.value + p.h) * w.size.value + p.w;
    }
};

// The window of the output's pixel `n`.
struct Box {
    Index outer;
    Window d, h, w;

    INLINE Box(const Shape& s, Index n) {
        w = s.w.window(s.w.out.peel(n));
        h = RANK > 1 ? s.h.window(s.h.out.peel(n)) : Window{0, 1, 1, 0, 1};
        d = RANK > 2 ? s.d.window(s.d.out.peel(n)) : Window{0, 1, 1, 0, 1};
        outer = n;
    }

    template <class Reducer> INLINE typename Reducer::Count count() const {
        return d.counted<Reducer>() * h.counted<Reducer>() * w.counted<Reducer>();
    }

    // The input pixel that lies so many steps past the window's first.
    INLINE Index pixel(const Shape& s, Index steps_d, Index steps_h, Index steps_w) const {
        return s.pixel({
            outer,
            d.first + steps_d * s.d.dilation.value,
            h.first + steps_h * s.h.dilation.value,
            w.first + steps_w * s.w.dilation.value,
        });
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
