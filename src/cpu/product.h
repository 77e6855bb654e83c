#pragma once

// The two steps of a product, each for one thread. A schedule decides who runs which, and when.

#include "cpu/method.h"

namespace sprat::cpu {

/// The most tokens that `multiply_panel` takes; their sums are on its stack.
inline constexpr int kMostBlockTokens = 192;

/// Memory for `prepare_token` to work in, a multiple of `kCacheLine`.
int64_t scratch_bytes(const PackedWeight& weight);

/// Memory for the records of `tokens` tokens, a multiple of `kCacheLine`.
int64_t records_bytes(const Method& method, int64_t tokens);
Records place_records(const Method& method, int64_t tokens, std::byte* memory);

/// One token's inputs. They are first multiplied by `factor`, in fp32.
struct InputRow {
  const void* data = nullptr;
  DType dtype = DType::F32;
  float factor = 1;
};

/// Scales, rounds, gathers and converts one row of inputs into token `token` of `records`.
void prepare_token(const PackedWeight& weight, const Method& method, const InputRow& input,
                   std::byte* scratch, const Records& records, int64_t token);

/// Starts to fetch one token's records, for whatever will read or write them.
void prefetch_token(const Method& method, const Records& records, int64_t token);
/// Copies the only token of `source` to token `token` of `records`.
void copy_token(const Method& method, const Records& source, const Records& records, int64_t token);

/// Writes one panel's outputs for `out.tokens` tokens of `records`, from `first_token` on. A
/// token's outputs do not depend on which tokens it is multiplied with. `sequel` is the panel
/// to prefetch next, if that is not the one that follows in memory.
void multiply_panel(const PackedWeight& weight, const Method& method, int64_t panel,
                    const Records& records, int64_t first_token, const OutputTile& out,
                    const std::byte* sequel = nullptr);

}  // namespace sprat::cpu
