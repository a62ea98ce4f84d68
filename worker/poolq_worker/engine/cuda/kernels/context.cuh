// What every kernel is called with, and which elements it leaves out.

using In = IN;
using Out = OUT;
using Number = NUMBER;  // An element of `indices`.
using Flag = FLAG;  // An element of `mask`.

enum IndexMode { no_indices, image_indices, mask_indices };
enum MaskMode { no_mask, element_mask, pixel_mask };

// The values that never become constants, so that none of them costs a compile.
struct Settings {
    double p;
    alignas(8) In nodata;
    alignas(8) Out fill;
};

#define PARAMETERS                                                                  \
    const In* __restrict__ x, Out* __restrict__ y, const Flag* __restrict__ mask,  \
    Number* __restrict__ indices, void* scratch, const Sizes given, const Settings settings

struct Context {
    const Shape& shape;
    const In* x;
    Out* y;
    const Flag* mask;
    Number* indices;
    const Settings& settings;

    // Whether the element at flat position `at` counts.
    INLINE bool keeps(In value, Index at) const {
        const auto wide = widen(value);
        bool kept = !SKIP_NAN || wide == wide;
        if (NODATA) kept &= ordinal(wide) != ordinal(widen(settings.nodata));
        if (MASK_MODE != no_mask)
            kept &= __ldg(mask + (MASK_MODE == pixel_mask ? shape.inner.divide(at) : at)) != 0;
        return kept;
    }
};
