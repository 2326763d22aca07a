#include "mapping.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <system_error>

namespace feedline {
namespace {

// Holds where the thread's guarded call continues after a fault. A `thread_local` of a loaded module is allocated at
// its first use, which a signal handler must not do.
const pthread_key_t kEscape = [] {
  pthread_key_t key{};
  pthread_key_create(&key, nullptr);
  return key;
}();

struct sigaction previous_handler;
std::atomic<size_t> mapped_files;

// Tells a fault from a signal that was sent, whose code is not positive on Linux and is from 0x10001 on macOS.
bool is_fault(const siginfo_t& info) { return info.si_code > 0 && info.si_code < 0x10000; }

void on_bus_error(int, siginfo_t* info, void*) {
  void* escape = pthread_getspecific(kEscape);
  if (escape && is_fault(*info)) siglongjmp(*static_cast<sigjmp_buf*>(escape), 1);

  // The previous handler may have this one as its own previous, and pass the signal back. Then the process must end.
  sigaction(SIGBUS, &previous_handler, nullptr);
  previous_handler = {};
  previous_handler.sa_handler = SIG_DFL;
  if (!is_fault(*info)) raise(SIGBUS);  // A fault comes again by itself.
}

bool is_ours(const struct sigaction& handler) {
  return (handler.sa_flags & SA_SIGINFO) && handler.sa_sigaction == on_bus_error;
}

}  // namespace

MappedFile::MappedFile(int descriptor) {
  struct stat status;
  if (fstat(descriptor, &status)) throw std::system_error(errno, std::generic_category());
  if (status.st_size == 0) return;
  void* start = mmap(nullptr, status.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
  if (start == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  data_ = static_cast<const uint8_t*>(start);
  size_ = status.st_size;
  ++mapped_files;
}

MappedFile::~MappedFile() {
  if (!data_) return;
  munmap(const_cast<uint8_t*>(data_), size_);
  --mapped_files;
}

size_t MappedFile::count() { return mapped_files; }

FaultGuard::FaultGuard() {
  struct sigaction found;
  sigaction(SIGBUS, nullptr, &found);
  if (is_ours(found)) return;

  static std::mutex installing;
  const std::lock_guard lock(installing);
  struct sigaction ours = {};
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO | SA_NODEFER;  // The signal stays unblocked, so that a jump need not restore the mask.
  sigemptyset(&ours.sa_mask);
  sigaction(SIGBUS, &ours, &found);
  if (!is_ours(found)) previous_handler = found;
}

bool FaultGuard::call(void (*work)(void*), void* context) {
  struct Restore {
    void* const outer = pthread_getspecific(kEscape);
    ~Restore() { pthread_setspecific(kEscape, outer); }
  } const restore;

  sigjmp_buf escape;
  if (sigsetjmp(escape, 0)) return false;
  pthread_setspecific(kEscape, &escape);
  work(context);
  return true;
}

}  // namespace feedline
