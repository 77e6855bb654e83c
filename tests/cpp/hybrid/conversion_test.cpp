// The conversion kernel's threads, run on the host, against what the two packers write.

#include <gtest/gtest.h>

#include "cuda/expert_images.h"
#include "hybrid/expert_record.h"
#include "hybrid/share_converter.h"
#include "hybrid/support.h"
#include "support/gpu_image.h"

namespace sprat::test {
namespace {

using hybrid::Direction;

template <Direction kDirection>
void convert_on_host(const hybrid::Conversion& job) {
  for (int share = 0; share < job.panels * job.chunks; ++share) {
    const hybrid::ShareConverter<kDirection> converter(job, 0, share / job.chunks,
                                                       share % job.chunks);
    for (int thread = 0; thread < cuda::kPanelRows; ++thread) converter.run(thread);
  }
}

std::vector<std::byte> slot_of(const hybrid::ExpertRecord& record, const Expert& expert) {
  const auto weights = cpu::pack_weights(record.unpacked_weights(expert), {});
  const std::byte* first = weights.front().panel(0);
  return {first, first + record.format.slot_bytes()};
}

/// `other` has the same format, and so can lend its padding.
void expect_both_directions_exact(const Expert& expert, const Expert& other) {
  const bool is_interleaved = cuda::interleaves({&expert, 1});
  hybrid::ExpertRecord record(expert, is_interleaved);
  const hybrid::ExpertRecord other_record(other, is_interleaved);
  std::vector<std::byte> slot = slot_of(record, expert);
  std::vector<std::byte> restored =
      other_record.format == record.format ? slot_of(other_record, other) : slot;
  for (int image = 0; image < std::ssize(record.format.shapes); ++image) {
    const PackedImage packed = pack_image(cuda::image_source(expert, is_interleaved, image));
    ASSERT_TRUE(packed.shape == record.format.shapes[image]);
    std::vector converted(packed.shape.bytes, std::byte{Matrix::kPoison});
    hybrid::Conversion job = record.format.conversion(image);
    job.outlines.first = record.outline.data();
    job.slots.first = slot.data();
    job.images.first = converted.data();
    convert_on_host<Direction::ToGpu>(job);
    ASSERT_EQ(std::ranges::mismatch(converted, std::span(packed.data.get(), converted.size())).in1 -
                  converted.begin(),
              std::ssize(converted))
        << "image " << image;
    job.slots.first = restored.data();
    convert_on_host<Direction::ToCpu>(job);
  }
  EXPECT_EQ(std::ranges::mismatch(restored, slot).in1 - restored.begin(), std::ssize(slot));
}

TEST(Conversion, AnyExpertGoesEitherWayBitForBit) {
  for (int seed = 0; seed < 400 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const auto [options, experts] = AnyMoe(dice);
    if (cuda::interleaves({&experts.front(), 1}) != cuda::interleaves({&experts.back(), 1}))
      continue;
    expect_both_directions_exact(experts.front(), experts.back());
  }
}

TEST(Conversion, SoDoesEveryPublishedScheme) {
  Dice dice(1);
  for (const Scheme& scheme : schemes::kAll) {
    SCOPED_TRACE(to_string(scheme));
    const auto experts = random_experts(dice, scheme, 2, 576, 200, {.biases = true});
    expect_both_directions_exact(experts[0], experts[1]);
  }
}

}  // namespace
}  // namespace sprat::test
