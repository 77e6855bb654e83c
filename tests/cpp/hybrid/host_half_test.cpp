// The CPU's side of a hybrid layer, with the test in the GPU's part.

#include "hybrid/host_half.h"

#include <gtest/gtest.h>

#include "core/expect_error.h"
#include "cpu/dispatch.h"
#include "cpu/moe/expert_weights.h"
#include "hybrid/support.h"

namespace sprat::test {
namespace {

class Mailroom {
 public:
  static constexpr int64_t kHidden = 132;
  static constexpr int64_t kCapacity = 1 << 18;

  Mailroom(std::span<const Expert> experts, const HybridOptions& options)
      : half("experts",
             cpu::experts_over(cpu::choose_kernels(),
                               cpu::pack_weights(cpu::unpacked_weights(experts), {}), {}),
             kHidden, {box(), kCapacity}, hybrid::Dispatcher::shared(options),
             std::make_shared<hybrid::Deferral>()) {}

  Matrix call(const Matrix& x, const Routes& routes) {
    const hybrid::Letter letter(kCapacity, x.rows, routes.top_k(), kHidden, x.dtype);
    std::memcpy(box() + letter.ids, routes.ids.bytes.data(), routes.ids.bytes.size());
    std::memcpy(box() + letter.weights, routes.weights.bytes.data(), routes.weights.bytes.size());
    std::memcpy(box() + letter.inputs, x.bytes.data(), x.bytes.size());
    const hybrid::Request request{++number_, static_cast<uint16_t>(x.rows),
                                  static_cast<uint8_t>(routes.top_k()), false, x.dtype};
    std::atomic_ref(mailboxes_[0].request) = bits_as<uint64_t>(request);
    while (std::atomic_ref(mailboxes_[0].answered) != number_) std::this_thread::yield();
    Matrix y(letter.answer_type, x.rows, kHidden, letter.row_stride - kHidden);
    std::memcpy(y.bytes.data(), box() + letter.answers, y.bytes.size());
    return y;
  }

 private:
  std::byte* box() { return reinterpret_cast<std::byte*>(mailboxes_.data()); }

  std::vector<hybrid::Mailbox> mailboxes_{kCapacity / sizeof(hybrid::Mailbox)};
  uint32_t number_ = 0;

 public:
  hybrid::HostHalf half;
};

class HostHalf : public ::testing::Test {
 protected:
  double call_error(Mailroom& room, DType dtype = DType::BF16, int64_t tokens = 9) {
    const Matrix x = random_input(dice, dtype, tokens, Mailroom::kHidden, {.gap = 4});
    const Routes routes = random_routes(dice, tokens, 3, 6);
    return relative_error(
        room.call(x, routes).values(),
        reference::moe(experts, x.view(), routes.view(), {.activations = Activations::Wide}));
  }

  Dice dice{1};
  std::vector<Expert> experts = random_experts(dice, schemes::kInt4G32, 4, Mailroom::kHidden, 2048);
};

TEST_F(HostHalf, AnswersEachLayersCallsWhetherBusyOrIdle) {
  Mailroom first(experts, {});
  Mailroom second(experts, {});
  EXPECT_EQ(&first.half.dispatcher(), &second.half.dispatcher());
  for (const DType dtype : kActivationTypes) {
    EXPECT_LT(call_error(first, dtype), kWideMoeTolerance);
    EXPECT_LT(call_error(second, dtype, 2), kWideMoeTolerance);
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
  }
  const auto paused = first.half.dispatcher().pause();
  EXPECT_EQ(first.half.usage().calls, 3);
}

TEST_F(HostHalf, AFailureIsAnsweredWithNanAndReportedOnce) {
  const auto executor = std::make_shared<UnreliableExecutor>();
  Mailroom room(experts, {.executor = executor});
  executor->fails = true;
  EXPECT_TRUE(
      is_all_nan(room.call(random_input(dice, DType::BF16, 9, Mailroom::kHidden, {.gap = 4}),
                           random_routes(dice, 9, 3, 4))));
  EXPECT_ERROR(
      room.half.check(),
      "experts: an earlier call gave NaN, because its CPU experts failed: the disk is on fire");
  executor->fails = false;
  EXPECT_LT(call_error(room), kWideMoeTolerance);
  room.half.check();
}

TEST(Letter, HoldsTheTokensThatItPromises) {
  Dice dice(1);
  for (int round = 0; round < 1000; ++round) {
    const int64_t top_k = dice.roll(1, kMostRoutes);
    const int64_t hidden = dice.roll(1, 9000);
    const DType dtype = any_activation_type(dice);
    const int64_t bytes = dice.roll(1 << 17, 1 << 25);
    const int64_t tokens = hybrid::Letter::tokens_within(bytes, top_k, hidden, dtype);
    EXPECT_GE(tokens, 1);
    const hybrid::Letter letter(bytes, tokens, top_k, hidden, dtype);
    EXPECT_LE(letter.inputs + tokens * letter.row_stride * size_of(dtype), letter.answers);
    EXPECT_LE(letter.end, bytes);
    EXPECT_GE(hybrid::Letter::tokens_within(hybrid::Letter::capacity_for(32, hidden), top_k, hidden,
                                            dtype),
              32);
  }
}

}  // namespace
}  // namespace sprat::test
