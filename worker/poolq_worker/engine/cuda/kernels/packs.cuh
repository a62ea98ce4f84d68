// Neighbouring elements that move together, in the widest words that ALIGNMENT allows. A pack lies
// a multiple of its length into its array.

template <int BYTES> struct Word;
template <> struct Word<1> { using Type = uint8; };
template <> struct Word<2> { using Type = uint16; };
template <> struct Word<4> { using Type = uint32; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<16> { using Type = uint4; };

template <class T, int N> struct Pack {
    static constexpr int BYTES = sizeof(T) * N;
    static constexpr int WIDEST = ALIGNMENT > sizeof(T) ? ALIGNMENT : sizeof(T);
    using Bits = typename Word<(BYTES < WIDEST ? BYTES : WIDEST)>::Type;
    static constexpr int WORDS = BYTES / sizeof(Bits);
    T values[N];

    static INLINE Pack load(const T* from) {
        Bits words[WORDS];
#pragma unroll
        for (int i = 0; i < WORDS; ++i) words[i] = __ldg(reinterpret_cast<const Bits*>(from) + i);
        Pack pack;
        memcpy(&pack, words, BYTES);
        return pack;
    }

    INLINE void store(T* to) const {
        Bits words[WORDS];
        memcpy(words, this, BYTES);
#pragma unroll
        for (int i = 0; i < WORDS; ++i) reinterpret_cast<Bits*>(to)[i] = words[i];
    }
};
