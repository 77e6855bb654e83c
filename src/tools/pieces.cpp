#include "tools/pieces.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "core/arithmetic.h"
#include "core/convert.h"
#include "core/text.h"
#include "quantize/rows.h"
#include "tools/applied_values.h"
#include "tools/output_config.h"

namespace sprat::tools {
namespace {

/// Transposed codes are read fastest in bands of this many rows.
constexpr int64_t kLeastBandRows = 32;

Tensor slot(std::string name, DType dtype, std::vector<int64_t> shape) {
  return {std::move(name), dtype, std::move(shape), nullptr, nullptr};
}

std::span<const std::byte> data_of(const Tensor& tensor) {
  return {tensor.data, static_cast<size_t>(tensor.nbytes())};
}

Piece copy_piece(const Tensor& stored) {
  return {{slot(stored.name, stored.dtype, stored.shape)},
          stored.nbytes(),
          [&stored](const Sink& sink) {
            // Writes to one file take turns anyway, so a band may be large.
            constexpr int64_t kStep = int64_t{1} << 22;
            sink.pacer.for_each_band(stored.nbytes(), kStep, stored.nbytes(), [&](Range band) {
              sink.write(0, band.begin, data_of(stored).subspan(band.begin, band.size()));
            });
          }};
}

// Matrices in bf16.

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

// Quantized matrices.

/// Matrices that engines fuse into one product, which has one NVFP4 global scale.
class FusedMatrices {
 public:
  void add(const Matrix& matrix) { members_.push_back(&matrix); }

  float largest_magnitude(const Catalog& catalog, Pacer& pacer) {
    std::mutex raising;
    for (const Matrix* matrix : std::exchange(members_, {})) {
      const Weight weight = catalog.weight(matrix->name);
      pacer.for_each_band(weight.rows(), kLeastBandRows, weight.nbytes(), [&](Range band) {
        // A value that is not finite is refused when its matrix is rounded.
        const float magnitude = larger_magnitude(0, plain_rows(weight, band).to_floats());
        const std::scoped_lock lock(raising);
        largest_ = std::max(largest_, magnitude);
      });
    }
    return largest_;
  }

 private:
  std::vector<const Matrix*> members_;  ///< Those not yet measured.
  float largest_ = 0;
};

/// Codes, scales, and then what the format adds.
std::vector<Tensor> quantized_slots(const Matrix& matrix, const Scheme& scheme) {
  const int64_t rows = matrix.outline.rows;
  const int64_t columns = matrix.outline.columns;
  const auto named = [&](std::string_view suffix) { return text("{}.{}", matrix.name, suffix); };
  const DType scale_type = scale_type_for(scheme, type_of_plain(matrix.outline.scheme.code));
  const Tensor scales =
      slot(named("weight_scale"), scale_type == DType::E8M0 ? DType::U8 : scale_type,
           {ceil_div(rows, scheme.block_rows),
            scheme.group_size == 0 ? 1 : ceil_div(columns, scheme.group_size)});
  if (format_of(scheme) == "pack-quantized") {
    const int64_t words = ceil_div(columns * bits_of(scheme.code), 32);
    return {slot(named("weight_packed"), DType::I32, {rows, words}), scales,
            slot(named("weight_shape"), DType::I64, {2})};
  }
  if (scheme.code != Code::E2M1) {
    const DType dtype = is_integer(scheme.code) ? DType::I8 : DType::E4M3;
    return {slot(named("weight"), dtype, {rows, columns}), scales};
  }
  std::vector slots{slot(named("weight_packed"), DType::U8, {rows, columns / 2}), scales};
  if (scale_type == DType::E4M3)
    slots.push_back(slot(named("weight_global_scale"), DType::F32, {1}));
  return slots;
}

/// Rows of `row_bytes`, padded with zeros. Bytes of a signed type lose their offset.
std::vector<uint8_t> stored_codes(const Tensor& codes, DType dtype, int64_t row_bytes) {
  const auto* source = reinterpret_cast<const uint8_t*>(codes.data);
  const int64_t used = codes.shape[1];
  std::vector<uint8_t> bytes(codes.shape[0] * row_bytes);
  for (int64_t row = 0; row < codes.shape[0]; ++row) {
    std::copy_n(source + row * used, used, &bytes[row * row_bytes]);
  }
  if (dtype == DType::I8) {
#pragma omp simd
    for (size_t i = 0; i < bytes.size(); ++i) bytes[i] ^= 0x80;
  }
  return bytes;
}

void write_quantized(const Catalog& catalog, const Matrix& matrix, const Scheme& scheme,
                     FusedMatrices* fused, const Sink& sink) {
  const Weight weight = catalog.weight(matrix.name);
  const std::vector<Tensor> slots = quantized_slots(matrix, scheme);
  const int64_t row_bytes = slots[0].nbytes() / weight.rows();
  const int64_t block_bytes = slots[1].nbytes() / slots[1].shape[0];
  std::optional<float> largest;
  if (fused != nullptr) largest = fused->largest_magnitude(catalog, sink.pacer);
  const int64_t step = std::max(kLeastBandRows, scheme.block_rows);
  sink.pacer.for_each_band(weight.rows(), step, weight.nbytes(), [&](Range band) {
    const QuantizedRows rounded =
        quantize_rows(plain_rows(weight, band), scheme, {band.begin, largest}, serial_executor());
    sink.write(0, band.begin * row_bytes, stored_codes(rounded.codes, slots[0].dtype, row_bytes));
    sink.write(1, band.begin / scheme.block_rows * block_bytes, data_of(rounded.scales));
    if (largest && band.begin == 0) sink.write(2, 0, std::array{rounded.multiplier});
  });
  if (slots[0].dtype == DType::I32) sink.write(2, 0, std::array{weight.rows(), weight.columns()});
}

class PiecePlanner {
 public:
  PiecePlanner(const Inventory& model, const SchemePlan& plan)
      : model_(model), catalog_(*model.catalog), plan_(plan) {}

