#pragma once

// How kernels find their work in a mixture-of-experts call.
//
// A route is one choice of an expert by a token, numbered token * top_k + choice. Each route that
// is not skipped has a slot: its row in every buffer between the stages. A group is a run of slots
// of one expert, short enough for one block's tile.

#include <cstddef>
#include <cstdint>

#include "sprat/dtype.h"

namespace sprat::cuda {

struct alignas(16) Group {
  int expert = 0;
  int first_slot = 0;
  int slots = 0;  ///< 0 in the entries that follow a list's last group.
  int token = 0;  ///< Of a route that is not sorted. Past a list's last group, their number.
};

struct Routes {
  const void* ids = nullptr;  ///< Null in a linear layer.
  int64_t id_stride = 0;
  bool has_wide_ids = false;
  int top_k = 1;
  int experts = 0;
  int first_id = 0;  ///< The id of expert 0.
  const std::byte* weights = nullptr;
  int64_t weight_stride_bytes = 0;
  DType weight_type = DType::F32;
  /// Of each route, or -1. Null if the routes are not sorted: each is then a group of its own.
  const int32_t* slots = nullptr;

  /// -1 for a route that is skipped.
  constexpr int expert(int token, int choice) const {
    const int64_t place = token * id_stride + choice;
    const int64_t id = has_wide_ids ? static_cast<const int64_t*>(ids)[place]
                                    : static_cast<const int32_t*>(ids)[place];
    return id >= first_id && id < first_id + experts ? static_cast<int>(id) - first_id : -1;
  }

  /// If the routes are not sorted.
  constexpr Group group(int token, int choice) const {
    const int chosen = expert(token, choice);
    return {chosen, token * top_k + choice, chosen < 0 ? 0 : 1, token};
  }

  constexpr int slot(int token, int choice) const {
    const int route = token * top_k + choice;
    if (slots != nullptr) return slots[route];
    return expert(token, choice) < 0 ? -1 : route;
  }
};

/// The work of one grouped launch.
struct Groups {
  int most = 0;                 ///< Groups; 0 in a linear layer. A list has one more entry.
  const Group* list = nullptr;  ///< Null if the routes are not sorted.
  /// The inputs are the tokens themselves, and not rows by slot.
  bool reads_tokens = false;
  const int32_t* slot_tokens = nullptr;
  Routes routes;

  constexpr Group at(unsigned index) const {
    if (list != nullptr) return list[index];
    const auto token = static_cast<int>(index / routes.top_k);
    return routes.group(token, static_cast<int>(index) - token * routes.top_k);
  }
};

/// Where each expert's image lies in a stack of images of one shape.
struct Places {
  /// Of each expert, or -1 for one that another stack holds. Null if expert e is in place e.
  const int32_t* of_expert = nullptr;
  int64_t image_bytes = 0;

  constexpr int of(int expert) const { return of_expert == nullptr ? expert : of_expert[expert]; }
  /// From the first image; negative if the stack does not hold the expert.
  constexpr int64_t offset(int expert) const { return of(expert) * image_bytes; }
};

}  // namespace sprat::cuda
