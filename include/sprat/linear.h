#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "sprat/activations.h"
#include "sprat/context.h"
#include "sprat/weight.h"

namespace sprat {

struct LinearOptions {
  Device device = Device::cpu();
  Activations activations = Activations::Auto;
  std::span<const float> bias{};  ///< Empty, or one value per output. It is copied.
};

/// One launch of a layer: a range of outputs whose weights share a format.
struct Launch {
  Range outputs;
  Activations activations = Activations::Wide;  ///< Never `Auto`.
  std::string kernel;                           ///< For people to read.
};

/// y = x W^T + bias, with W packed for one device. A layer is immutable, so several threads or
/// streams may run it at once, each with its own workspace. Copies share the packed weights.
class Linear {
 public:
  /// Stacks the rows of `parts`, which may differ in format. The layer does not keep them.
  explicit Linear(std::span<const Weight> parts, const LinearOptions& options = {},
                  const PackContext& context = {});
  explicit Linear(const Weight& weight, const LinearOptions& options = {},
                  const PackContext& context = {});

  int64_t in_features() const;
  int64_t out_features() const;
  Device device() const;
  Activations activations() const;

  /// Bytes taken from the allocator.
  size_t nbytes() const;

  /// Enough workspace for any input of up to `tokens` rows.
  size_t workspace_bytes(int64_t tokens) const;
  /// Enough workspace for this input; on a GPU often 0.
  size_t workspace_bytes(const ConstMatrixView& x) const;

  /// What a call runs. The choice of activations depends only on the scheme, shape, device and
  /// token count.
  std::vector<Launch> launches(int64_t tokens, DType dtype = DType::BF16) const;

  /// `x` is [tokens, in_features] and `y` is [tokens, out_features]. They share a type (fp32, fp16
  /// or bf16), are on the layer's device and do not overlap. Never allocates. On a GPU it only
  /// queues work on the stream, and can be captured in a graph.
  void forward(const ConstMatrixView& x, const MatrixView& y, const RunContext& context) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace sprat
