#include "core/bit_stream.h"

#include <cstring>

#include "core/arithmetic.h"

namespace sprat {
namespace {

/// Eight fields fill a whole number of bytes at any width, and one 64-bit word once unpacked.
constexpr int kOctet = 8;

/// The low `bits` bits of every lane of `lane_bits`.
constexpr uint64_t lane_mask(int lane_bits, int bits) {
  const uint64_t lane_starts =
      lane_bits == 64 ? 1 : ~uint64_t{0} / ((uint64_t{1} << lane_bits) - 1);
  return lane_starts * ((uint64_t{1} << bits) - 1);
}

/// Moves eight adjacent fields to a byte each: halves move apart, then quarters, then eighths.
template <int kBits>
SPRAT_INLINE uint64_t spread(uint64_t word) {
  word = (word | word << (32 - 4 * kBits)) & lane_mask(32, 4 * kBits);
  word = (word | word << (16 - 2 * kBits)) & lane_mask(16, 2 * kBits);
  return (word | word << (8 - kBits)) & lane_mask(8, kBits);
}

/// The inverse of `spread`.
template <int kBits>
SPRAT_INLINE uint64_t gather(uint64_t word) {
  word = (word | word >> (8 - kBits)) & lane_mask(16, 2 * kBits);
  word = (word | word >> (16 - 2 * kBits)) & lane_mask(32, 4 * kBits);
  return (word | word >> (32 - 4 * kBits)) & lane_mask(64, 8 * kBits);
}

uint8_t field_at(const uint8_t* stream, int64_t index, int bits) {
  const int64_t first_bit = index * bits;
  const int shift = static_cast<int>(first_bit % 8);
  unsigned window = stream[first_bit / 8];
  if (shift + bits > 8) window |= stream[first_bit / 8 + 1] << 8;
  return static_cast<uint8_t>((window >> shift) & ((1U << bits) - 1));
}

template <int kBits>
void unpack_octets(const uint8_t* __restrict stream, int64_t octets, uint8_t* __restrict out) {
  if constexpr (8 % kBits == 0) {  // Byte by byte, which vectorizes.
    constexpr int kPerByte = 8 / kBits;
    for (int64_t i = 0; i < octets * kBits; ++i) {
      for (int j = 0; j < kPerByte; ++j) {
        out[i * kPerByte + j] = (stream[i] >> (j * kBits)) & ((1 << kBits) - 1);
      }
    }
  } else {
    for (int64_t i = 0; i < octets; ++i) {
      uint64_t word = 0;
      for (int j = 0; j < kBits; ++j) word |= uint64_t{stream[i * kBits + j]} << (8 * j);
      word = spread<kBits>(word);
      std::memcpy(out + i * kOctet, &word, kOctet);
    }
  }
}

template <int kBits>
void unpack(const uint8_t* stream, Range fields, uint8_t* out) {
  int64_t index = fields.begin;
  for (; index < fields.end && index % kOctet != 0; ++index)
    *out++ = field_at(stream, index, kBits);
  const int64_t octets = (fields.end - index) / kOctet;
  unpack_octets<kBits>(stream + index / kOctet * kBits, octets, out);
  out += octets * kOctet;
  for (index += octets * kOctet; index < fields.end; ++index) {
    *out++ = field_at(stream, index, kBits);
  }
}

template <int kBits>
void pack(std::span<const uint8_t> codes, uint8_t* __restrict stream) {
  const size_t octets = codes.size() / kOctet;
  for (size_t i = 0; i < octets; ++i) {
    const uint64_t word = gather<kBits>(load_unaligned<uint64_t>(&codes[i * kOctet]));
    std::memcpy(stream + i * kBits, &word, kBits);
  }
  const size_t rest = codes.size() % kOctet;
  uint64_t word = 0;
  std::memcpy(&word, codes.data() + octets * kOctet, rest);
  word = gather<kBits>(word);
  std::memcpy(stream + octets * kBits, &word, ceil_div(rest * kBits, 8));
}

}  // namespace

void unpack_codes(const uint8_t* stream, int bits, Range fields, uint8_t* out) {
  switch (bits) {
    case 2: return unpack<2>(stream, fields, out);
    case 3: return unpack<3>(stream, fields, out);
    case 4: return unpack<4>(stream, fields, out);
    default: std::memcpy(out, stream + fields.begin * bits / 8, fields.size() * bits / 8);
  }
}

void pack_codes(std::span<const uint8_t> codes, int bits, uint8_t* stream) {
  switch (bits) {
    case 2: return pack<2>(codes, stream);
    case 3: return pack<3>(codes, stream);
    case 4: return pack<4>(codes, stream);
    default: std::memcpy(stream, codes.data(), codes.size());
  }
}

}  // namespace sprat
