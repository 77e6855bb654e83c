#include "hybrid/store.h"

#include <algorithm>
#include <functional>

#include "core/packed_segment.h"
#include "cpu/dispatch.h"
#include "cuda/expert_images.h"
#include "cuda/upload.h"

namespace sprat::hybrid {
namespace {

bool contains(Range range, int64_t index) { return index >= range.begin && index < range.end; }

/// Lends memory that something else owns.
std::shared_ptr<void> borrowed(std::byte* memory) { return {std::shared_ptr<void>(), memory}; }

}  // namespace

Store::Store(std::span<const Expert> experts, const MoeOptions& options, const PackContext& context)
    : options_(options), cpu_kernels_(cpu::choose_kernels()), records_(experts.size()) {
  const bool is_interleaved = cuda::interleaves(experts);
  context.executor->run(std::ssize(experts), [&](int64_t expert) {
    records_[expert].emplace(experts[expert], is_interleaved);
  });
  assign_places(*options.hybrid.gpu_experts);
  pack_for_gpu(experts, is_interleaved, context);
  pack_for_cpu(experts, context);
  for (auto& record : records_) record->plans = {};
}

void Store::assign_places(std::span<const int32_t> gpu_experts) {
  struct Members {
    const ExpertFormat* format;
    std::vector<int32_t> on_gpu{};
    std::vector<int32_t> on_cpu{};
  };
  std::vector<bool> is_on_gpu(records_.size());
  for (const int32_t expert : gpu_experts) is_on_gpu[expert] = true;
  std::vector<Members> all;
  for (int32_t expert = 0; expert < std::ssize(records_); ++expert) {
    const ExpertFormat& format = records_[expert]->format;
    auto members = std::ranges::find_if(all, [&](const Members& m) { return *m.format == format; });
    if (members == all.end()) members = all.insert(members, {&format});
    (is_on_gpu[expert] ? members->on_gpu : members->on_cpu).push_back(expert);
  }
  gpu_places_ = static_cast<int>(gpu_experts.size());
  expert_at_.resize(records_.size());
  const auto append = [&](Range& last, const std::vector<int32_t>& experts) {
    std::ranges::copy(experts, expert_at_.begin() + last.end);
    return last = {last.end, last.end + std::ssize(experts)};
  };
  Range on_gpu;
  Range on_cpu{gpu_places_, gpu_places_};
  for (const Members& members : all) {
    kinds_.emplace_back(*members.format, append(on_gpu, members.on_gpu),
                        append(on_cpu, members.on_cpu), std::ssize(records_), options_);
  }
}

void Store::pack_for_gpu(std::span<const Expert> experts, bool is_interleaved,
                         const PackContext& context) {
  gpu_bytes_ = sizeof(int32_t) * records_.size();
  for (const Kind& kind : kinds_) gpu_bytes_ += kind.gpu_places.size() * kind.format.image_bytes();
  gpu_memory_ = allocate_packed(context, gpu_bytes_, options_.device);
  auto* next = static_cast<std::byte*>(gpu_memory_.get());
  for (Kind& kind : kinds_) {
    kind.images = next;
    next += kind.gpu_places.size() * kind.format.image_bytes();
    for (int slot = 0; const int32_t expert : experts_at(kind.gpu_places)) {
      std::vector<cuda::Packer> packers;
      std::vector<cuda::Upload> uploads;
      packers.reserve(kind.format.shapes.size());
      for (int image = 0; const cuda::PackedShape& shape : kind.format.shapes) {
        cuda::Packer& packer =
            packers.emplace_back(cuda::image_source(experts[expert], is_interleaved, image));
        if (packer.shape() != shape) packer.widen_scales();  // Its outline has read every scale.
        uploads.push_back({&packer, kind.images + kind.resident->lent_offset(image++, slot)});
      }
      cuda::upload(uploads, context);
      ++slot;
    }
  }
  places_ = reinterpret_cast<int32_t*>(next);
  upload_places(context.stream);
}

void Store::pack_for_cpu(std::span<const Expert> experts, const PackContext& context) {
  std::vector<cpu::UnpackedWeight> sources;
  size_t outline_bytes = 0;
  for (const int32_t expert : experts_at({gpu_places_, std::ssize(records_)})) {
    std::ranges::move(records_[expert]->unpacked_weights(experts[expert]),
                      std::back_inserter(sources));
    outline_bytes += records_[expert]->outline.size();
  }
  PackContext on_pages = context;
  on_pages.allocator = [&](size_t bytes, Device /*device*/) {
    return borrowed(slots_.emplace(bytes, context.allocator).data());
  };
  cpu::pack_weights(sources, on_pages);

  std::byte* slot = slots_->data();
  std::byte* outline = outlines_.emplace(outline_bytes, context.allocator).data();
  for (Kind& kind : kinds_) {
    kind.slots = slot;
    kind.outlines = outline;
    slot += kind.cpu_places.size() * kind.format.slot_bytes();
    for (const int32_t expert : experts_at(kind.cpu_places)) {
      outline = std::ranges::copy(records_[expert]->outline, outline).out;
    }
  }
  can_stream_ = slots_->lock() == cudaSuccess && outlines_->lock() == cudaSuccess;
}

void Store::upload_places(Stream stream) const {
  std::vector<int32_t> places(expert_at_.size());
  for (int32_t place = 0; place < std::ssize(places); ++place) places[expert_at_[place]] = place;
  queue_copy(places_, places.data(), std::span(places).size_bytes(), stream);
  finish(stream);
}

const Kind& Store::kind_at(int64_t place) const {
  return *std::ranges::find_if(kinds_, [&](const Kind& kind) {
    return contains(kind.gpu_places, place) || contains(kind.cpu_places, place);
  });
}

int32_t Store::place_of(int32_t expert) const {
  return static_cast<int32_t>(std::ranges::find(expert_at_, expert) - expert_at_.begin());
}

std::span<const int32_t> Store::experts_at(Range places) const {
  return std::span(expert_at_).subspan(places.begin, places.size());
}

std::vector<int32_t> Store::gpu_experts() const {
  std::vector experts(expert_at_.begin(), expert_at_.begin() + gpu_places_);
  std::ranges::sort(experts);
  return experts;
}

std::unique_ptr<cpu::ExpertLayer> Store::cpu_layer(std::span<const Swap> swaps) const {
  std::vector<int32_t> expert_at = expert_at_;
  for (const Swap& swap : swaps) expert_at[place_of(swap.to_gpu)] = swap.to_cpu;
  std::vector<cpu::PackedWeight> weights;
  std::byte* next = slots_->data();
  for (const int32_t expert : std::span(expert_at).subspan(gpu_places_)) {
    for (const cpu::PackedWeight& weight : records_[expert]->weights) {
      weights.emplace_back(weight).memory = borrowed(next);
      next += weight.nbytes;
    }
  }
  const int64_t experts = std::ssize(records_);
  return cpu::experts_over(cpu_kernels_, std::move(weights),
                           options_for_share(options_, experts - gpu_places_, experts));
}

std::vector<Swap> Store::best_swaps(std::span<const int64_t> routes, int64_t most) const {
  std::vector<Swap> swaps;
  for (const Kind& kind : kinds_) {
    std::ranges::copy(
        choose_swaps(experts_at(kind.gpu_places), experts_at(kind.cpu_places), routes),
        std::back_inserter(swaps));
  }
  std::ranges::stable_sort(swaps, std::greater(), &Swap::gain);
  swaps.resize(std::min(std::ssize(swaps), most));
  return swaps;
}

/// Each of the two experts has room for its CPU weights and then its outline.
size_t Store::swap_bytes() const {
  size_t room = 0;
  for (const Kind& kind : kinds_) {
    room = std::max(room,
                    round_up(kind.format.slot_bytes() + kind.format.outline_bytes(), kAlignment));
  }
  return 2 * room;
}

void Store::swap(std::span<const Swap> swaps, std::byte* scratch, const Kernels& kernels,
                 Stream stream) {
  std::byte* arriving = scratch;
  std::byte* leaving = scratch + swap_bytes() / 2;
  for (const Swap& swap : swaps) {
    const int32_t gpu_place = place_of(swap.to_cpu);
    const int32_t cpu_place = place_of(swap.to_gpu);
    const Kind& kind = kind_at(gpu_place);
    const size_t slot_bytes = kind.format.slot_bytes();
    const auto convert = [&](Direction direction, int32_t expert, std::byte* weights) {
      const std::vector<std::byte>& outline = records_[expert]->outline;
      queue_copy(weights + slot_bytes, outline.data(), outline.size(), stream);
      for (int image = 0; image < std::ssize(kind.format.shapes); ++image) {
        Conversion job = kind.conversion(image, *kind.resident, kind.images,
                                         static_cast<int>(gpu_place - kind.gpu_places.begin));
        job.slots.first = weights;
        job.outlines.first = weights + slot_bytes;
        kernels.convert(direction, job, 1, stream);
      }
    };
    const int64_t slot = cpu_place - kind.cpu_places.begin;
    queue_copy(arriving, kind.slots + slot * slot_bytes, slot_bytes, stream);
    // The CPU pads rows further than an interleaved image, and padding is the same in every expert.
    queue_copy(leaving, arriving, slot_bytes, stream);
    convert(Direction::ToCpu, swap.to_cpu, leaving);
    convert(Direction::ToGpu, swap.to_gpu, arriving);
    queue_copy(kind.slots + slot * slot_bytes, leaving, slot_bytes, stream);
    std::ranges::copy(records_[swap.to_cpu]->outline,
                      kind.outlines + slot * kind.format.outline_bytes());
    std::swap(expert_at_[gpu_place], expert_at_[cpu_place]);
  }
  upload_places(stream);
}

}  // namespace sprat::hybrid
