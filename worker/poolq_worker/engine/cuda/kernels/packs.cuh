// Neighbouring elements that move in one instruction. A pack's address is a multiple of its size.

template <int BYTES> struct Word;
template <> struct Word<1> { using Type = uint8; };
template <> struct Word<2> { using Type = uint16; };
template <> struct Word<4> { using Type = uint32; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<16> { using Type = uint4; };

template <class T, int N> struct Pack {
    using Bits = typename Word<sizeof(T) * N>::Type;
    T values[N];

    static INLINE Pack load(const T* from) {
        const Bits bits = __ldg(reinterpret_cast<const Bits*>(from));
        Pack pack;
        memcpy(&pack, &bits, sizeof bits);
        return pack;
    }

    INLINE void store(T* to) const {
        Bits bits;
        memcpy(&bits, this, sizeof bits);
        *reinterpret_cast<Bits*>(to) = bits;
    }
};
