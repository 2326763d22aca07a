#include "jpeg.h"

#include <jerror.h>

#include <algorithm>
#include <new>

namespace feedline {
namespace {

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

Jpeg::Jpeg(Bytes file, int reduction, Entropy* entropy) : file_(file), reduction_(reduction), entropy_(entropy) {
  info_.err = jpeg_std_error(&errors_);
  errors_.error_exit = on_error;
  errors_.emit_message = on_message;
  progress_.progress_monitor = on_progress;
  info_.client_data = this;
  read_header();
}

void Jpeg::read_header() {
  guarded([&] {
    jpeg_create_decompress(&info_);
    jpeg_mem_src(&info_, file_.data, static_cast<unsigned long>(file_.size));
    jpeg_read_header(&info_, TRUE);
  });
  if (int64_t{height()} * width() > kMaxPixels) throw BadSample("too_large", "the JPEG has more than 200 megapixels");
  info_.progress = &progress_;
  info_.dct_method = JDCT_ISLOW;
  info_.do_fancy_upsampling = TRUE;
  info_.scale_num = 1;
  info_.scale_denom = static_cast<unsigned>(reduction_);
}

bool Jpeg::decode(Region region, Bytes seek_index, Scratch& scratch) {
  const std::optional<Scan> scan = own_scan();
  if (!scan) {
    if (!decode_progressive(region, scratch)) decoded_ = read(region, scratch);
    return false;
  }
  const Footprint footprint(info_, region);
  Planes& planes = planes_.emplace(info_, footprint, scratch, entropy_->instructions);
  return entropy_->decode(file_, seek_index, *scan, footprint.window, planes);
}

// False if the file is left to libjpeg, which is then where it was.
bool Jpeg::decode_progressive(Region region, Scratch& scratch) {
  if (!kKnownLibjpeg || !entropy_ || !info_.progressive_mode || info_.arith_code || info_.data_precision != 8 ||
      info_.restart_interval != 0 || info_.comps_in_scan != info_.num_components || file_.size > kMaxScanBytes) {
    return false;
  }
  info_.buffered_image = TRUE;  // So that libjpeg gets ready for the pixels without reading any scan.
  start();
  guarded([&] { jpeg_start_output(&info_, 1); });
  const Footprint footprint(info_, region);
  Planes& planes = planes_.emplace(info_, footprint, scratch, entropy_->instructions);
  if (entropy_->progressive.decode(info_, footprint.window, planes, entropy_->instructions)) return true;

  planes_.reset();
  jpeg_destroy_decompress(&info_);
  read_header();
  info_.out_color_space = JCS_EXT_RGB;
  return false;
}

std::optional<Scan> Jpeg::own_scan() {
  info_.out_color_space = JCS_EXT_RGB;
  return is_ours() ? std::optional(start_scan()) : std::nullopt;
}

Picture Jpeg::pixels(Span rows, Scratch& scratch) {
  return planes_ ? planes_->pixels(rows, scratch) : decoded_.cut({rows, {0, decoded_.width}});
}

void Jpeg::verify(Scratch& scratch) {
  if (is_ours()) return entropy_->verify(start_scan());
  read({{0, 1}, {0, 1}}, scratch);
}

std::vector<uint8_t> Jpeg::index() {
  const std::optional<Scan> scan = own_scan();
  return scan ? entropy_->index(file_, *scan) : std::vector<uint8_t>();
}

bool Jpeg::is_ours() {
  const bool lossless = info_.Ss && !info_.Se;
  return kKnownLibjpeg && entropy_ && !jpeg_has_multiple_scans(&info_) && !info_.arith_code && !lossless &&
         info_.data_precision == 8 && file_.size <= kMaxScanBytes;
}

// Reads all the scans, if there are several.
void Jpeg::start() {
  guarded([&] { jpeg_start_decompress(&info_); });
}

Scan Jpeg::start_scan() {
  static_assert(D_MAX_BLOCKS_IN_MCU <= kMaxBlocks && NUM_HUFF_TBLS <= kMaxTables &&
                MAX_COMPS_IN_SCAN <= kMaxComponents);
  start();  // libjpeg checks the scan's header, and that the tables it names exist.

  Scan scan{};
  scan.data = {info_.src->next_input_byte, info_.src->bytes_in_buffer};
  scan.rows = static_cast<int>(info_.MCU_rows_in_scan);
  scan.columns = static_cast<int>(info_.MCUs_per_row);
  scan.has_restarts = info_.restart_interval != 0;
  scan.restart_interval = scan.has_restarts ? static_cast<int>(info_.restart_interval) : scan.mcus();
  scan.block_count = info_.blocks_in_MCU;
  scan.codes = &entropy_->codes;
  scan.cycle.size = 1;
  const auto spec = [](const JHUFF_TBL* table) { return CodeSpec{table->bits + 1, table->huffval}; };
  for (int i = 0; i < scan.block_count; ++i) {
    const jpeg_component_info& component = *info_.cur_comp_info[scan.component[i] = info_.MCU_membership[i]];
    const auto [dc, ac] = scan.cycle.blocks[i] = {component.dc_tbl_no, component.ac_tbl_no};
    if (!(scan.cycle.blocks[i] == scan.cycle.blocks[0])) scan.cycle.size = scan.block_count;
    entropy_->codes.dc[dc].assign(spec(info_.dc_huff_tbl_ptrs[dc]), Code::Kind::kDc);
    entropy_->codes.ac[ac].assign(spec(info_.ac_huff_tbl_ptrs[ac]), Code::Kind::kAc);
  }
  return scan;
}

Picture Jpeg::read(Region region, Scratch& scratch) {
  const bool one_scan = !jpeg_has_multiple_scans(&info_);
  start();
  if (!one_scan) check_all_scans_came();

  // Upsampling blends neighbouring chroma samples, and takes the crop's edge for the picture's.
  const int margin = info_.max_h_samp_factor > 1 ? 2 * info_.max_h_samp_factor : 0;
  JDIMENSION left = std::max(region.columns.start - margin, 0);
  JDIMENSION columns = std::min<JDIMENSION>(region.columns.end() + margin, info_.output_width) - left;
  guarded([&] { jpeg_crop_scanline(&info_, &left, &columns); });
  // A scaled decode gives chroma larger blocks than luma. Cropping overlooks that in some releases of libjpeg-turbo,
  // and the upsampler would then leave part of each row unwritten.
  const int mcu_width = info_.max_h_samp_factor * DCTSIZE / static_cast<int>(info_.scale_denom);
  for (int i = 0; i < info_.num_components; ++i) {
    jpeg_component_info& component = info_.comp_info[i];
    const int samples = static_cast<int>(columns) * component.h_samp_factor * block_side(component);
    component.downsampled_width = static_cast<JDIMENSION>(divide_up(samples, mcu_width));
  }

  const Canvas rows = unaligned_rows(scratch, region.rows.size + 1, static_cast<int>(columns), info_.output_components);
  guarded([&] {
    jpeg_skip_scanlines(&info_, region.rows.start);
    for (int y = 0; y < region.rows.size;) {
      JSAMPROW batch[16];
      const int count = std::min(16, region.rows.size - y);
      for (int i = 0; i < count; ++i) batch[i] = rows.row(y + i);
      y += static_cast<int>(jpeg_read_scanlines(&info_, batch, count));
    }
    // The rest is read too: only its last block shows that a scan is whole.
    JSAMPROW spare = rows.row(region.rows.size);
    while (one_scan && info_.output_scanline < info_.output_height) jpeg_read_scanlines(&info_, &spare, 1);
  });
  const int indent = region.columns.start - static_cast<int>(left);
  return finished(rows).cut({{0, region.rows.size}, {indent, region.columns.size}});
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

}  // namespace feedline
