#include "hybrid/deferral.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "core/convert.h"
#include "cpu/tasks.h"

namespace sprat::hybrid {
namespace {

/// -1 for an id that names no expert of any layer.
int32_t id_at(const ConstMatrixView& ids, int64_t token, int64_t choice) {
  const std::byte* stored = cpu::row_of(ids, token) + choice * size_of(ids.dtype);
  const int64_t id =
      ids.dtype == DType::I32 ? load_unaligned<int32_t>(stored) : load_unaligned<int64_t>(stored);
  return id >= 0 && id < kMostExperts ? static_cast<int32_t>(id) : -1;
}

}  // namespace

void Deferral::link(std::shared_ptr<Deferral> next, int routes, int64_t hidden) {
  prompt_ids_.resize(kMostTokens * kMostRoutes);
  late_ids_.resize(kMostTokens * kMostRoutes);
  next->late_sums_.resize((kMostTokens + 1) * hidden);
  next->late_tokens_ = 0;
  is_linked_ = next->is_linked_ = true;
  next_ = routes == 0 ? nullptr : std::move(next);
  routes_ = routes;
}

/// A token's choice depends on its own weights alone. Of equal weights, the later is the lighter.
void Deferral::split(const Routing& routing) {
  const int64_t top_k = routing.ids.columns;
  std::array<float, kMostRoutes> weights{};
  for (int64_t token = 0; token < routing.ids.rows; ++token) {
    to_floats(cpu::row_of(routing.weights, token), routing.weights.dtype, top_k, weights.data());
    for (int64_t choice = 0; choice < top_k; ++choice) {
      int64_t heavier = 0;
      for (int64_t other = 0; other < top_k; ++other) {
        heavier +=
            other < choice ? weights[other] >= weights[choice] : weights[other] > weights[choice];
      }
      const bool is_late = heavier >= top_k - routes_;
      const int32_t id = id_at(routing.ids, token, choice);
      prompt_ids_[token * top_k + choice] = is_late ? -1 : id;
      late_ids_[token * top_k + choice] = is_late ? id : -1;
    }
  }
}

void Deferral::add_late_sums(const MatrixView& y) {
  float* row = &late_sums_[kMostTokens * y.columns];
  for (int64_t token = 0; token < y.rows; ++token) {
    to_floats(cpu::row_of(y, token), y.dtype, y.columns, row);
    const float* late = &late_sums_[token * y.columns];
    for (int64_t column = 0; column < y.columns; ++column) row[column] += late[column];
    from_floats(row, y.columns, y.dtype, cpu::row_of(y, token));
  }
}

void Deferral::run(const PackedExperts& experts, const ConstMatrixView& x, const Routing& routing,
                   const MatrixView& y, const RunContext& context, bool is_short, Task answer) {
  const bool defers = next_ != nullptr && is_short;
  const auto with_ids = [&](const std::vector<int32_t>& ids) {
    return Routing{{ids.data(), DType::I32, x.rows, routing.ids.columns}, routing.weights};
  };
  if (defers) split(routing);
  experts.forward(x, defers ? with_ids(prompt_ids_) : routing, y, context);
  // Sums for another number of tokens are left over from a step that was abandoned.
  if (std::exchange(late_tokens_, 0) == x.rows && is_short) add_late_sums(y);
  answer(0);
  if (!defers) return;
  next_->late_tokens_ = x.rows;
  try {
    experts.forward(x, with_ids(late_ids_),
                    {next_->late_sums_.data(), DType::F32, x.rows, y.columns}, context);
  } catch (...) {
    std::ranges::fill(next_->late_sums_, std::numeric_limits<float>::quiet_NaN());
    throw;
  }
}

}  // namespace sprat::hybrid
