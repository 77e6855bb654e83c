#pragma once

#include <cstring>
#include <type_traits>

/// Marks helpers that every device shares. They are always inlined, so a copy compiled for one
/// instruction set can never be linked into code for another.
#ifdef __CUDACC__
#define SPRAT_INLINE __host__ __device__ __forceinline__
#else
#define SPRAT_INLINE [[gnu::always_inline]] inline
#endif

namespace sprat {

template <class T>
SPRAT_INLINE constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
SPRAT_INLINE constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// Reads a `T` from memory of any type and alignment.
template <class T>
SPRAT_INLINE T load_unaligned(const void* source) {
  T value;
  memcpy(&value, source, sizeof(T));
  return value;
}

/// `std::bit_cast` that device code can call too.
template <class To, class From>
SPRAT_INLINE To bits_as(const From& value) {
  static_assert(sizeof(To) == sizeof(From));
  return load_unaligned<To>(&value);
}

}  // namespace sprat
