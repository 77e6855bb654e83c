#include "tools/layer_preview.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "checkpoint/expert_config.h"
#include "core/arithmetic.h"
#include "core/convert.h"
#include "core/moe_checks.h"
#include "core/stored_weight.h"
#include "core/text.h"
#include "sprat/linear.h"
#include "sprat/moe.h"

namespace sprat::tools {
namespace {

/// Decoding, and a prompt.
constexpr int64_t kPreviewTokens[] = {1, 512};

class NoCodes final : public CodeSource {
 public:
  void read(Range rows, Range columns, uint8_t* out, int64_t out_stride) const override {
    for (int64_t row = 0; row < rows.size(); ++row) {
      std::memset(out + row * out_stride, 0, columns.size());
    }
  }
  bool has_values() const override { return false; }
};

/// A weight of that scheme and shape, whose size in memory does not grow with its rows.
Weight stand_in(const Matrix& matrix) {
  const Outline& outline = matrix.outline;
  StoredWeight stored;
  stored.name = matrix.name;
  stored.rows = outline.rows;
  stored.columns = outline.columns;
  stored.scheme = outline.scheme;
  stored.codes = std::make_shared<NoCodes>();
  if (outline.scheme.zero_points) stored.zeros = stored.codes;
  if (outline.scales_inputs) stored.input_scales.assign(outline.columns, 1);
  for (int64_t k = 0; outline.scheme.act_order && k < outline.columns; ++k) {
    stored.column_groups.push_back(static_cast<int32_t>(k % group_count(stored)));
  }
  constexpr float kOne = 1;
  std::vector<float> scale(1);  // Room for one of any type.
  from_floats(&kOne, 1, outline.scheme.scale_type, scale.data());
  stored.scales = {Tensor::owning(outline.scheme.scale_type, {}, std::move(scale))};
  return Weight(std::move(stored));
}

/// Between how many ranks a linear layer is cut, as serving engines do it.
int64_t sharers_of(const Matrix& matrix, const Json& config, int64_t ranks) {
  const std::string_view leaf = checkpoint::leaf_of(matrix.name);
  // The latent projections of DeepSeek's attention feed every head.
  const bool is_latent = leaf.find("_a_proj") != std::string_view::npos;
  if (is_latent || (matrix.role != Role::Linear && matrix.role != Role::Head)) return 1;
  if (leaf != "k_proj" && leaf != "v_proj") return ranks;
  return std::clamp<int64_t>(size_or(config["num_key_value_heads"], ranks), 1, ranks);
}

int64_t routes_per_token(const Json& config, int64_t experts) {
  const Json routes = config["num_experts_per_tok"].or_else(config["num_experts_per_token"]);
  constexpr int64_t kUsualRoutes = 8;
  return std::clamp<int64_t>(size_or(routes, kUsualRoutes), 1,
                             std::min<int64_t>(experts, kMostRoutes));
}

Expert stand_in_expert(const std::array<Matrix, 3>& matrices) {
  const auto& [gate, up, down] = matrices;
  Expert expert{std::nullopt, stand_in(up), stand_in(down)};
  if (!gate.name.empty()) expert.gate = stand_in(gate);
  return expert;
}

/// `Expert::slice` leaves a rank whole groups of an act-order down projection, in natural order.
std::array<Matrix, 3> first_share(std::array<Matrix, 3> matrices, int64_t ranks) {
  auto& [gate, up, down] = matrices;
  gate.outline.rows = up.outline.rows = down.outline.columns = ceil_div(up.outline.rows, ranks);
  down.outline.scheme.act_order &= ranks == 1;
  return matrices;
}

/// Experts that are alike share their stand-ins.
std::vector<Expert> stand_in_experts(std::span<const std::array<Matrix, 3>> experts,
                                     int64_t ranks) {
  std::vector<Expert> stand_ins;
  for (const std::array<Matrix, 3>& expert : experts) {
    if (!stand_ins.empty() &&
        std::ranges::equal(expert, (&expert)[-1], {}, &Matrix::outline, &Matrix::outline)) {
      stand_ins.push_back(stand_ins.back());
    } else {
      stand_ins.push_back(stand_in_expert(ranks == 1 ? expert : first_share(expert, ranks)));
    }
  }
  return stand_ins;
}

}  // namespace

Preview preview_linear(const Matrix& matrix, const Json& config, const InspectOptions& options) {
  Matrix whole = matrix;
  if (is_plain(whole.outline.scheme.code) && is_conv1d(config, whole.name)) {
    std::swap(whole.outline.rows, whole.outline.columns);
  }
  Range rows{0, whole.outline.rows};
  Range columns{0, whole.outline.columns};
  Range& cut = is_row_parallel(matrix.name) ? columns : rows;
  cut.end = ceil_div(cut.end, sharers_of(matrix, config, options.tensor_parallel));
  const Linear layer(stand_in(whole).slice(rows, columns),
                     {.device = options.device, .activations = options.activations});
  Preview preview{{}, static_cast<int64_t>(layer.nbytes())};
  for (const int64_t tokens : kPreviewTokens) {
    Launch launch = layer.launches(tokens).front();
    preview.kernels.push_back({tokens, launch.activations, std::move(launch.kernel)});
  }
  return preview;
}

Preview preview_experts(const ExpertMatrices& layer, const Activation& activation,
                        const Json& config, const InspectOptions& options) {
  const int64_t count = std::ssize(layer.experts);
  if (options.expert_parallel > count) {
    fail("{}: found {} experts, too few for an expert parallel size of {}", layer.prefix, count,
         options.expert_parallel);
  }
  check_experts(stand_in_experts(layer.experts, 1), activation);
  const int64_t ranks = std::max(options.tensor_parallel / options.expert_parallel, 1);
  const auto local = std::span(layer.experts).first(ceil_div(count, options.expert_parallel));
  const Moe moe(stand_in_experts(local, ranks),
                {.device = options.device,
                 .activations = options.activations,
                 .activation = activation,
                 .weight_on_input = checkpoint::weighs_expert_inputs(config)});
  Preview preview{{}, static_cast<int64_t>(moe.nbytes())};
  for (const int64_t tokens : kPreviewTokens) {
    MoeLaunch launch = moe.launch(tokens, routes_per_token(config, count));
    preview.kernels.push_back({tokens, launch.activations, std::move(launch.kernel)});
  }
  return preview;
}

}  // namespace sprat::tools
