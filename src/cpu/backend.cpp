// The schedule of a linear layer: which thread prepares which tokens and multiplies which panels.

#include "cpu/backend.h"

#include <algorithm>

#include "core/text.h"
#include "cpu/dispatch.h"
#include "cpu/panel_queue.h"
#include "cpu/product.h"
#include "cpu/tasks.h"

namespace sprat::cpu {
namespace {

/// Long prompts go in passes of about this many inputs, which bounds the workspace.
constexpr int64_t kInputsPerPass = int64_t{1} << 22;
/// Each task that prepares tokens has scratch memory of its own.
constexpr int64_t kMostPrepareTasks = 32;

/// An item of work is one panel for one block of tokens, cut at whole tiles. A thread takes
/// adjacent panels of a block, so its weights are one stream and its inputs stay in its cache.
struct Schedule {
  Schedule(const PackedWeight& weight, const Method& method, int64_t tokens, int concurrency)
      : tile_tokens(method.multiplier->matrix == nullptr ? kMostTileTokens : kMatrixTokens),
        tiles(ceil_div(tokens, tile_tokens)),
        blocks(ceil_div(tokens, kMostBlockTokens)) {
    const int64_t panels = weight.panels();
    const int64_t panel_products = kPanelRows * weight.layout.columns * pass_cost(tokens);
    threads = std::min<int64_t>(panels * panel_products / kLeastProductsPerThread, concurrency);
    if (threads > 1 && blocks * panels % threads != 0) {
      const int64_t enough = ceil_div(kItemsPerThread * threads, panels);
      blocks = std::max(blocks, std::min(enough, ceil_div(tiles, kLeastBlockTiles)));
    }
    most_claimed = panels_per_claim(ceil_div(panel_products, blocks));
  }

  int64_t tile_tokens;
  int64_t tiles;
  int64_t blocks;
  int64_t threads;
  int64_t most_claimed;
};

class LinearSegment final : public PackedSegment {
 public:
  LinearSegment(const KernelSet& kernels, PackedWeight weight, Activations requested)
      : kernels_(kernels),
        weight_(std::move(weight)),
        requested_(requested),
        pass_tokens_(round_up(ceil_div(kInputsPerPass, weight_.layout.columns), kMostBlockTokens)) {
  }

  size_t nbytes() const override { return weight_.nbytes; }

  size_t workspace_bytes(int64_t tokens) const override {
    return workspace_for(widest_method(kernels_, weight_), tokens);
  }

  size_t workspace_bytes_for(const ConstMatrixView& x) const override {
    return workspace_for(method_for(x.rows, x.dtype), x.rows);
  }

  Activations activations(int64_t tokens) const override {
    return choose_activations(weight_, requested_, tokens);
  }

  std::string kernel(int64_t tokens, DType dtype) const override {
    return text("{} {}", kernels_.name, describe_product(weight_, method_for(tokens, dtype)));
  }

  void multiply(const ConstMatrixView& x, const MatrixView& y,
                const RunContext& context) const override {
    const Method method = method_for(x.rows, x.dtype);
    const int64_t passes = ceil_div(x.rows, pass_tokens_);
    std::byte* scratch = context.workspace.data();
    for (int64_t pass = 0; pass < passes; ++pass) {
      const Range tokens = share_of(x.rows, passes, pass);
      const Records records = place_records(method, tokens.size(), scratch + all_scratch(x.rows));
      prepare(method, x, tokens.begin, scratch, records, *context.executor);
      multiply_panels(method, records, y, tokens.begin, *context.executor);
    }
  }

 private:
  Method method_for(int64_t tokens, DType dtype) const {
    return choose_method(kernels_, weight_, activations(tokens), tokens, dtype);
  }

  int64_t all_scratch(int64_t tokens) const {
    return std::min(tokens, kMostPrepareTasks) * scratch_bytes(weight_);
  }

  size_t workspace_for(const Method& method, int64_t tokens) const {
    return all_scratch(tokens) + records_bytes(method, std::min(tokens, pass_tokens_));
  }

  void prepare(const Method& method, const ConstMatrixView& x, int64_t first_token,
               std::byte* scratch, const Records& records, Executor& executor) const {
    const int64_t worthwhile = ceil_div(records.tokens * x.columns, kLeastInputsPerThread);
    const int64_t tasks =
        std::min({records.tokens, worthwhile, kMostPrepareTasks, int64_t{executor.concurrency()}});
    executor.run(tasks, [&](int64_t task) {
      const Range tokens = share_of(records.tokens, tasks, task);
      for (int64_t token = tokens.begin; token < tokens.end; ++token) {
        prepare_token(weight_, method, {row_of(x, first_token + token), x.dtype},
                      scratch + task * scratch_bytes(weight_), records, token);
      }
    });
  }

  void multiply_panels(const Method& method, const Records& records, const MatrixView& y,
                       int64_t first_token, Executor& executor) const {
    const int64_t panels = weight_.panels();
    const Schedule schedule(weight_, method, records.tokens, executor.concurrency());
    const int64_t element_bytes = size_of(y.dtype);
    const int64_t row_bytes = y.row_stride * element_bytes;
    std::byte* outputs = row_of(y, first_token);
    const PanelWork work{schedule.blocks, panels, schedule.most_claimed};
    share_panels(executor, schedule.threads, work, [&](const Stretch& stretch) {
      const Range block = share_of(schedule.tiles, schedule.blocks, stretch.pass);
      const int64_t begin = block.begin * schedule.tile_tokens;
      const int64_t end = std::min(block.end * schedule.tile_tokens, records.tokens);
      const std::byte* sequel = weight_.panel(stretch.next_panel);
      for (int64_t panel = stretch.panels.begin; panel < stretch.panels.end; ++panel) {
        const int64_t column = panel * kPanelRows;
        const OutputTile out{
            .data = outputs + begin * row_bytes + column * element_bytes,
            .dtype = y.dtype,
            .row_bytes = row_bytes,
            .tokens = static_cast<int>(end - begin),
            .columns = static_cast<int>(std::min<int64_t>(kPanelRows, y.columns - column))};
        multiply_panel(weight_, method, panel, records, begin, out,
                       panel + 1 == stretch.panels.end ? sequel : nullptr);
      }
    });
  }

  const KernelSet& kernels_;
  PackedWeight weight_;
  Activations requested_;
  int64_t pass_tokens_;
};

}  // namespace

std::string_view kernel_path() { return choose_kernels().name; }

std::unique_ptr<PackedSegment> pack(const Segment& segment, std::span<const float> bias,
                                    Activations activations, const PackContext& context) {
  const KernelSet& kernels = choose_kernels();
  const UnpackedWeight unpacked{segment, bias};
  PackedWeight weight = std::move(pack_weights({&unpacked, 1}, context).front());
  return std::make_unique<LinearSegment>(kernels, std::move(weight), activations);
}

}  // namespace sprat::cpu
