// Arithmetic that is compiled both for a GPU and for the host, whose results must be the same bits. LLVM picks the
// instructions, so this holds the emulator to LLVM's understanding of them.
#ifdef __HIP__
#define FUNCTION __attribute__((device, always_inline))
#else
#define FUNCTION
#endif

using U64 = unsigned long long;
using Half = _Float16;
template <typename T, int length>
using Vector = T __attribute__((ext_vector_type(length)));

struct Results {
  template <typename T>
  FUNCTION void add(T value, int line = __builtin_LINE()) {
    U64 bits = 0;
    __builtin_memcpy(&bits, &value, sizeof(T));
    *next++ = bits;
    *next++ = line;
  }
  // The chips' NaNs differ.
  template <typename T>
  FUNCTION void add_float(T value, int line = __builtin_LINE()) {
    add(value == value ? value : T(7), line);
  }

  U64* next;
};

template <typename T>
FUNCTION T as(U64 bits) {
  T value;
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}

#define min __builtin_elementwise_min
#define max __builtin_elementwise_max

template <typename T>
FUNCTION void integers(Results& out, U64 x, U64 y, U64 z) {
  using U = __make_unsigned(T);
  constexpr int width = 8 * sizeof(T);
  const T a = T(x), b = T(y), c = T(z);
  const int shift = z & (width - 1);
  const T divisor = b == 0 || b == T(-1) ? 3 : b;
  out.add<T>(a + b + c);
  out.add<T>(a - b);
  out.add<T>(U64(a) * b + c);
  out.add<T>(a / divisor);
  out.add<T>(a % divisor);
  out.add<T>(a / 7);
  out.add<T>(a >> shift);
  out.add<T>(U64(a) << shift | b);
  out.add<T>((U64(a) << 3) + b);
  out.add<T>((a >> 3) & 15);
  out.add<T>((a & b) | (~a & c));
  out.add<T>((a ^ ~b) & (a | ~c));
  out.add<T>(min(min(a, b), c));
  out.add<T>(max(min(a, b), min(max(a, b), c)));
  out.add<T>(__builtin_elementwise_add_sat(a, b));
  out.add<T>(__builtin_elementwise_sub_sat(a, b));
  out.add<T>(a > b ? a - b : b - a);
  out.add<T>(__builtin_elementwise_fshr(a, b, c));
  out.add<T>(__builtin_elementwise_bitreverse(a));
  out.add(__builtin_popcountg(U(a)) + 100 * __builtin_clzg(U(b), width) + 10000 * __builtin_ctzg(U(c), width));
  out.add((a < b) + 2 * (a <= c) + 4 * (b == c) + 8 * (c >= T(100)));
  T product;
  out.add(__builtin_mul_overflow(a, b, &product));
  out.add(float(a));
  out.add(double(b));
  if constexpr (width <= 32) out.add(Half(float(c)));
}

template <typename T>
FUNCTION void floats(Results& out, T a, T b, T c, U64 bits) {
  out.add_float<T>(a + b);
  out.add_float<T>(-a * __builtin_elementwise_abs(b));
  out.add_float<T>(T(0.5) - c);
  out.add_float<T>(T(10) * c);
  out.add_float<T>(a / b);
  out.add_float<T>(c / T(3));
  out.add_float<T>(__builtin_elementwise_minimum(a, b));
  out.add_float<T>(__builtin_elementwise_maximum(__builtin_elementwise_maximum(a, b), c));
  out.add_float<T>(__builtin_elementwise_minimumnum(__builtin_elementwise_maximumnum(a, T(0.25)), T(1)));
  out.add_float<T>(__builtin_elementwise_floor(a));
  out.add_float<T>(__builtin_elementwise_ceil(b));
  out.add_float<T>(__builtin_elementwise_trunc(c));
  out.add_float<T>(__builtin_elementwise_rint(a));
  out.add_float<T>(__builtin_elementwise_round(b));
  out.add_float<T>(__builtin_elementwise_copysign(a, b));
  out.add((a < b) + 2 * !(a >= c) + 4 * (b == c) + 8 * (a != b) + 16 * __builtin_islessgreater(a, c));
  out.add(__builtin_isfpclass(a, 0x133) + 2 * __builtin_isfpclass(b, 0x2C4) + 4 * __builtin_isnormal(c));
  out.add(a > T(-3e4) && a < T(3e4) ? int(a) : 0);
  out.add(b >= T(0) && double(b) < 1e19 ? U64(b) : 0);
  out.add_float(float(a));
  out.add_float(double(b));
  out.add_float(Half(c));
  if constexpr (sizeof(T) > 2) {
    out.add_float<T>(__builtin_elementwise_fma(a, b, -c));
    out.add_float<T>(__builtin_elementwise_sqrt(a));
    out.add_float<T>(sizeof(T) == 4 ? __builtin_ldexpf(a, char(bits)) : __builtin_ldexp(a, short(bits) / 16));
    int exponent = 0;
    out.add_float<T>(sizeof(T) == 4 ? __builtin_frexpf(b, &exponent) : __builtin_frexp(b, &exponent));
    out.add(__builtin_isfinite(b) ? exponent : 0);
  } else {
    out.add_float(__builtin_fmaf(a, -float(b), as<float>(bits)));
  }
}

