#pragma once

#include "cpu/kernel_set.h"

namespace sprat::cpu {

/// The scales of `kCount` vectors of rows, from a run's header.
template <class Isa, int kCount>
SPRAT_INLINE void decode_scales(const HeaderFormat& format, const std::byte* header, int first_row,
                                typename Isa::Floats (&scales)[kCount]) {
  using Floats = typename Isa::Floats;
  const auto fill = [&](auto decode) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int v = 0; v < kCount; ++v) {
      scales[v] = reinterpret_cast<Floats>(decode(first_row + v * Isa::kLanes));
    }
  };
  if (format.scale_bytes == 0) return fill([](int /*row*/) { return Isa::splat(1.0F); });
  switch (format.scale_type) {
    case DType::F16: return fill([&](int row) { return Isa::load_f16(header + 2 * row); });
    case DType::BF16: return fill([&](int row) { return Isa::load_u16(header + 2 * row) << 16; });
    case DType::E4M3: return fill([&](int row) { return Isa::load_e4m3(header + row); });
    case DType::E8M0:  // Code 0 is the subnormal 2^-127.
      return fill([&](int row) {
        return Isa::max(Isa::load_u8(header + row) << 23, Isa::splat(0x400000U));
      });
    default: return fill([&](int row) { return load_unaligned<Floats>(header + 4 * row); });
  }
}

/// The zero points of one vector of rows, from a run's header; `otherwise` if it has none.
template <class Isa>
SPRAT_INLINE typename Isa::Words decode_zeros(const HeaderFormat& format, const std::byte* header,
                                              int first_row, uint32_t otherwise) {
  return format.has_zeros ? Isa::load_u8(header + format.scale_bytes + first_row)
                          : Isa::splat(otherwise);
}

}  // namespace sprat::cpu
