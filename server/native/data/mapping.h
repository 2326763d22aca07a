// Maps files, and survives reading one that has been cut short or whose disk fails.
#pragma once

#include <cstddef>
#include <cstdint>

namespace feedline {

// A whole file, mapped read-only. It keeps no descriptor open. Touch its bytes only under a `FaultGuard`.
class MappedFile {
 public:
  explicit MappedFile(int descriptor);  // Throws std::system_error.
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  static size_t count();  // How many this process has.

  const uint8_t* data() const { return data_; }
  size_t size() const { return size_; }
  bool holds(uint64_t offset, uint64_t size) const { return offset <= size_ && size <= size_ - offset; }

 private:
  const uint8_t* data_ = nullptr;
  size_t size_ = 0;
};

// Turns the SIGBUS of a page that cannot be read into a failed call. Any other SIGBUS goes to the handler that was
// there before, such as Python's faulthandler. Only one module of a process may link this.
class FaultGuard {
 public:
  // Puts the handler in front if it is not there. That costs a system call, so make one guard for a slice's work.
  FaultGuard();

  // Calls `work()`, and returns false if it met such a page. The work is then abandoned where it stands, so it must
  // hold no lock and no object with a destructor. The rest of a cut file's last page reads as zeros, with no fault.
  template <class Work>
  [[nodiscard]] bool survives(Work work) const {
    return call([](void* context) { (*static_cast<Work*>(context))(); }, &work);
  }

 private:
  static bool call(void (*work)(void*), void* context);
};

}  // namespace feedline
