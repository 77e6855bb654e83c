// How a hybrid layer's calls follow each other, and how they fail.

#include <gtest/gtest.h>

#include "core/expect_error.h"
#include "hybrid/captured_call.h"
#include "hybrid/support.h"

namespace sprat::test {
namespace {

class Ordering : public OnEachPath {
 protected:
  Moe layer_with(std::chrono::milliseconds timeout = std::chrono::seconds(20)) const {
    return moe_of(experts, {.hybrid = {.gpu_experts = {{1, 4, 6}},
                                       .executor = executor,
                                       .stream_from_tokens = 1000,
                                       .cpu_timeout = timeout}});
  }

  Dice dice{1};
  std::vector<Expert> experts = random_experts(dice, schemes::kInt4, 8, 1024, 512);
  std::shared_ptr<UnreliableExecutor> executor = std::make_shared<UnreliableExecutor>();
  Matrix x = random_input(dice, DType::BF16, 20, 1024);
  Routes routes = random_routes(dice, 20, 4, 8);
};
SPRAT_ON_PATHS(Ordering, gpu_paths());

TEST_P(Ordering, ACallReturnsWhileTheCpuIsStillAtWork) {
  const Moe layer = layer_with();
  const Matrix expected = run(layer, x, routes);
  const QueuedCall call(layer, x, routes);
  executor->stalls = true;
  call.forward();
  call.forward();
  EXPECT_EQ(cudaStreamQuery(call.stream()), cudaErrorNotReady);
  executor->stalls = false;
  EXPECT_TRUE(call.result().bytes == expected.bytes);
}

TEST_P(Ordering, TheInputIsFreeAfterSubmitAndAnAbandonedCallDoesNoHarm) {
  const Moe layer = layer_with();
  const Matrix expected = run(layer, x, routes);
  const QueuedCall abandoned(layer, x.some_rows({0, 1}), routes.of({0, 1}));
  const QueuedCall call(layer, x, routes);
  executor->stalls = true;  // So the first is answered after the second has been sent.
  const uint64_t void_ticket = abandoned.submit();
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  const uint64_t ticket = call.submit();
  EXPECT_EQ(cudaMemsetAsync(call.input().data, 0, x.bytes.size(), call.stream()), cudaSuccess);
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  executor->stalls = false;
  EXPECT_ERROR(layer.collect(void_ticket, abandoned.stream()), "displaced by a later one");
  layer.collect(ticket, call.stream());
  EXPECT_TRUE(call.result().bytes == expected.bytes);
  layer.check();
}

TEST_P(Ordering, ThreadsWithStreamsOfTheirOwnTakeTurns) {
  const Moe layer = layer_with();
  std::vector<Matrix> inputs;
  std::vector<Matrix> expected;
  for (int thread = 0; thread < 4; ++thread) {
    inputs.push_back(random_input(dice, DType::BF16, 20, 1024));
    expected.push_back(run(layer, inputs.back(), routes));
  }
  std::vector<std::jthread> threads;
  threads.reserve(inputs.size());
  for (size_t thread = 0; thread < inputs.size(); ++thread) {
    threads.emplace_back([&, thread] {
      const QueuedCall call(layer, inputs[thread], routes);
      for (int round = 0; round < 50; ++round) {
        call.forward();
        EXPECT_TRUE(call.result().bytes == expected[thread].bytes);
      }
    });
  }
}

TEST_P(Ordering, AFailureOnTheCpuIsAnErrorAfterWhichTheLayerWorks) {
  const Moe layer = layer_with();
  const CapturedCall call(layer, x, routes);
  const Matrix expected = call.replay();
  executor->fails = true;
  EXPECT_TRUE(is_all_nan(call.replay()));
  executor->fails = false;
  EXPECT_ERROR(call.forward(), "its CPU experts failed: the disk is on fire");
  EXPECT_TRUE(call.replay().bytes == expected.bytes);
}

TEST_P(Ordering, SoIsACpuThatNeverAnswers) {
  const Moe layer = layer_with(std::chrono::milliseconds(300));
  const CapturedCall call(layer, x, routes);
  const Matrix expected = call.replay();
  executor->stalls = true;
  EXPECT_TRUE(is_all_nan(call.replay()));
  EXPECT_TRUE(is_all_nan(call.replay()));
  executor->stalls = false;
  EXPECT_ERROR(layer.check(), "did not answer in time");
  EXPECT_TRUE(call.replay().bytes == expected.bytes);
}

TEST_P(Ordering, SoAreTwoGraphsAtOnce) {
  const Moe layer = layer_with();
  const CapturedCall first(layer, x, routes);
  const CapturedCall second(layer, x, routes);
  const Matrix expected = first.replay();
  executor->stalls = true;
  first.launch();
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  EXPECT_TRUE(is_all_nan(second.replay()));
  EXPECT_TRUE(is_all_nan(first.result()));
  executor->stalls = false;
  EXPECT_ERROR(layer.check(), "two graphs ran this hybrid layer at once");
  EXPECT_TRUE(second.replay().bytes == expected.bytes);
}

TEST_P(Ordering, ALayerOutlivesItsQueuedCalls) {
  std::optional<Moe> layer = layer_with();
  const Matrix expected = run(*layer, x, routes);
  const QueuedCall call(*layer, x, routes);
  for (int round = 0; round < 20; ++round) call.forward();
  layer.reset();
  EXPECT_TRUE(call.result().bytes == expected.bytes);
}

}  // namespace
}  // namespace sprat::test
