// Reads whole files whose sizes are known from a listing.
#pragma once

#include <cstddef>
#include <string>

namespace feedline {

// False unless the file can be read and has exactly `size` bytes. `to` must have room for one more, which tells a file
// that has grown from one that has not without a further system call.
bool read_whole_file(const std::string& path, char* to, size_t size);

}  // namespace feedline
