// The one scan of a sequential Huffman JPEG: a grid of MCUs, each the blocks of all components over one patch.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "huffman.h"
#include "picture.h"

namespace feedline {

constexpr int kMaxTables = 4;
constexpr int kMaxBlocks = 10;
constexpr size_t kMaxScanBytes = (size_t{1} << 28) - 64;  // So that a position in bits leaves the top bit of 32 free.

constexpr const char* kEndsEarly = "the JPEG's data ends before its picture does";

using Block = int16_t[64];

// Where a Block holds each coefficient, counted row by row. The DC value always comes first.
using BlockLayout = std::array<uint8_t, 64>;

inline constexpr BlockLayout kRowByRow = [] {
  BlockLayout layout{};
  for (uint8_t i = 0; i < 64; ++i) layout[i] = i;
  return layout;
}();

// The tables of the blocks, in the order in which they repeat.
struct TableCycle {
  struct Tables {
    int dc, ac;
    bool operator==(const Tables& other) const { return dc == other.dc && ac == other.ac; }
  };
  std::array<Tables, kMaxBlocks> blocks{};  // Of a whole MCU.
  int size = 0;  // That of an MCU, or 1 if all its blocks have the same tables.

  bool operator==(const TableCycle& other) const { return size == other.size && blocks == other.blocks; }
};

struct Codes {
  Code dc[kMaxTables], ac[kMaxTables];
};

struct Scan {
  Bytes data;  // From the end of the scan's header to the end of the file.
  int rows, columns;
  int restart_interval;  // In MCUs. All of them, if there are no restarts.
  bool has_restarts;
  int block_count;                        // Of one MCU.
  std::array<int, kMaxBlocks> component;  // Of each of them.
  TableCycle cycle;
  const Codes* codes;  // Only those that the cycle names are set.

  int mcus() const { return rows * columns; }
  int interval_of(int mcu) const { return has_restarts ? mcu / restart_interval : 0; }  // Most files need no division.
  int end_of_interval(int mcu) const { return std::min(mcus(), (interval_of(mcu) + 1) * restart_interval); }
};

// The CPU is quickest with a run for each row of a window, and a GPU with as many as can be had.
enum class Runs { kLong, kShort };

}  // namespace feedline
