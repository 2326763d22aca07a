// CRC-32C, the checksum of TFRecord files and of everything in the cache.
#pragma once

#include <cstddef>
#include <cstdint>

namespace feedline {

// Returns the checksum of some bytes. To continue one, give the checksum of the bytes before them as `crc`.
uint32_t crc32c(const void* data, size_t size, uint32_t crc = 0);

// Writes the checksum of each `chunk_size` bytes. For small chunks this is faster than a call for each.
void crc32c_of_chunks(const void* data, size_t size, size_t chunk_size, uint32_t* out);

// Copies bytes and returns the checksum of the copy, reading each byte once. Use this on a mapped file: its bytes can
// change between a check and a later use, and the copy's cannot.
uint32_t copy_with_crc32c(void* to, const void* from, size_t size, uint32_t crc = 0);

// Returns the same as `crc32c`, without the processor's CRC instruction.
uint32_t portable_crc32c(const void* data, size_t size, uint32_t crc = 0);

}  // namespace feedline
