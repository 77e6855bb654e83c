// AMX's instructions in software. Like the CPU, it traps on registers that have no shape, or whose
// shapes do not suit a product. It is compiled as a file of src/cpu/isa is, under the same rules.

#include "cpu/isa/amx.h"
#include "cpu/kernels/instantiate_matrix.h"

namespace sprat::test {
namespace {

constexpr int kMatrices = 8;

struct ModelState {
  cpu::Amx::Shapes shapes;
  cpu::Amx::Words rows[kMatrices][cpu::Amx::kMatrixRows] = {};
};
thread_local ModelState state;

void require(bool condition) {
  if (!condition) __builtin_trap();
}

int rows_of(int matrix) {
  require(state.shapes.rows[matrix] > 0);
  return state.shapes.rows[matrix];
}

int bytes_of(int matrix) { return state.shapes.row_bytes[matrix]; }

struct ModelledAmx : cpu::Amx {
  static void shape_matrices(const Shapes& shapes) {
    state = {shapes};
    for (int matrix = 0; matrix < kMatrices; ++matrix) {
      require(rows_of(matrix) <= kMatrixRows && bytes_of(matrix) <= kMatrixRowBytes &&
              bytes_of(matrix) % cpu::kWordBytes == 0);
    }
  }
  static void release_matrices() { state = {}; }

  template <int kMatrix>
  static void zero_matrix() {
    for (int row = 0; row < rows_of(kMatrix); ++row) state.rows[kMatrix][row] = Words{};
  }

  template <int kMatrix>
  static void load_matrix(const void* source, int64_t stride) {
    load(kMatrix, static_cast<const std::byte*>(source), stride);
  }
  template <int kMatrix>
  static void stream_matrix(const void* source, int64_t stride) {
    load_matrix<kMatrix>(source, stride);
  }

  template <int kMatrix>
  static void store_matrix(void* out, int64_t stride) {
    for (int row = 0; row < rows_of(kMatrix); ++row) {
      memcpy(static_cast<std::byte*>(out) + row * stride, &state.rows[kMatrix][row],
             bytes_of(kMatrix));
    }
  }

  template <int kSums, int kWeights, int kInputs>
  static void multiply_bytes() {
    multiply<cpu::Operand::Int8>(kSums, kWeights, kInputs);
  }
  template <int kSums, int kWeights, int kInputs>
  static void multiply_bf16() {
    multiply<cpu::Operand::BF16>(kSums, kWeights, kInputs);
  }

 private:
  static void load(int matrix, const std::byte* source, int64_t stride) {
    for (int row = 0; row < rows_of(matrix); ++row) {
      memcpy(&state.rows[matrix][row], source + row * stride, bytes_of(matrix));
    }
  }

  template <cpu::Operand kOperand>
  static void multiply(int sums, int weights, int inputs) {
    using Arithmetic = cpu::Products<ModelledAmx, kOperand>;
    require(rows_of(sums) == rows_of(inputs) && bytes_of(sums) == bytes_of(weights) &&
            bytes_of(inputs) == rows_of(weights) * cpu::kWordBytes);
    for (int k = 0; k < rows_of(weights); ++k) {
      for (int row = 0; row < rows_of(sums); ++row) {
        Words& sum = state.rows[sums][row];
        sum = reinterpret_cast<Words>(
            Arithmetic::add(reinterpret_cast<typename Arithmetic::Sums>(sum),
                            state.rows[weights][k], splat(state.rows[inputs][row][k])));
      }
    }
  }
};

}  // namespace

void add_modelled_amx_kernels(cpu::KernelSet& set) { cpu::add_matrix_kernels<ModelledAmx>(set); }

}  // namespace sprat::test
