#include "header.h"

#include <cstring>
#include <utility>

namespace feedline {
namespace {

constexpr uint8_t kStartOfImage = 0xD8, kEndOfImage = 0xD9, kStartOfScan = 0xDA, kApp1 = 0xE1;
constexpr uint8_t kBaseline = 0xC0, kProgressive = 0xC2, kHuffmanTables = 0xC4;
constexpr uint8_t kExif[] = {'E', 'x', 'i', 'f', 0, 0};

uint32_t number_at(const uint8_t* at, int size, bool big_endian = true) {
  uint32_t number = 0;
  for (int i = 0; i < size; ++i) number = number << 8 | at[big_endian ? i : size - 1 - i];
  return number;
}

// As kernels/exif.py has it.
int read_orientation(Bytes tiff) {
  constexpr uint32_t kTag = 0x0112;
  constexpr size_t kEntrySize = 12;
  if (tiff.size < 8 || tiff.data[0] != tiff.data[1] || (tiff.data[0] != 'I' && tiff.data[0] != 'M')) return 1;
  const auto number = [&](size_t at, int size) { return number_at(tiff.data + at, size, tiff.data[0] == 'M'); };
  const size_t directory = number(4, 4);
  if (directory + 2 > tiff.size) return 1;
  const size_t end = directory + 2 + number(directory, 2) * kEntrySize;
  for (size_t entry = directory + 2; entry < end && entry + 4 <= tiff.size; entry += kEntrySize) {
    const uint32_t type = number(entry + 2, 2);
    const int size = type == 1 ? 1 : type == 3 || type == 8 ? 2 : type == 4 || type == 9 ? 4 : 0;
    if (number(entry, 2) != kTag || size == 0) continue;
    const uint32_t value = entry + 8 + size <= tiff.size ? number(entry + 8, size) : 1;
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  return 1;
}

bool has_end_marker(Bytes file, size_t from) {
  for (size_t end = file.size; end >= from + 2; --end) {
    if (file.data[end - 1] == kEndOfImage && file.data[end - 2] == 0xFF) return true;
  }
  return false;
}

}  // namespace

std::optional<PlainHeader> read_plain_header(Bytes file) {
  if (file.size < 2 || file.data[0] != 0xFF || file.data[1] != kStartOfImage) return {};
  const uint8_t* frame = nullptr;
  bool progressive = false;
  int orientation = 0;
  for (size_t at = 2; at + 4 <= file.size && file.data[at] == 0xFF;) {
    const uint8_t marker = file.data[at + 1];
    const size_t length = number_at(file.data + at + 2, 2);
    if (length < 2 || at + 2 + length > file.size) return {};
    const Bytes content{file.data + at + 4, length - 2};
    at += 2 + length;

    if (marker == kStartOfScan) {
      if (!frame || content.size == 0 || !has_end_marker(file, at)) return {};
      int height = static_cast<int>(number_at(frame + 1, 2)), width = static_cast<int>(number_at(frame + 3, 2));
      const int64_t pixels = int64_t{height} * width;
      const int precision = frame[0], components = frame[5];
      if (precision != 8 || (components != 1 && components != 3) || pixels == 0 || pixels > kMaxPixels) return {};
      if (orientation >= 5) std::swap(height, width);
      return PlainHeader{height, width, orientation ? orientation : 1, progressive || content.data[0] < components};
    }
    if (marker >= kBaseline && marker <= kProgressive) {
      if (frame || content.size < 6) return {};
      frame = content.data;
      progressive = marker == kProgressive;
    } else if (marker == kApp1) {
      if (!orientation && content.size >= sizeof kExif && std::memcmp(content.data, kExif, sizeof kExif) == 0) {
        orientation = read_orientation({content.data + sizeof kExif, content.size - sizeof kExif});
      }
    } else if (marker != kHuffmanTables && (marker < kStartOfScan || marker == 0xFF)) {
      return {};
    }
  }
  return {};
}

}  // namespace feedline
