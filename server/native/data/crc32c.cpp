#include "crc32c.h"

#include <array>
#include <cstring>

#if defined(__x86_64__)
#include <nmmintrin.h>
#define FEEDLINE_CRC __attribute__((target("sse4.2")))
#elif defined(__aarch64__) && (defined(__ARM_FEATURE_CRC32) || (defined(__linux__) && !defined(__clang__)))
#include <arm_acle.h>
#if defined(__ARM_FEATURE_CRC32)
#define FEEDLINE_CRC
#else
#include <sys/auxv.h>
#define FEEDLINE_CRC __attribute__((target("+crc")))
#endif
#endif

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

namespace feedline {
namespace {

// A state is a polynomial over GF(2), with x^0 in its highest bit. A checksum is the complement of a state.
constexpr uint32_t kPolynomial = 0x82F63B78, kOne = 0x80000000;

constexpr uint32_t multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (; a; a <<= 1, b = (b >> 1) ^ (b & 1 ? kPolynomial : 0)) product ^= a & kOne ? b : 0;
  return product;
}

// Advances a state over `kBytes` zero bytes, by one look-up for each of the state's own bytes.
template <size_t kBytes>
uint32_t skip(uint32_t state) {
  static constexpr auto kTables = [] {
    uint32_t factor = kOne, power = kOne >> 8;
    for (size_t rest = kBytes; rest; rest >>= 1, power = multiply(power, power)) {
      if (rest & 1) factor = multiply(factor, power);
    }
    std::array<std::array<uint32_t, 256>, 4> tables{};
    for (int place = 0; place < 4; ++place) {
      for (uint32_t byte = 0; byte < 256; ++byte) tables[place][byte] = multiply(byte << 8 * place, factor);
    }
    return tables;
  }();
  return kTables[0][state & 255] ^ kTables[1][state >> 8 & 255] ^ kTables[2][state >> 16 & 255] ^
         kTables[3][state >> 24];
}

template <bool kCopy>
struct Input {
  const uint8_t* from;
  uint8_t* to;

  template <class Word>
  Word take(size_t at) const {
    Word word;
    std::memcpy(&word, from + at, sizeof word);
    if constexpr (kCopy) {
      asm("" : "+r"(word));  // Keeps the compiler from loading the word once for the copy and again for the checksum.
      std::memcpy(to + at, &word, sizeof word);
    }
    return word;
  }

  // The address may lie beyond the input, which does no harm.
  void prefetch(size_t at) const { __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(from) + at)); }
};

#if defined(FEEDLINE_CRC)
#if defined(__x86_64__)
using State = uint64_t;
bool has_instruction() { return __builtin_cpu_supports("sse4.2"); }
FEEDLINE_CRC inline State absorb(State state, uint64_t word) { return _mm_crc32_u64(state, word); }
FEEDLINE_CRC inline State absorb(State state, uint8_t byte) { return _mm_crc32_u8(state, byte); }
#else
using State = uint32_t;
#if defined(__ARM_FEATURE_CRC32)
bool has_instruction() { return true; }
#else
bool has_instruction() { return getauxval(AT_HWCAP) & HWCAP_CRC32; }
#endif
FEEDLINE_CRC inline State absorb(State state, uint64_t word) { return __crc32cd(state, word); }
FEEDLINE_CRC inline State absorb(State state, uint8_t byte) { return __crc32cb(state, byte); }
#endif

// Three streams in one page defeat the processor's own prefetching, which halves the speed of a copy from main memory.
constexpr size_t kLineBytes = 64, kAheadBytes = 4096;

