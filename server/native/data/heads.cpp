#include "heads.h"

#include <cstring>

#include "packs.h"

namespace feedline {

bool read_head(const uint8_t* head, size_t size, const Slot* form, const Facts& facts, size_t row) {
  size_t words = 1;
  for (size_t i = 0; i < facts.fields; ++i) {
    const size_t field = form[i].field, axes = form[i].axes;
    if (field >= facts.fields || axes > facts.facts || kShape + axes > facts.facts) return false;
    words += 1 + axes;
  }
  if (words * sizeof(uint32_t) > size) return false;

  const auto next_word = [&] {
    uint32_t word;
    std::memcpy(&word, head += sizeof word, sizeof word);
    return word;
  };
  size_t in_head = words * sizeof(uint32_t), in_body = size + kRecordFrame;
  for (const Slot* slot = form; slot < form + facts.fields; ++slot) {
    size_t& offset = slot->in_body ? in_body : in_head;
    facts.at(slot->field, kOffset, row) = offset;
    offset += facts.at(slot->field, kSize, row) = next_word();
    facts.at(slot->field, kDtype, row) = slot->dtype;
    facts.at(slot->field, kAxes, row) = slot->axes;
    for (int64_t axis = 0; axis < slot->axes; ++axis) facts.at(slot->field, kShape + axis, row) = next_word();
  }
  return in_head == size;
}

}  // namespace feedline
