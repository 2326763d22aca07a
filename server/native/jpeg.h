// Decodes one region of a JPEG, to the same bytes as a full decode has there, and checks the whole file on the way.
#pragma once

#include <csetjmp>
#include <optional>

#include "entropy.h"
#include "libjpeg.h"
#include "picture.h"
#include "planes.h"

namespace feedline {

// Serves one file, for one call of `decode`, `verify`, `index` or `own_scan`. Every method throws BadSample.
class Jpeg {
 public:
  // Reads the header. The picture is decoded at 1 / `reduction` of its size: 1, 2, 4 or 8.
  // Without an `entropy` to use, libjpeg-turbo does all the work.
  Jpeg(Bytes file, int reduction, Entropy* entropy);
  Jpeg(const Jpeg&) = delete;
  Jpeg& operator=(const Jpeg&) = delete;

  // At full size.
  int height() const { return static_cast<int>(info_.image_height); }
  int width() const { return static_cast<int>(info_.image_width); }

  // The file must be grey, YCbCr or RGB, and the region within the reduced picture. True if `seek_index` served.
  bool decode(Region region, Bytes seek_index, Scratch& scratch);

  // After `decode`: whether the entropy decoding was ours, and not libjpeg's.
  bool decoded_by_us() const { return planes_.has_value(); }

  // Some rows of the decoded region. They last until the next call, and need another scratch than `decode` had.
  Picture pixels(Span rows, Scratch& scratch);

  // Only the checks, for a file in any colour space.
  void verify(Scratch& scratch);

  // Empty for a file that can have no seek index.
  std::vector<uint8_t> index();

  // Starts to decompress to RGB, if the file is of the kind whose Huffman decoding is ours. `info` then describes it.
  std::optional<Scan> own_scan();
  const jpeg_decompress_struct& info() const { return info_; }

 private:
  // A member, so that it is also destroyed if the constructor throws.
  struct Decompressor : jpeg_decompress_struct {
    Decompressor() : jpeg_decompress_struct{} {}
    ~Decompressor() { jpeg_destroy_decompress(this); }
  };

  void read_header();
  bool is_ours();
  bool decode_progressive(Region region, Scratch& scratch);
  void start();
  Scan start_scan();
  Picture read(Region region, Scratch& scratch);
  void check_all_scans_came() const;

  template <class Calls>
  void guarded(Calls calls);
  [[noreturn]] void fail(const char* reason, const char* cause);

  static void on_error(j_common_ptr info);
  static void on_message(j_common_ptr info, int level);
  static void on_progress(j_common_ptr info);

  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  Decompressor info_;

  std::jmp_buf escape_;
  const char* reason_ = nullptr;
  char cause_[JMSG_LENGTH_MAX + 32];

  Bytes file_;
  int reduction_;
  Entropy* entropy_;
  std::optional<Planes> planes_;  // What `decode` made: these, or else the pixels.
  Picture decoded_{};
};

}  // namespace feedline
