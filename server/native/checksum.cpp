#include "checksum.h"

#include <algorithm>
#include <cstring>

namespace feedline {
namespace {

// The fractions of the square roots of the first primes.
constexpr uint64_t kSalts[] = {0x6A09E667F3BCC908, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B, 0xA54FF53A5F1D36F1,
                               0x510E527FADE682D1, 0x9B05688C2B3E6C1F, 0x1F83D9ABFB41BD6B, 0x5BE0CD19137E2179};
constexpr int kChains = 4;  // Independent, so that their multiplications overlap.
constexpr size_t kAhead = 2048;  // The processor's own prefetching stops at the end of each page.

uint64_t mix(uint64_t a, uint64_t b) {
  const auto product = static_cast<unsigned __int128>(a) * b;
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

}  // namespace

uint64_t checksum(Bytes bytes, uint64_t seed) {
  uint64_t chains[kChains];
  for (int i = 0; i < kChains; ++i) chains[i] = seed ^ kSalts[kChains + i];
  const auto absorb = [&](const uint8_t* stripe) {
    for (int i = 0; i < kChains; ++i) {
      uint64_t words[2];
      std::memcpy(words, stripe + i * sizeof words, sizeof words);
      chains[i] += mix(words[0] ^ kSalts[i], words[1] ^ chains[i]);
    }
  };

  uint8_t last[kChains * 16] = {};
  size_t done = 0;
  for (; bytes.size - done >= sizeof last; done += sizeof last) {
    __builtin_prefetch(bytes.data + std::min(done + kAhead, bytes.size));
    absorb(bytes.data + done);
  }
  if (done < bytes.size) std::memcpy(last, bytes.data + done, bytes.size - done);
  absorb(last);

  uint64_t sum = bytes.size;
  for (int i = 0; i < kChains; ++i) sum = mix(sum ^ kSalts[i], chains[i]);
  return sum;
}

}  // namespace feedline
