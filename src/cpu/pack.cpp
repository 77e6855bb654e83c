#include "cpu/pack.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "core/convert.h"
#include "core/machine.h"
#include "core/packed_segment.h"
#include "cpu/panel_queue.h"
#include "cpu/tasks.h"

namespace sprat::cpu {
namespace {

static_assert(std::endian::native == std::endian::little, "words are read as little-endian");

/// These panels share the memory that they are unpacked in.
constexpr int64_t kMostPackedAtOnce = 64;

/// In natural order the last run is stored only as far as it is used, so the longest run is best.
ColumnPlan choose_plan(const Segment& segment) {
  ColumnPlan plan = segment.plan_columns({kShortestRun, kLongestRun, kShortestRun});
  while (plan.is_natural() && plan.run_length < kLongestRun) {
    const int doubled = 2 * plan.run_length;
    ColumnPlan longer = segment.plan_columns({doubled, doubled, kShortestRun});
    if (!longer.is_natural()) break;
    plan = std::move(longer);
  }
  return plan;
}

Layout choose_layout(const Segment& segment, const ColumnPlan& plan, bool has_bias) {
  Layout layout;
  layout.code = segment.code();
  layout.has_bias = has_bias;
  layout.header = {segment.has_run_scales() ? kPanelRows * size_of(segment.scale_type()) : 0,
                   segment.scale_type(), segment.has_zeros()};
  layout.header_bytes = layout.header.scale_bytes + (segment.has_zeros() ? kPanelRows : 0);
  layout.run_length = segment.has_run_scales() ? plan.run_length : kEndlessRun;
  layout.rows = segment.rows();
  layout.column_bytes = kPanelRows * bits_of(layout.code) / 8;
  layout.columns = plan.is_natural() ? round_up(plan.columns, kShortestRun) : plan.packed_columns;
  layout.runs_bytes = ceil_div(layout.columns, layout.run_length) * layout.header_bytes +
                      layout.columns * layout.column_bytes;
  layout.panel_bytes = layout.runs_bytes + int64_t{kSliceBytes} * (has_bias ? 2 : 1);
  return layout;
}

/// Streaming through small pages costs a TLB miss every 4 KB, but a huge page lies on one memory
/// node and is larger than most slices. A refusal only costs speed.
void choose_pages(void* memory, size_t bytes, bool sliced) {
  constexpr size_t kHugePage = size_t{2} << 20;
  if (std::align(kHugePage, kHugePage, memory, bytes) != nullptr) {
    madvise(memory, bytes / kHugePage * kHugePage, sliced ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  }
}

std::byte* write_header(const Layout& layout, const Band& band, int64_t run, std::byte* out) {
  const int64_t runs = std::ssize(band.scales) / kPanelRows;
  if (layout.header.scale_bytes != 0) {
    std::array<float, kPanelRows> scales{};
    for (int row = 0; row < kPanelRows; ++row) scales[row] = band.scales[row * runs + run];
    from_floats(scales.data(), kPanelRows, layout.header.scale_type, out);
  }
  if (layout.header.has_zeros) {
    for (int row = 0; row < kPanelRows; ++row) {
      out[layout.header.scale_bytes + row] = std::byte{band.zeros[row * runs + run]};
    }
  }
  return out + layout.header_bytes;
}

/// Transposes the words that `bytes` of each unpacked row make. `Unpacked` is one word's share.
template <class Unpacked>
std::byte* write_words(const uint8_t* codes, int64_t row_bytes, int64_t bytes, std::byte* out) {
  const int64_t words = bytes / int64_t{sizeof(Unpacked)};
  // Eight rows at a time stay in the cache even when their stride maps them all to one set.
  constexpr int kRowsAtOnce = 8;
  for (int64_t first = 0; first < kPanelRows; first += kRowsAtOnce) {
    for (int64_t index = 0; index < words; ++index) {
      for (int64_t row = first; row < first + kRowsAtOnce; ++row) {
        auto unpacked =
            load_unaligned<Unpacked>(codes + row * row_bytes + index * sizeof(Unpacked));
        if constexpr (sizeof(Unpacked) > kWordBytes) unpacked |= unpacked >> 28;
        const auto word = static_cast<uint32_t>(unpacked);
        std::memcpy(out + index * kSliceBytes + row * kWordBytes, &word, kWordBytes);
      }
    }
  }
  return out + words * kSliceBytes;
}

void write_panel(const Layout& layout, const Band& band, std::span<const float> bias,
                 std::byte* out) {
  const int64_t row_bytes = std::ssize(band.codes) / kPanelRows;
  const int64_t code_bytes = unpacked_bytes(layout.code);
  const int64_t step = std::min(layout.run_length, kLongestRun);
  const auto write = bits_of(layout.code) == 4 ? write_words<uint64_t> : write_words<uint32_t>;
  for (int64_t column = 0; column < layout.columns; column += step) {
    if (column % layout.run_length == 0) {
      out = write_header(layout, band, column / layout.run_length, out);
    }
    const int64_t columns = std::min(step, layout.columns - column);
    out = write(&band.codes[column * code_bytes], row_bytes, columns * code_bytes, out);
  }
  std::memcpy(out, band.row_scales.data(), kSliceBytes);
  if (!layout.has_bias) return;
  std::memset(out + kSliceBytes, 0, kSliceBytes);
  std::memcpy(out + kSliceBytes, bias.data(), std::min<size_t>(bias.size_bytes(), kSliceBytes));
}

void place(std::span<PackedWeight> weights, const PackContext& context, bool sliced) {
  size_t bytes = 0;
  for (const PackedWeight& weight : weights) bytes += weight.nbytes;
  const std::shared_ptr<void> memory = allocate_packed(context, bytes, Device::cpu());
  choose_pages(memory.get(), bytes, sliced);
  auto* next = static_cast<std::byte*>(memory.get());
  for (PackedWeight& weight : weights) {
    weight.memory = {memory, next};
    next += weight.nbytes;
  }
}

/// A page lands on the node that first writes it, which mostly is the right one. This moves the
/// rest: those that a thread wrote for another node, and those that had been used before.
void settle_on_nodes(std::span<const PackedWeight> weights, Executor& executor) {
  const std::span<const int> nodes = executor.nodes();
  executor.run(std::ssize(weights), [&](int64_t index) {
    const PackedWeight& weight = weights[index];
    for (int64_t node = 0; node < std::ssize(nodes); ++node) {
      const Range slice = node_panels(weight.panels(), std::ssize(nodes), node);
      machine::move_to_node({weight.panel(slice.begin), weight.panel(slice.end)}, nodes[node]);
    }
  });
}

}  // namespace

PackedWeight describe(const UnpackedWeight& source, const ColumnPlan& plan) {
  const Segment& segment = source.segment;
  PackedWeight weight;
  weight.layout = choose_layout(segment, plan, !source.bias.empty());
  weight.nbytes = weight.panels() * weight.layout.panel_bytes;
  weight.input_columns = segment.columns();
  weight.input_format = segment.input_format();
  weight.input_scales.assign(segment.input_scales().begin(), segment.input_scales().end());
  weight.source_columns = plan.source_columns;
  return weight;
}

std::vector<PackedWeight> pack_weights(std::span<const UnpackedWeight> sources,
                                       const PackContext& context) {
  std::vector<ColumnPlan> plans(sources.size());
  std::vector<PackedWeight> weights(sources.size());
  context.executor->run(std::ssize(sources), [&](int64_t index) {
    const UnpackedWeight& source = sources[index];
    plans[index] = source.plan != nullptr ? *source.plan : choose_plan(source.segment);
    weights[index] = describe(source, plans[index]);
  });
  if (!sources.front().segment.has_values()) return weights;
  Executor& executor = *context.executor;
  const bool sliced = machine::should_slice(node_count(executor), executor.concurrency());
  place(weights, context, sliced);

  // Weights differ in height, so each is cut into the same number of parts. With a multiple of the
  // nodes, a node's parts are exactly its panels.
  int64_t tallest = 0;
  for (const PackedWeight& weight : weights) tallest = std::max(tallest, weight.panels());
  const int64_t parts = round_up(tallest, node_count(executor));
  const PanelWork work{std::ssize(weights), parts, kMostPackedAtOnce};
  share_panels(executor, executor.concurrency(), work, [&](const Stretch& stretch) {
    const Segment& segment = sources[stretch.pass].segment;
    const std::span<const float> bias = sources[stretch.pass].bias;
    const PackedWeight& weight = weights[stretch.pass];
    const auto start_of = [&](int64_t part) {
      return share_of(weight.panels(), parts, part).begin;
    };
    Band band;
    for (int64_t panel = start_of(stretch.panels.begin); panel < start_of(stretch.panels.end);
         ++panel) {
      const int64_t first = panel * kPanelRows;
      segment.read({first, first + kPanelRows}, plans[stretch.pass], band);
      write_panel(weight.layout, band, bias.empty() ? bias : bias.subspan(first),
                  weight.panel(panel));
    }
  });
  if (sliced) settle_on_nodes(weights, executor);
  return weights;
}

}  // namespace sprat::cpu
