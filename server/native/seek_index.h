// The seek index: marks at even distances along each row of a JPEG's MCUs, so that a window needs only its own bits.
//
// Only a file that passed the walk gets one, and the checksum shows that it is still that file. So an index also stands
// in for checking the rest of the file. The checksum catches accidents and not forgery: whoever can write indexes can
// change pixels, though not crash the kernel. An index takes at most 7% of its file. Numbers are little-endian.
//
//   8 bytes   checksum of all that follows, seeded with the checksum of the file
//   2         format version
//   2         spacing: MCUs from one mark to the next
//   10 each   the marks, row by row: 4 for the position, in bits of the scan as the file has it; 3 x 2 for DC values
#pragma once

#include <vector>

#include "scan.h"
#include "stream.h"
#include "walker.h"

namespace feedline {

constexpr int kSeekIndexVersion = 1;

// Empty if even one mark a row would be too large a share of the file. Throws BadSample.
std::vector<uint8_t> make_seek_index(Bytes file, const Scan& scan, Stream& stream, Walker& walker,
                                     Instructions instructions);

// Writes the checksum into an index of at least 8 bytes.
void seal_seek_index(Bytes file, std::vector<uint8_t>& index);

// Puts the bits of the MCUs in `window` into `stream`, and runs that cover them into `runs`. These may start
// further left. False if the index is damaged, of another version or of another file.
bool seek(Bytes index, Bytes file, const Scan& scan, Region window, Runs length, Stream& stream,
          std::vector<Run>& runs);

}  // namespace feedline
