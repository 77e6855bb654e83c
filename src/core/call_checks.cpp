#include "core/call_checks.h"

#include <algorithm>

#include "core/text.h"

namespace sprat {
namespace {

bool is_aligned(const void* pointer, size_t alignment) {
  return reinterpret_cast<uintptr_t>(pointer) % alignment == 0;
}

/// "float32, float16 or bfloat16".
std::string alternatives(std::span<const DType> types) {
  std::string names(to_string(types.front()));
  for (size_t i = 1; i < types.size(); ++i) {
    names += text("{}{}", i + 1 < types.size() ? ", " : " or ", to_string(types[i]));
  }
  return names;
}

}  // namespace

void CallChecks::matrix(std::string_view role, const ConstMatrixView& view,
                        std::span<const DType> types) const {
  if (view.device != device) {
    fail("{}: the {} is on {}, but the layer is on {}", name, role, to_string(view.device),
         to_string(device));
  }
  if (std::ranges::find(types, view.dtype) == types.end()) {
    fail("{}: the {} is {}, needed {}", name, role, to_string(view.dtype), alternatives(types));
  }
  if (view.rows < 0 || view.rows > kMostTokens) {
    fail("{}: the {} has {} rows, needed 0 to {}", name, role, view.rows, kMostTokens);
  }
  if (view.rows > 1 && view.row_stride < view.columns) {
    fail("{}: the {} has a row stride of {}, needed {} or more", name, role, view.row_stride,
         view.columns);
  }
  if (view.rows > 0 && (view.data == nullptr || !is_aligned(view.data, size_of(view.dtype)))) {
    fail("{}: the {} is null, or not aligned to its element size", name, role);
  }
}

void CallChecks::matrix(std::string_view role, const ConstMatrixView& view, int64_t rows,
                        int64_t columns, std::span<const DType> types) const {
  if (view.rows != rows || view.columns != columns) {
    fail("{}: the {} is [{}, {}], needed [{}, {}]", name, role, view.rows, view.columns, rows,
         columns);
  }
  matrix(role, view, types);
}

void CallChecks::activations(std::string_view role, const ConstMatrixView& view,
                             int64_t features) const {
  if (view.columns != features) {
    fail("{}: the {} has {} features, needed {}", name, role, view.columns, features);
  }
  matrix(role, view);
}

void CallChecks::output(const MatrixView& y, const ConstMatrixView& x, int64_t features) const {
  activations("output", read_only(y), features);
  if (y.rows != x.rows || y.dtype != x.dtype) {
    fail("{}: the output is {} rows of {}, needed {} rows of {} like the input", name, y.rows,
         to_string(y.dtype), x.rows, to_string(x.dtype));
  }
}

void CallChecks::batch(int64_t tokens, DType dtype) const {
  if (tokens < 0 || tokens > kMostTokens || !is_activation_type(dtype)) {
    fail("{}: cannot run {} rows of {}", name, tokens, to_string(dtype));
  }
}

void CallChecks::workspace(const RunContext& context, size_t needed) const {
  if (context.workspace.size() < needed || !is_aligned(context.workspace.data(), kAlignment)) {
    fail("{}: the workspace has {} bytes, needed {}, aligned to {}", name, context.workspace.size(),
         needed, kAlignment);
  }
}

}  // namespace sprat
