#include "tools/pieces.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/convert.h"
#include "core/text.h"
#include "quantize/rows.h"
#include "tools/bf16_pieces.h"
#include "tools/damage.h"
#include "tools/quantized_pieces.h"

namespace sprat::tools {
namespace {

Piece copy_piece(const Tensor& stored) {
  return {{slot(stored.name, stored.dtype, stored.shape)},
          stored.nbytes(),
          [&stored](const Sink& sink) {
            // Writes to one file take turns anyway, so a band may be large.
            constexpr int64_t kStep = int64_t{1} << 22;
            sink.pacer.for_each_band(stored.nbytes(), kStep, stored.nbytes(), [&](Range band) {
              if (is_convertible(stored.dtype)) {
                const int64_t size = size_of(stored.dtype);
                check_values(stored, {band.begin / size, band.end / size});
              }
              sink.write(0, band.begin, data_of(stored).subspan(band.begin, band.size()));
            });
          }};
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
      pieces_.push_back(quantized_.piece_for(catalog_, matrix, *choice.scheme));
    } else if (choice.scheme) {
      pieces_.push_back(bf16_piece(model_, matrix));
    } else {
      pieces_.push_back(copy_piece(*catalog_.tensors().find(matrix.name, "weight")));
    }
    add_bias(matrix);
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
    const std::vector<const Matrix*> matrices = layer.matrices();
    const auto is_quantized = [&](const Matrix* matrix) { return plan_[*matrix].quantizes(); };
    std::vector<Piece> stacks;
    if (std::ranges::none_of(matrices, is_quantized)) stacks = stacked_pieces(model_, layer);
    if (stacks.empty()) {
      for (const Matrix* matrix : matrices) add_matrix(*matrix);
    }
    std::ranges::move(stacks, std::back_inserter(pieces_));
  }

  const Inventory& model_;
  const Catalog& catalog_;
  const SchemePlan& plan_;
  QuantizedPieces quantized_;
  std::vector<Piece> pieces_;
};

}  // namespace

std::vector<Piece> plan_pieces(const Inventory& model, const SchemePlan& plan) {
  return PiecePlanner(model, plan).run();
}

}  // namespace sprat::tools