  std::vector<Piece> run() && {
    for (const Tensor* tensor : model_.others) add_other(*tensor);
    for (const Matrix& matrix : model_.linears) add_matrix(matrix);
    for (const ExpertMatrices& layer : model_.expert_layers) add_experts(layer);
    std::ranges::sort(pieces_, checkpoint::natural_less,
                      [](const Piece& piece) -> std::string_view { return piece.tensors[0].name; });
    return std::move(pieces_);
  }

 private:
  void add_other(const Tensor& tensor) {
    if (catalog_.is_unapplied_scale(tensor)) return;
    if (model_.dialect == "awq" && tensor.name.ends_with(".scales")) {
      fail("{}: this scales an activation, which a plain model has no place for", tensor.name);
    }
    pieces_.push_back(copy_piece(tensor));
  }

  void add_matrix(const Matrix& matrix) {
    const Choice& choice = plan_[matrix];
    if (choice.quantizes()) {
      add_quantized(matrix, *choice.scheme);
    } else if (choice.scheme) {
      pieces_.push_back(bf16_piece(model_, matrix));
    } else {
      pieces_.push_back(copy_piece(*catalog_.tensors().find(matrix.name, "weight")));
    }
    add_bias(matrix);
  }

  void add_quantized(const Matrix& matrix, const Scheme& scheme) {
    std::shared_ptr<FusedMatrices> fused;
    if (scheme.scale_type == DType::E4M3) {
      std::shared_ptr<FusedMatrices>& shared = fused_[first_of_fused(matrix.name)];
      if (!shared) shared = std::make_shared<FusedMatrices>();
      fused = shared;
      fused->add(matrix);
    }
    pieces_.push_back({quantized_slots(matrix, scheme), matrix.outline.nbytes * (fused ? 2 : 1),
                       [&catalog = catalog_, &matrix, &scheme, fused](const Sink& sink) {
                         write_quantized(catalog, matrix, scheme, fused.get(), sink);
                       }});
  }

  /// GPTQ's producers store zeros for a layer without a bias, which a plain model would not take.
  bool has_bias(const Matrix& matrix) const {
    const std::vector<float> bias = catalog_.bias(matrix.name);
    const bool may_be_filler = model_.dialect == "gptq" && catalog_.is_quantized(matrix.name);
    return !bias.empty() && (!may_be_filler || larger_magnitude(0, bias) != 0);
  }

  void add_bias(const Matrix& matrix) {
    if (!has_bias(matrix)) return;
    if (const Tensor* stored = catalog_.tensors().find(matrix.name, "bias")) {
      return pieces_.push_back(copy_piece(*stored));
    }
    pieces_.push_back({{slot(matrix.name + ".bias", DType::F32, {matrix.outline.rows})},
                       0,
                       [&catalog = catalog_, &matrix](const Sink& sink) {
                         sink.write(0, 0, catalog.bias(matrix.name));
                       }});
  }

  void add_experts(const ExpertMatrices& layer) {
    std::vector<const Matrix*> matrices;
    for (const auto& expert : layer.experts) {
      for (const Matrix& matrix : expert) {
        if (!matrix.name.empty()) matrices.push_back(&matrix);
      }
    }
    const std::optional<StackLayout> layout = stack_layout(model_, layer.prefix);
    if (!layout || std::ranges::any_of(matrices, [&](auto* m) { return plan_[*m].quantizes(); })) {
      for (const Matrix* matrix : matrices) add_matrix(*matrix);
      return;
    }
    checkpoint::read_expert_layer(catalog_, layer.prefix);  // Throws unless they make one stack.
    const bool gated = !layer.experts.front().front().name.empty();
    const std::string up = text("{}.{}", layer.prefix, gated ? "gate_up_proj" : "up_proj");
    for (const StackPart& part : {StackPart{layer, {gated ? 0 : 1, 2}, *layout, up},
                                  StackPart{layer, {2, 3}, *layout, layer.prefix + ".down_proj"}}) {
      pieces_.push_back(stack_piece(catalog_, part));
      if (has_bias(part.of(layer.experts.front()).front())) {
        pieces_.push_back(stacked_bias_piece(catalog_, part));
      }
    }
  }

  const Inventory& model_;
  const Catalog& catalog_;
  const SchemePlan& plan_;
  std::map<std::string, std::shared_ptr<FusedMatrices>> fused_;
  std::vector<Piece> pieces_;
};

}  // namespace

std::vector<Piece> plan_pieces(const Inventory& model, const SchemePlan& plan) {
  return PiecePlanner(model, plan).run();
}

}  // namespace sprat::tools
