#pragma once

// Little-endian streams of bits, in which field k is bits [k * bits, (k + 1) * bits).

#include <cstdint>
#include <span>

#include "sprat/tensor.h"

namespace sprat {

/// Copies `fields` out of a stream, a byte each for 2, 3 and 4 bits and as they are for 8, 16 and
/// 32. Reads only the bytes that hold them.
void unpack_codes(const uint8_t* stream, int bits, Range fields, uint8_t* out);

/// Writes codes of 2, 3, 4 or 8 bits as a stream. A partial last byte is padded with zeros.
void pack_codes(std::span<const uint8_t> codes, int bits, uint8_t* stream);

}  // namespace sprat
