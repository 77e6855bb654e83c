#pragma once

#include <memory>
#include <vector>

#include "core/packed_experts.h"
#include "cuda/grouping.h"
#include "cuda/stack.h"

namespace sprat::cuda {

/// A mixture-of-experts layer's schedule: sort the routes, multiply by gate and up, activate,
/// multiply by down, and sum each token's routes. Where gate and up share a format, the first
/// product can activate as it stores, and few routes need no sort: that leaves three launches.
/// Values between the stages are bf16.
class GpuExperts final : public PackedExperts {
 public:
  GpuExperts(std::span<const Expert> experts, const MoeOptions& options,
             const PackContext& context);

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
    bool rounds = false;

    friend bool operator==(Question, Question) = default;
    size_t hash() const { return 2 * routes + (rounds ? 1 : 0); }
  };

  struct Choice {
    GroupLists lists;
    double microseconds;
  };

  struct Workspace;
  class Chunk;

  template <class Visitor>
  void for_each_stack(Visitor visit) const;
  int chunk_tokens(int64_t top_k) const;
  InputPath path(const Stack& stack, bool takes_tokens, bool rounds, DType dtype) const;
  bool always_activates_in_product() const;
  bool activates_in_product(const GroupLists& lists) const;
  double microseconds(const GroupLists& lists, Question question) const;
  Choice choose(Question question) const;
  bool rounds_inputs(int routes) const;

  Gpu gpu_;
  MoeOptions options_;
  int experts_;
  int hidden_;
  int intermediate_;
  bool is_interleaved_ = false;  ///< `up_` holds gate's rows too, and `gate_` is empty.
  Projection gate_;
  Projection up_;
  Projection down_;
  Memo<Question, Choice> choices_;
};

}  // namespace sprat::cuda
