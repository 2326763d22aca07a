#include "jpeg.h"

#include <jerror.h>

#include <algorithm>
#include <new>

// The public API has no way to supply coefficients as they are needed. This is how the private jpegint.h, which most
// packages leave out, begins the struct in every release so far. Later ones keep their own decoder until checked.
struct jpeg_entropy_decoder {
  void (*start_pass)(j_decompress_ptr);
  boolean (*decode_mcu)(j_decompress_ptr, JBLOCKROW*);
};
constexpr bool kKnownEntropyDecoder = LIBJPEG_TURBO_VERSION_NUMBER < 4'000'000;

namespace feedline {
namespace {

// Encoders write about ten. Each costs a pass over the whole picture, however few bytes it has.
constexpr int kMaxScans = 256;

constexpr const char* kEndsEarly = "the JPEG's data ends before its picture does";

template <class Info>
Jpeg& owner(Info info) {
  return *static_cast<Jpeg*>(info->client_data);
}

bool is_harmless(int warning) {
  return warning == JWRN_EXTRANEOUS_DATA || warning == JWRN_JFIF_MAJOR || warning == JWRN_ADOBE_XFORM ||
         warning == JWRN_NOT_SEQUENTIAL;
}

}  // namespace

// libjpeg's callbacks can only fail by longjmp, so nothing in `calls` may need a destructor.
template <class Calls>
void Jpeg::guarded(Calls calls) {
  if (setjmp(escape_)) {
    if (!reason_) throw std::bad_alloc();
    throw BadSample(reason_, cause_);
  }
  calls();
}

void Jpeg::fail(const char* reason, const char* cause) {
  reason_ = reason;
  std::snprintf(cause_, sizeof cause_, "%s", cause);
  std::longjmp(escape_, 1);
}

void Jpeg::on_error(j_common_ptr info) {
  Jpeg& self = owner(info);
  char message[JMSG_LENGTH_MAX];
  info->err->format_message(info, message);
  switch (info->err->msg_code) {
    case JERR_OUT_OF_MEMORY:
      self.fail(nullptr, message);  // No fault of the sample's.
    case JWRN_JPEG_EOF:
    case JWRN_HIT_MARKER:
      self.fail("truncated", kEndsEarly);
    case JERR_BAD_PRECISION:
    case JERR_CONVERSION_NOTIMPL:
    case JERR_FRACT_SAMPLE_NOTIMPL:
    case JERR_IMAGE_TOO_BIG:
    case JERR_NOT_COMPILED:
    case JERR_NOTIMPL:
    case JERR_SOF_UNSUPPORTED:
      self.fail("unsupported", message);
    default:
      self.fail("corrupt", message);
  }
}

// libjpeg only warns where it makes up pixels for lost data.
void Jpeg::on_message(j_common_ptr info, int level) {
  if (level < 0 && !is_harmless(info->err->msg_code)) on_error(info);
}

void Jpeg::on_progress(j_common_ptr info) {
  Jpeg& self = owner(info);
  if (self.info_.input_scan_number > kMaxScans) self.fail("corrupt", "the JPEG has more than 256 scans");
}

Jpeg::Jpeg(Bytes file, Scan* scan) : scan_(scan) {
  info_.err = jpeg_std_error(&errors_);
  errors_.error_exit = on_error;
  errors_.emit_message = on_message;
  progress_.progress_monitor = on_progress;
  info_.client_data = this;
  guarded([&] {
    jpeg_create_decompress(&info_);
    jpeg_mem_src(&info_, file.data, static_cast<unsigned long>(file.size));
    jpeg_read_header(&info_, TRUE);
  });
  if (int64_t{height()} * width() > kMaxPixels) throw BadSample("too_large", "the JPEG has more than 200 megapixels");
  info_.progress = &progress_;
  info_.dct_method = JDCT_ISLOW;
  info_.do_fancy_upsampling = TRUE;
}

Picture Jpeg::decode(Region region, Scratch& scratch) {
  info_.out_color_space = JCS_EXT_RGB;
  return read(region, scratch);
}

void Jpeg::verify(Scratch& scratch) { read({{0, 1}, {0, 1}}, scratch); }

Picture Jpeg::read(Region region, Scratch& scratch) {
  // Upsampling blends neighbouring chroma samples, and takes the crop's edge for the picture's.
  const int margin = info_.max_h_samp_factor > 1 ? 2 * info_.max_h_samp_factor : 0;
  JDIMENSION left = std::max(region.columns.start - margin, 0);
  JDIMENSION columns = std::min(region.columns.end() + margin, width()) - left;
  bool one_scan = false;
  guarded([&] {
    one_scan = !jpeg_has_multiple_scans(&info_);
    jpeg_start_decompress(&info_);  // Reads all the scans, if there are several.
    jpeg_crop_scanline(&info_, &left, &columns);
  });
  if (!one_scan) check_all_scans_came();

  // Lossless files are the ones with Ss above zero and Se zero.
  const bool ours = kKnownEntropyDecoder && scan_ && one_scan && !info_.arith_code && !(info_.Ss && !info_.Se);
  if (ours) {
    const int mcu_width = DCTSIZE * (info_.num_components == 1 ? 1 : info_.max_h_samp_factor);
    mcu_columns_ = {static_cast<int>(left) / mcu_width, (static_cast<int>(columns) + mcu_width - 1) / mcu_width};
    take_over_entropy_decoding();
  }

  // libjpeg-turbo writes aligned rows with stores that bypass the cache, which the resize is about to read from.
  const ptrdiff_t stride = (ptrdiff_t{info_.output_components} * columns + 15) / 16 * 16;
  uint8_t* const rows = scratch.bytes(static_cast<size_t>(stride * (region.rows.size + 1) + 1)) + 1;
  guarded([&] {
    jpeg_skip_scanlines(&info_, region.rows.start);
    for (int y = 0; y < region.rows.size;) {
      JSAMPROW batch[16];
      const int count = std::min(16, region.rows.size - y);
      for (int i = 0; i < count; ++i) batch[i] = rows + (y + i) * stride;
      y += static_cast<int>(jpeg_read_scanlines(&info_, batch, count));
    }
    // The rest is walked too: only its last block shows that a scan is whole.
    if (ours) {
      skip_to(int64_t{info_.MCUs_per_row} * info_.MCU_rows_in_scan);
    } else if (one_scan) {
      JSAMPROW spare = rows + region.rows.size * stride;
      while (info_.output_scanline < info_.output_height) jpeg_read_scanlines(&info_, &spare, 1);
    }
  });
  return {rows + (region.columns.start - left) * kChannels, region.rows.size, region.columns.size, stride};
}

// A file that is cut between two scans and given an end marker draws no warning.
void Jpeg::check_all_scans_came() const {
  for (int i = 0; i < info_.num_components; ++i) {
    const auto is_exact = [](int missing_bits) { return missing_bits == 0; };
    const bool whole = info_.progressive_mode ? std::all_of(info_.coef_bits[i], info_.coef_bits[i] + DCTSIZE2, is_exact)
                                              : info_.comp_info[i].quant_table != nullptr;
    if (!whole) throw BadSample("truncated", "the JPEG lacks some of its scans");
  }
}

// By now libjpeg has checked the scan's header, and that the tables it names exist.
void Jpeg::take_over_entropy_decoding() {
  static_assert(D_MAX_BLOCKS_IN_MCU <= kMaxBlocks && NUM_HUFF_TBLS <= kMaxTables &&
                MAX_COMPS_IN_SCAN <= kMaxComponents);
  const auto spec = [](const JHUFF_TBL* table) { return CodeSpec{table->bits + 1, table->huffval}; };
  ScanLayout layout{};
  layout.block_count = info_.blocks_in_MCU;
  layout.restart_interval = info_.restart_interval;
  for (int i = 0; i < layout.block_count; ++i) {
    const int component = info_.MCU_membership[i];
    const int dc = info_.cur_comp_info[component]->dc_tbl_no, ac = info_.cur_comp_info[component]->ac_tbl_no;
    layout.blocks[i] = {component, dc, ac};
    layout.dc_codes[dc] = spec(info_.dc_huff_tbl_ptrs[dc]);
    layout.ac_codes[ac] = spec(info_.ac_huff_tbl_ptrs[ac]);
  }
  scan_->open(layout, {info_.src->next_input_byte, info_.src->bytes_in_buffer});
  info_.entropy->decode_mcu = on_mcu;
}

// libjpeg asks for every MCU in turn, with no blocks in the rows that it skips.
boolean Jpeg::on_mcu(j_decompress_ptr info, JBLOCKROW* blocks) {
  Jpeg& self = owner(info);
  if (blocks && self.mcu_column_ >= self.mcu_columns_.start && self.mcu_column_ < self.mcu_columns_.end()) {
    self.skip_to(self.mcus_asked_);
    self.check(self.scan_->decode(blocks));
    ++self.mcus_walked_;
  }
  ++self.mcus_asked_;
  if (++self.mcu_column_ == static_cast<int>(info->MCUs_per_row)) self.mcu_column_ = 0;
  return TRUE;
}

void Jpeg::skip_to(int64_t mcu) {
  if (mcu > mcus_walked_) check(scan_->skip(mcu - mcus_walked_));
  mcus_walked_ = mcu;
}

void Jpeg::check(ScanFault fault) {
  switch (fault) {
    case ScanFault::kNone:
      return;
    case ScanFault::kEndsEarly:
      fail("truncated", kEndsEarly);
    case ScanFault::kLostRestart:
      fail("truncated", "a piece of the JPEG is missing: a restart marker is not where it should be");
    case ScanFault::kBadCode:
      fail("corrupt", "the JPEG's compressed data is damaged");
  }
}

}  // namespace feedline
