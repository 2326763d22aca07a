// Decodes one region of a JPEG, to the same bytes as a full decode has there, and checks the whole file on the way.
#pragma once

#include <csetjmp>
#include <cstdio>
// jpeglib.h needs FILE and size_t declared before it.
#include <jpeglib.h>

#include "picture.h"
#include "scan.h"

namespace feedline {

// Serves one file, once. Every method throws BadSample.
class Jpeg {
 public:
  // Reads the header. Without a `scan` to use, libjpeg-turbo does its own entropy decoding.
  Jpeg(Bytes file, Scan* scan);
  Jpeg(const Jpeg&) = delete;
  Jpeg& operator=(const Jpeg&) = delete;

  int height() const { return static_cast<int>(info_.image_height); }
  int width() const { return static_cast<int>(info_.image_width); }

  // The file must be grey, YCbCr or RGB, and the region within it.
  Picture decode(Region region, Scratch& scratch);

  // Only the checks, for a file in any colour space.
  void verify(Scratch& scratch);

 private:
  // A member, so that it is also destroyed if the constructor throws.
  struct Decompressor : jpeg_decompress_struct {
    Decompressor() : jpeg_decompress_struct{} {}
    ~Decompressor() { jpeg_destroy_decompress(this); }
  };

  Picture read(Region region, Scratch& scratch);
  void take_over_entropy_decoding();
  void check_all_scans_came() const;
  void skip_to(int64_t mcu);
  void check(ScanFault fault);

  template <class Calls>
  void guarded(Calls calls);
  [[noreturn]] void fail(const char* reason, const char* cause);

  static boolean on_mcu(j_decompress_ptr info, JBLOCKROW* blocks);
  static void on_error(j_common_ptr info);
  static void on_message(j_common_ptr info, int level);
  static void on_progress(j_common_ptr info);

  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  Decompressor info_;

  std::jmp_buf escape_;
  const char* reason_ = nullptr;
  char cause_[JMSG_LENGTH_MAX + 32];

  Scan* scan_;
  Span mcu_columns_{};  // Those under the region.
  int mcu_column_ = 0;  // Of the MCU that libjpeg asks for next.
  int64_t mcus_asked_ = 0;
  int64_t mcus_walked_ = 0;  // Lags behind, so that a whole run of unwanted MCUs is skipped in one go.
};

}  // namespace feedline