template <typename T, int length>
FUNCTION void packed_integers(Results& out, U64 x, U64 y, U64 z) {
  using V = Vector<T, length>;
  const V a = as<V>(x), b = as<V>(y), c = as<V>(z);
  out.add<V>(a * b + c);
  out.add<V>(a - b.wzyx + V(1));
  out.add<V>(a >> (b & V(7)));
  out.add<V>(max(a, c.xxzw));
  out.add<V>(__builtin_elementwise_add_sat(a, b));
  out.add<V>(__builtin_shufflevector(a, b, 5, 0, 3, 6));
  out.add(int(z) + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w);
  out.add(float(a.y) + float(b.w));
}

template <typename T>
FUNCTION void packed_floats(Results& out, U64 x, U64 y, U64 z) {
  using V = Vector<T, 2>;
  const V a = as<V>(x), b = as<V>(y), c = as<V>(z);
  const auto add = [&](V value, int line = __builtin_LINE()) {
    out.add_float(value.x, line);
    out.add_float(value.y, line);
  };
  add(a + b.yx);
  add(-a * c.yy);
  add(b * V(2));
  add(c - V{1, 0});
  add(__builtin_elementwise_maximum(a, b));
}

FUNCTION static void compute(const U64* in, U64* results) {
  Results out{results};
  const U64 x = in[0], y = in[1], z = in[2];
  integers<signed char>(out, x, y, z);
  integers<unsigned char>(out, x >> 8, y >> 16, z >> 24);
  integers<short>(out, x >> 16, y, z);
  integers<unsigned short>(out, x, y >> 16, z);
  integers<int>(out, x, y, z);
  integers<unsigned>(out, x, y, z);
  integers<long long>(out, x, y, z);
  integers<U64>(out, x, y, z);
  floats(out, as<Half>(x), as<Half>(y >> 16), as<Half>(z), z);
  floats(out, as<float>(x), as<float>(y), as<float>(z), z);
  floats(out, as<double>(x), as<double>(y), as<double>(z), z);
  packed_integers<short, 4>(out, x, y, z);
  packed_integers<unsigned short, 4>(out, x, y, z);
  packed_integers<signed char, 4>(out, x, y, z);
  packed_integers<unsigned char, 4>(out, x, y, z);
  packed_floats<Half>(out, x, y, z);
  packed_floats<float>(out, x, y, z);
  out.add(__builtin_bswap64(x));
  out.add(U64((unsigned __int128)x * y >> 64));
  out.add(U64((__int128)(long long)x * (long long)y >> 64));
  out.add((int(x) << 8 >> 8) * (int(y) << 8 >> 8) + int(z));
  out.add((x & 0xFFFFFF) * (y & 0xFFFFFF));
}

constexpr int row = 1024;

#ifdef __HIP__
extern "C" __attribute__((global)) void in_each_lane(const U64* __restrict in, U64* __restrict out) {
  const unsigned index = __builtin_amdgcn_workgroup_id_x() * 64 + __builtin_amdgcn_workitem_id_x();
  compute(in + 3 * index, out + row * index);
}

// Here LLVM uses the scalar unit where it can.
extern "C" __attribute__((global)) void in_each_wave(const U64* __restrict in, U64* __restrict out) {
  compute(in + 3 * __builtin_amdgcn_workgroup_id_x(), out + row * __builtin_amdgcn_workgroup_id_x());
}
#else
extern "C" void on_the_host(const U64* in, U64* out, int count) {
  for (int index = 0; index < count; ++index) compute(in + 3 * index, out + row * index);
}
#endif
