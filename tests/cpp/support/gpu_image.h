#pragma once

#include <algorithm>
#include <memory>

#include "cuda/pack.h"

namespace sprat::test {

/// The bytes that would go to the GPU, in host memory.
struct PackedImage {
  cuda::PackedShape shape;
  std::unique_ptr<std::byte[]> data;
};

inline PackedImage pack_image(cuda::ImageSource source) {
  cuda::Packer packer(std::move(source));
  const cuda::Outline outline = packer.outline();
  const cuda::PackedShape& shape = outline.shape;
  PackedImage image{shape, std::make_unique_for_overwrite<std::byte[]>(shape.bytes)};
  cuda::Packer::Scratch scratch;
  for (int panel = 0; panel < shape.panels; ++panel) {
    packer.pack_panel(panel, &image.data[panel * shape.panel_bytes()],
                      &image.data[shape.row_terms_offset + panel * cuda::kPanelTermsBytes],
                      scratch);
  }
  std::ranges::copy(outline.input_sections, image.data.get() + shape.inputs_offset());
  return image;
}

}  // namespace sprat::test
