#include "tools/bf16_pieces.h"

#include <optional>
#include <utility>

#include "checkpoint/expert_layers.h"
#include "core/convert.h"
#include "core/text.h"
#include "tools/applied_values.h"

namespace sprat::tools {
namespace {

/// How gate and up share a tensor.
enum class Joining : uint8_t { Halves, Alternating };

/// Matrices of that many lines, side by side.
template <class T>
std::vector<T> joined(std::span<const std::vector<T>> parts, int64_t lines, Joining joining) {
  const int64_t count = std::ssize(parts);
  const int64_t width = std::ssize(parts.front()) / lines;
  std::vector<T> out(lines * count * width);
  const int64_t step = joining == Joining::Halves ? 1 : count;
  for (int64_t line = 0; line < lines; ++line) {
    for (int64_t part = 0; part < count; ++part) {
      T* first = &out[line * count * width + part * (joining == Joining::Halves ? width : 1)];
      for (int64_t i = 0; i < width; ++i) first[i * step] = parts[part][line * width + i];
    }
  }
  return out;
}

/// Writes matrices of one shape side by side, and returns the offset after them.
int64_t write_bf16(std::span<const AppliedMatrix> parts, Joining joining, int64_t offset,
                   const Sink& sink) {
  const AppliedMatrix& first = parts.front();
  const int64_t row_bytes = std::ssize(parts) * first.columns() * size_of(DType::BF16);
  int64_t stored_bytes = 0;
  for (const AppliedMatrix& part : parts) stored_bytes += part.weight.nbytes();
  sink.pacer.for_each_band(first.rows(), kLeastBandRows, stored_bytes, [&](Range band) {
    std::vector<std::vector<uint16_t>> narrowed;
    for (const AppliedMatrix& part : parts) {
      const std::vector<float> values = part.read(band);
      from_floats(values.data(), std::ssize(values), DType::BF16,
                  narrowed.emplace_back(values.size()).data());
    }
    sink.write(
        0, offset + band.begin * row_bytes,
        parts.size() == 1 ? narrowed.front() : joined<uint16_t>(narrowed, band.size(), joining));
  });
  return offset + first.rows() * row_bytes;
}

/// How transformers wants a layer's experts when they are in one tensor.
struct StackLayout {
  bool transposed = false;
  Joining joining = Joining::Halves;
};

/// Nothing, if it takes them one by one.
std::optional<StackLayout> stack_layout(const Inventory& model, const std::string& prefix) {
  const std::string family = model.config()["model_type"].keyword();
  if (family == "gpt_oss") return StackLayout{true, Joining::Alternating};
  if (family.starts_with("llama4")) return StackLayout{true};
  if (family.starts_with("granitemoe")) return StackLayout{};
  if (checkpoint::ExpertStack::exists(model.catalog->tensors(), prefix)) {
    return StackLayout{checkpoint::ExpertStack(model.catalog->model(), prefix).is_transposed()};
  }
  return std::nullopt;
}

/// Projections [first, end) of every expert: gate and up, up alone, or down.
struct StackPart {
  const ExpertMatrices& layer;
  Range roles;
  StackLayout layout;
  std::string name;

  std::span<const Matrix> of(const std::array<Matrix, 3>& expert) const {
    return std::span(expert).subspan(roles.begin, roles.size());
  }
  const Outline& outline() const { return layer.experts.front()[roles.begin].outline; }
};

Piece stack_piece(const Catalog& catalog, const StackPart& part) {
  std::vector<int64_t> shape{std::ssize(part.layer.experts),
                             part.roles.size() * part.outline().rows, part.outline().columns};
  if (part.layout.transposed) std::swap(shape[1], shape[2]);
  int64_t stored_bytes = 0;
  for (const auto& expert : part.layer.experts) {
    for (const Matrix& matrix : part.of(expert)) stored_bytes += matrix.outline.nbytes;
  }
  return {{slot(part.name, DType::BF16, shape)}, stored_bytes, [&catalog, part](const Sink& sink) {
            int64_t offset = 0;
            for (const auto& expert : part.layer.experts) {
              std::vector<AppliedMatrix> values;
              for (const Matrix& matrix : part.of(expert)) {
                values.push_back({catalog.weight(matrix.name), part.layout.transposed});
              }
              // Halves lie side by side only in the transpose.
              const size_t abreast = part.layout.transposed ? values.size() : 1;
              for (size_t i = 0; i < values.size(); i += abreast) {
                offset = write_bf16({&values[i], abreast}, part.layout.joining, offset, sink);
              }
            }
          }};
}

Piece stacked_bias_piece(const Catalog& catalog, const StackPart& part) {
  const int64_t width = part.roles.size() * part.outline().rows;
  return {{slot(part.name + "_bias", DType::F32, {std::ssize(part.layer.experts), width})},
          0,
          [&catalog, part, width](const Sink& sink) {
            int64_t offset = 0;
            for (const auto& expert : part.layer.experts) {
              std::vector<std::vector<float>> biases;
              for (const Matrix& matrix : part.of(expert)) {
                biases.push_back(catalog.bias(matrix.name));
                biases.back().resize(matrix.outline.rows);
              }
              sink.write(0, offset, joined<float>(biases, 1, part.layout.joining));
              offset += width * size_of(DType::F32);
            }
          }};
}

}  // namespace

Piece bf16_piece(const Inventory& model, const Matrix& matrix) {
  const Outline& outline = matrix.outline;
  // Producers store a quantized Conv1D as they would a Linear.
  const bool transposes = !is_plain(outline.scheme.code) && is_conv1d(model.config(), matrix.name);
  std::vector<int64_t> shape{outline.rows, outline.columns};
  if (transposes) std::swap(shape[0], shape[1]);
  return {{slot(matrix.name + ".weight", DType::BF16, shape)},
          outline.nbytes,
          [&model, &matrix, transposes](const Sink& sink) {
            const AppliedMatrix values{model.catalog->weight(matrix.name), transposes};
            write_bf16({&values, 1}, Joining::Halves, 0, sink);
          }};
}

std::vector<Piece> stacked_pieces(const Inventory& model, const ExpertMatrices& layer) {
  const std::optional<StackLayout> layout = stack_layout(model, layer.prefix);
  if (!layout) return {};
  const Catalog& catalog = *model.catalog;
  checkpoint::read_expert_layer(catalog, layer.prefix);  // Throws unless they make one stack.
  const bool gated = !layer.experts.front().front().name.empty();
  const std::string up = text("{}.{}", layer.prefix, gated ? "gate_up_proj" : "up_proj");
  std::vector<Piece> pieces;
  for (const StackPart& part : {StackPart{layer, {gated ? 0 : 1, 2}, *layout, up},
                                StackPart{layer, {2, 3}, *layout, layer.prefix + ".down_proj"}}) {
    pieces.push_back(stack_piece(catalog, part));
    if (!catalog.bias(part.of(layer.experts.front()).front().name).empty()) {
      pieces.push_back(stacked_bias_piece(catalog, part));
    }
  }
  return pieces;
}

}  // namespace sprat::tools
