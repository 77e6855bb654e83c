#pragma once

// Kernels on a route's values: between an expert's projections, and after them.

#include "core/activate.h"
#include "cpu/kernels/rows.h"

namespace sprat::cpu {

template <class Isa>
class ExpertRows {
 public:
  /// `KernelSet::activate_row`.
  static void activate_row(const Activation& activation, const float* gates, int64_t columns,
                           float* ups) {
    using enum Activation::Kind;
    switch (activation.kind) {
      case Silu: return activate_as<Silu>(activation, gates, columns, ups);
      case Gelu: return activate_as<Gelu>(activation, gates, columns, ups);
      case GeluTanh: return activate_as<GeluTanh>(activation, gates, columns, ups);
      case GptOss: return activate_as<GptOss>(activation, gates, columns, ups);
      case Relu2: return activate_as<Relu2>(activation, gates, columns, ups);
      case Situ: return activate_as<Situ>(activation, gates, columns, ups);
    }
  }

  /// `KernelSet::add_weighted`.
  static void add_weighted(const float* sums, float weight, const float* values, int64_t columns,
                           DType dtype, void* out) {
    auto* bytes = static_cast<std::byte*>(out);
    if (dtype == DType::F32) add_as<DType::F32>(sums, weight, values, columns, bytes);
    if (dtype == DType::F16) add_as<DType::F16>(sums, weight, values, columns, bytes);
    if (dtype == DType::BF16) add_as<DType::BF16>(sums, weight, values, columns, bytes);
  }

 private:
  using Floats = typename Isa::Floats;
  static constexpr int kLanes = Isa::kLanes;

  /// With the kind a constant, the loop has no branch and vectorizes.
  template <Activation::Kind kKind>
  static void activate_as(Activation activation, const float* __restrict gates, int64_t columns,
                          float* __restrict ups) {
    activation.kind = kKind;
    for (int64_t k = 0; k < columns; ++k) {
      ups[k] = activate(activation, kKind == Activation::Kind::Relu2 ? 0 : gates[k], ups[k]);
    }
  }

  template <DType kType>
  static void add_as(const float* sums, float weight, const float* values, int64_t columns,
                     std::byte* out) {
    constexpr int64_t kBytes = size_of(kType);
    const auto write = [&](int64_t k, std::byte* target) __attribute__((always_inline)) {
      Floats total = load_unaligned<Floats>(values + k) * weight;
      if (sums != nullptr) total += load_unaligned<Floats>(sums + k);
      Rows<Isa>::template narrow<kType>(total, target);
    };
    int64_t k = 0;
    for (; k + kLanes <= columns; k += kLanes) write(k, out + k * kBytes);
    if (k == columns) return;
    std::byte edge[sizeof(Floats)];
    write(k, edge);
    memcpy(out + k * kBytes, edge, (columns - k) * kBytes);
  }
};

}  // namespace sprat::cpu
