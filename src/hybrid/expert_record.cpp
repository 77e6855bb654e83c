#include "hybrid/expert_record.h"

#include <algorithm>

#include "cpu/moe/expert_weights.h"
#include "cuda/expert_images.h"

namespace sprat::hybrid {
namespace {

size_t weight_bytes(const cpu::Layout& layout) {
  return ceil_div(layout.rows, cpu::kPanelRows) * layout.panel_bytes;
}

size_t outline_size(const cuda::PackedShape& shape) {
  return size_t{cuda::kPanelRows} * shape.panels + shape.bytes - shape.inputs_offset();
}

/// Which image holds a CPU weight. The CPU has up before gate, and the GPU has gate first.
int image_of(const ExpertFormat& format, int weight) {
  const auto down = static_cast<int>(format.shapes.size() - 1);
  if (weight + 1 == std::ssize(format.layouts)) return down;
  return weight == static_cast<int>(cpu::Projection::Up) ? down - 1 : 0;
}

}  // namespace

size_t ExpertFormat::slot_bytes() const {
  size_t bytes = 0;
  for (const cpu::Layout& layout : layouts) bytes += weight_bytes(layout);
  return bytes;
}

size_t ExpertFormat::image_bytes() const {
  size_t bytes = 0;
  for (const cuda::PackedShape& shape : shapes) bytes += shape.stride();
  return bytes;
}

size_t ExpertFormat::outline_bytes() const {
  size_t bytes = 0;
  for (const cuda::PackedShape& shape : shapes) bytes += outline_size(shape);
  return bytes;
}

Conversion ExpertFormat::conversion(int image) const {
  const cuda::PackedShape& shape = shapes.at(image);
  Conversion job;
  job.format = shape.format();
  job.tile = shape.tile;
  job.panels = shape.panels;
  job.chunks = shape.chunks;
  job.row_terms_offset = static_cast<int64_t>(shape.row_terms_offset);
  job.inputs_offset = static_cast<int64_t>(shape.inputs_offset());
  job.inputs_bytes = static_cast<int64_t>(shape.bytes - shape.inputs_offset());
  for (int before = 0; before < image; ++before) job.outline_offset += outline_size(shapes[before]);
  int64_t offset = 0;
  for (int weight = 0, found = 0; weight < std::ssize(layouts); ++weight) {
    if (image_of(*this, weight) == image) {
      // Gate comes second, and takes the even rows.
      job.sources[1] = job.sources[0];
      job.sources[0] = {layouts[weight], offset};
      job.is_interleaved = ++found == 2;
    }
    offset += weight_bytes(layouts[weight]);
  }
  return job;
}

ExpertRecord::ExpertRecord(const Expert& expert, bool is_interleaved) {
  for (int image = 0; image < cuda::image_count(expert.gate.has_value(), is_interleaved); ++image) {
    const cuda::ImageSource source = cuda::image_source(expert, is_interleaved, image);
    cuda::Outline drawn = cuda::Packer(source).outline();
    format.shapes.push_back(drawn.shape);
    plans.push_back(std::move(drawn.plan));
    const std::span exponents = std::as_bytes(std::span(drawn.row_exponents));
    outline.insert(outline.end(), exponents.begin(), exponents.end());
    outline.insert(outline.end(), drawn.input_sections.begin(), drawn.input_sections.end());
  }
  format.layouts.resize(expert.gate ? 3 : 2);
  for (const cpu::UnpackedWeight& source : unpacked_weights(expert)) {
    weights.push_back(cpu::describe(source, *source.plan));
  }
  std::ranges::transform(weights, format.layouts.begin(), &cpu::PackedWeight::layout);
}

std::vector<cpu::UnpackedWeight> ExpertRecord::unpacked_weights(const Expert& expert) const {
  std::vector<cpu::UnpackedWeight> sources = cpu::unpacked_weights({&expert, 1});
  for (int weight = 0; weight < std::ssize(sources); ++weight) {
    sources[weight].plan = &plans[image_of(format, weight)];
  }
  return sources;
}

}  // namespace sprat::hybrid
