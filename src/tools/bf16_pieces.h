#pragma once

// Matrices written in bf16, laid out as transformers holds them in an unquantized model.

#include <vector>

#include "tools/piece.h"

namespace sprat::tools {

/// Without its bias.
Piece bf16_piece(const Inventory& model, const Matrix& matrix);

/// A layer's experts and their biases as stacks. None if the model holds them one by one.
std::vector<Piece> stacked_pieces(const Inventory& model, const ExpertMatrices& layer);

}  // namespace sprat::tools
