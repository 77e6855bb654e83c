#include "hybrid/placement.h"

#include <gmock/gmock.h>

#include "core/expect_error.h"
#include "hybrid/support.h"

namespace sprat::test {
namespace {

using hybrid::choose_swaps;
using ::testing::ElementsAre;
using ::testing::FieldsAre;

TEST(Placement, TheBusiestTakeThePlacesOfTheIdlest) {
  const std::vector<int64_t> routes = {500, 3, 40, 900, 0, 200, 41};
  EXPECT_THAT(choose_swaps(std::vector{0, 1, 2}, std::vector{3, 4, 5, 6}, routes),
              ElementsAre(FieldsAre(3, 1, 897), FieldsAre(5, 2, 160)));
}

TEST(Placement, ChanceMovesNothing) {
  EXPECT_TRUE(choose_swaps(std::vector{0}, std::vector{1}, std::vector<int64_t>{100, 125}).empty());
  EXPECT_TRUE(choose_swaps(std::vector{0}, std::vector{1}, std::vector<int64_t>{0, 0}).empty());
  EXPECT_TRUE(choose_swaps({}, std::vector{0}, std::vector<int64_t>{1000}).empty());
}

TEST(Placement, BadOptionsAreRefused) {
  Dice dice(1);
  const auto experts = random_experts(dice, schemes::kInt4, 4, 128, 128);
  const auto on_gpu = [&](std::vector<int32_t> listed, Device device = Device::cuda()) {
    return Moe(experts, {.device = device, .hybrid = {.gpu_experts = std::move(listed)}});
  };
  EXPECT_ERROR(on_gpu({4}), "lists 4, needed numbers from 0 to 3");
  EXPECT_ERROR(on_gpu({-1}), "lists -1");
  EXPECT_ERROR(on_gpu({1, 1}), "lists 1 twice");
  EXPECT_ERROR(on_gpu({1}, Device::cpu()), "the device is the CPU");
  EXPECT_ERROR(Moe(experts, {.hybrid = {.stream_from_tokens = 0}}), "stream_from_tokens is 0");
  EXPECT_ERROR(Moe(experts, {.route_share = 0}), "route_share is 0");

  Moe on_cpu = on_gpu({}, Device::cpu());
  EXPECT_TRUE(on_cpu.gpu_experts().empty());
  EXPECT_EQ(on_cpu.host_nbytes(), on_cpu.nbytes());
  EXPECT_EQ(on_cpu.rebalance(), 0);
}

}  // namespace
}  // namespace sprat::test