// The instruction takes three cycles, and one can start in every cycle. So this runs three streams of `kLane` bytes at
// once and joins them, for as long as the input lasts.
template <size_t kLane, bool kCopy>
FEEDLINE_CRC inline State absorb_lanes(State state, Input<kCopy> input, size_t& at, size_t size) {
  for (; size - at >= 3 * kLane; at += 3 * kLane) {
    State second = 0, third = 0;
    for (size_t line = 0; line < kLane; line += kLineBytes) {
      if constexpr (kCopy && 3 * kLane > kAheadBytes / 2) {
        for (size_t i = 0; i < 3; ++i) input.prefetch(at + kAheadBytes + 3 * line + i * kLineBytes);
      }
#pragma GCC unroll 8
      for (size_t i = at + line; i < at + line + kLineBytes; i += 8) {
        state = absorb(state, input.template take<uint64_t>(i));
        second = absorb(second, input.template take<uint64_t>(i + kLane));
        third = absorb(third, input.template take<uint64_t>(i + 2 * kLane));
      }
    }
    state = skip<kLane>(skip<kLane>(state) ^ second) ^ third;
  }
  return state;
}

template <bool kCopy>
FEEDLINE_CRC uint32_t by_instruction(Input<kCopy> input, size_t size, uint32_t crc) {
  size_t at = 0;
  State state = absorb_lanes<1344>(~crc, input, at, size);  // Three of these nearly fill a page.
  state = absorb_lanes<128>(state, input, at, size);
  for (; size - at >= 8; at += 8) state = absorb(state, input.template take<uint64_t>(at));
  for (; at < size; ++at) state = absorb(state, input.template take<uint8_t>(at));
  return ~static_cast<uint32_t>(state);
}

// Runs four short inputs at once, whose size is a multiple of 8.
FEEDLINE_CRC void four_by_instruction(Input<false> input, size_t size, uint32_t* out) {
  State states[4] = {~0u, ~0u, ~0u, ~0u};
  for (size_t at = 0; at < size; at += 8) {
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; ++i) states[i] = absorb(states[i], input.take<uint64_t>(i * size + at));
  }
  for (size_t i = 0; i < 4; ++i) out[i] = ~static_cast<uint32_t>(states[i]);
}
#endif

}  // namespace

uint32_t portable_crc32c(const void* data, size_t size, uint32_t crc) {
  const Input<false> input{static_cast<const uint8_t*>(data), nullptr};
  uint32_t state = ~crc;
  size_t at = 0;
  for (; size - at >= 8; at += 8) {
    state = skip<8>(state ^ input.take<uint32_t>(at)) ^ skip<4>(input.take<uint32_t>(at + 4));
  }
  for (; at < size; ++at) state = skip<1>(state ^ input.take<uint8_t>(at));
  return ~state;
}

uint32_t crc32c(const void* data, size_t size, uint32_t crc) {
#if defined(FEEDLINE_CRC)
  if (has_instruction()) return by_instruction(Input<false>{static_cast<const uint8_t*>(data), nullptr}, size, crc);
#endif
  return portable_crc32c(data, size, crc);
}

void crc32c_of_chunks(const void* data, size_t size, size_t chunk_size, uint32_t* out) {
  const auto* from = static_cast<const uint8_t*>(data);
  size_t at = 0;
#if defined(FEEDLINE_CRC)
  if (has_instruction() && chunk_size % 8 == 0) {
    for (; size - at >= 4 * chunk_size; at += 4 * chunk_size, out += 4) {
      four_by_instruction({from + at, nullptr}, chunk_size, out);
    }
  }
#endif
  for (; at < size; at += chunk_size) *out++ = crc32c(from + at, size - at < chunk_size ? size - at : chunk_size);
}

uint32_t copy_with_crc32c(void* to, const void* from, size_t size, uint32_t crc) {
#if defined(FEEDLINE_CRC)
  if (has_instruction()) {
    return by_instruction(Input<true>{static_cast<const uint8_t*>(from), static_cast<uint8_t*>(to)}, size, crc);
  }
#endif
  return size ? portable_crc32c(std::memcpy(to, from, size), size, crc) : crc;
}

}  // namespace feedline
