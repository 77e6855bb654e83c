#pragma once

#include <map>
#include <memory>
#include <string>

#include "tools/piece.h"

namespace sprat::tools {

class FusedMatrices;

/// Matrices rounded to a scheme, in compressed-tensors' tensors. All must be asked for before the
/// first is written, since some share a scale.
class QuantizedPieces {
 public:
  /// Without its bias. The piece refers to the arguments.
  Piece piece_for(const Catalog& catalog, const Matrix& matrix, const Scheme& scheme);

 private:
  std::map<std::string, std::shared_ptr<FusedMatrices>> fused_;
};

}  // namespace sprat::tools
