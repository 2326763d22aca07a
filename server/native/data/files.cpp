#include "files.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

namespace feedline {
namespace {

template <class Call>
auto despite_signals(Call call) {
  for (;;) {
    const auto result = call();
    if (result >= 0 || errno != EINTR) return result;
  }
}

}  // namespace

bool read_whole_file(const std::string& path, char* to, size_t size) {
  if (path.find('\0') != std::string::npos) return false;  // The system would open the file that is named up to there.
  const int file = despite_signals([&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC); });
  if (file < 0) return false;
  size_t done = 0;
  ssize_t got;
  do {
    got = despite_signals([&] { return read(file, to + done, size + 1 - done); });
  } while (got > 0 && (done += got) < size);
  close(file);
  return got >= 0 && done == size;
}

}  // namespace feedline
