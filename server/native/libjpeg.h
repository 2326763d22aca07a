// libjpeg-turbo, with the little of its inside that is needed to use its IDCT and its colour conversion alone.
#pragma once

#include <cstdio>
// jpeglib.h needs FILE and size_t declared before it.
#include <jpeglib.h>

#include "picture.h"

// This is how the private jpegint.h, which most packages leave out, begins these structs in every release so far.
struct jpeg_inverse_dct {
  void (*start_pass)(j_decompress_ptr);
  void (*inverse_DCT[MAX_COMPONENTS])(j_decompress_ptr, jpeg_component_info*, JCOEFPTR, JSAMPARRAY, JDIMENSION);
};
struct jpeg_color_deconverter {
  void (*start_pass)(j_decompress_ptr);
  void (*color_convert)(j_decompress_ptr, JSAMPIMAGE, JDIMENSION, JSAMPARRAY, int);
};

namespace feedline {

// Later releases decode by themselves until checked.
constexpr bool kKnownLibjpeg = LIBJPEG_TURBO_VERSION_NUMBER < 4'000'000;

// The side of a block in samples: 8, or less in a scaled decode.
inline int block_side(const jpeg_component_info& component) {
#if JPEG_LIB_VERSION >= 70
  return component.DCT_h_scaled_size;
#else
  return component.DCT_scaled_size;
#endif
}

// libjpeg-turbo writes aligned rows with stores that bypass the cache, which the resize is about to read from.
inline Canvas unaligned_rows(Scratch& scratch, int height, int width, int channels) {
  const ptrdiff_t stride = ptrdiff_t{divide_up(channels * width, 16)} * 16;
  return {scratch.bytes(static_cast<size_t>(stride * height + 1)) + 1, height, width, stride};
}

}  // namespace feedline
