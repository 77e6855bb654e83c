#include "cpu/moe/layer.h"

#include <algorithm>
#include <utility>

#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/moe/chunk.h"
#include "cpu/tasks.h"

namespace sprat::cpu {
namespace {

/// Each chunk of a long prompt reads the weights again, so it has up to this many tokens for each
/// expert, within bounds.
constexpr int64_t kChunkTokensPerExpert = 96;
constexpr int64_t kLeastChunkTokens = 512;
constexpr int64_t kMostChunkTokens = 8192;

void write_zeros(const MatrixView& y, Range tokens) {
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    std::fill_n(row_of(y, token), y.columns * size_of(y.dtype), std::byte{0});
  }
}

class CpuExperts final : public ExpertLayer {
 public:
  CpuExperts(const KernelSet& kernels, std::vector<PackedWeight> weights, const MoeOptions& options)
      : kernels_(kernels),
        options_(options),
        weights_(std::move(weights), options.activation.is_gated()),
        strides_(kernels_, weights_) {}

  size_t nbytes() const override {
    size_t bytes = 0;
    for (const PackedWeight& weight : weights_.all()) bytes += weight.nbytes;
    return bytes;
  }

  size_t workspace_bytes(int64_t tokens, int64_t top_k) const override {
    return Workspace(strides_, std::min(tokens, chunk_tokens(top_k)), top_k, nullptr).bytes;
  }

  Activations activations(int64_t tokens, int64_t top_k) const override {
    return methods_for(tokens, top_k, DType::F32).activations;
  }

  MoeLaunch launch(int64_t tokens, int64_t top_k, DType dtype) const override {
    const Methods methods = methods_for(tokens, top_k, dtype);
    MoeLaunch launch{methods.activations, kernels_.name};
    const char* separator = " ";
    for (const PackedWeight& weight : weights_.all()) {
      const std::string product = describe_product(weight, methods.of(weight));
      if (launch.kernel.find(product) != std::string::npos) continue;
      launch.kernel += std::exchange(separator, ", ") + product;
    }
    return launch;
  }

  void forward(const ConstMatrixView& x, const Routing& routing, const MatrixView& y,
               const RunContext& context) const override {
    const int64_t top_k = routing.ids.columns;
    const Methods methods = methods_for(x.rows, top_k, x.dtype);
    const int64_t chunks = ceil_div(x.rows, chunk_tokens(top_k));
    for (int64_t index = 0; index < chunks; ++index) {
      const Range tokens = share_of(x.rows, chunks, index);
      const Workspace workspace(strides_, tokens.size(), top_k, context.workspace.data());
      const SortedRoutes sorted =
          sort_routes(routing, tokens, weights_.count(), options_.weight_on_input,
                      workspace.routes.row<Route>(0), workspace.blocks.row<Block>(0));
      if (sorted.routes.empty()) {
        write_zeros(y, tokens);
        continue;
      }
      const TokenChunk chunk{weights_, options_,  methods,          tokens,
                             sorted,   workspace, *context.executor};
      const auto stages = [&](int64_t /*only*/) {
        project_up(chunk, x);
        project_down(chunk, y);
      };
      const int64_t products =
          BlockCosts(sorted.blocks).total * x.columns * weights_.intermediate();
      products < kLeastProductsPerThread ? stages(0) : context.executor->run_stages(stages);
    }
  }

 private:
  int64_t routed_experts() const { return sprat::routed_experts(weights_.count(), options_); }

  int64_t chunk_tokens(int64_t top_k) const {
    return std::clamp(kChunkTokensPerExpert * routed_experts() / top_k, kLeastChunkTokens,
                      kMostChunkTokens);
  }

  Methods methods_for(int64_t tokens, int64_t top_k, DType dtype) const {
    const int64_t expert_tokens = ceil_div(tokens * top_k, routed_experts());
    return {kernels_, weights_.choose_activations(options_.activations, expert_tokens),
            expert_tokens, dtype};
  }

  const KernelSet& kernels_;
  MoeOptions options_;
  ExpertWeights weights_;
  Strides strides_;
};

}  // namespace

std::unique_ptr<ExpertLayer> experts_over(const KernelSet& kernels,
                                          std::vector<PackedWeight> weights,
                                          const MoeOptions& options) {
  return std::make_unique<CpuExperts>(kernels, std::move(weights), options);
}

std::unique_ptr<PackedExperts> pack_experts(std::span<const Expert> experts,
                                            const MoeOptions& options, const PackContext& context) {
  const KernelSet& kernels = choose_kernels();
  return experts_over(kernels, pack_weights(unpacked_weights(experts), context), options);
}

}  // namespace sprat::cpu
