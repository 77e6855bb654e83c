#pragma once

#include <memory>
#include <vector>

#include "core/packed_experts.h"
#include "cuda/grouping.h"
#include "cuda/stack.h"

namespace sprat::cuda {

/// A mixture-of-experts layer's schedule: sort the routes, multiply by gate and up, activate,
/// multiply by down, and sum each token's routes. Where gate and up share a format, the first
/// product can activate as it stores, and few routes need no sort and can be summed by down: that
/// leaves two launches. Values between the stages are bf16.
class GpuExperts final : public PackedExperts {
 public:
  GpuExperts(std::span<const Expert> experts, const MoeOptions& options,
             const PackContext& context);

  /// A layer without weights, for up to `capacity` experts whose images have these shapes, in the
  /// order of `image_source`. It runs only by `add`. The options' GPU is current.
  GpuExperts(std::span<const PackedShape> shapes, int capacity, const MoeOptions& options);

  /// Where a lent block of memory has an expert's image. Past the last image, it gives the block's
  /// size.
  size_t lent_offset(int image, int expert = 0) const;

  /// Experts whose images the caller lends.
  struct Batch {
    const std::byte* images = nullptr;
    int first_id = 0;
    int experts = 0;
    bool rounds = false;       ///< Inputs, where the weights declare it.
    bool accumulates = false;  ///< Adds to the output, and does not overwrite it.
  };

  /// What the options' `activations` come to in such a call.
  bool rounds_inputs(int64_t tokens, int64_t top_k) const;
  MoeLaunch launch(int64_t tokens, int64_t top_k, DType dtype, bool rounds) const;

  /// The layer's GPU is current. To accumulate, `sums` is fp32 in whole aligned pieces.
  void add(const Batch& batch, const ConstMatrixView& x, const Routing& routing,
           const MatrixView& sums, const RunContext& context) const;

  size_t nbytes() const override;
  size_t workspace_bytes(int64_t tokens, int64_t top_k) const override;
  MoeLaunch launch(int64_t tokens, int64_t top_k, DType dtype) const override;
  void forward(const ConstMatrixView& x, const Routing& routing, const MatrixView& y,
               const RunContext& context) const override;

  /// For the tests, which run every grouping: one chunk, if that grouping can run it.
  bool try_forward(const ConstMatrixView& x, const Routing& routing, const MatrixView& y,
                   const RunContext& context, Grouping grouping, bool rounds) const;

 private:
  /// One projection of every expert. Experts of one format share a stack, and so its launches.
  using Projection = std::vector<std::unique_ptr<Stack>>;

  struct Question {
    int routes = 0;
    int top_k = 0;
    bool rounds = false;

    friend bool operator==(Question, Question) = default;
    size_t hash() const { return 2 * routes + (rounds ? 1 : 0); }
  };

  struct Choice {
    GroupList list;
    double microseconds;
  };

  struct Workspace;
  class Chunk;

  std::vector<Projection*> projections();
  template <class Visitor>
  void for_each_stack(Visitor visit) const;
  int chunk_tokens(int64_t top_k) const;
  int chunk_routes(int64_t tokens, int64_t top_k) const;
  InputPath path(const Stack& stack, bool takes_tokens, bool rounds, DType dtype) const;
  bool prepares_tokens(const Stack& stack, InputPath path) const;
  bool always_activates_in_product() const;
  bool activates_in_product(const GroupList& list) const;
  Demand down_demand(const GroupList& list, int top_k, const Stack& stack, Operand operand) const;
  double microseconds(const GroupList& list, Question question) const;
  Choice choose(Question question) const;

  Gpu gpu_;
  MoeOptions options_;
  int experts_;
  int hidden_;
  int intermediate_;
  bool is_interleaved_ = false;  ///< `up_` holds gate's rows too, and `gate_` is empty.
  Projection gate_;
  Projection up_;
  Projection down_;
  std::vector<PackedShape> lent_shapes_;
  Memo<Question, Choice> choices_;
};

}  // namespace sprat::cuda
