#include "heads.h"

#include <cstring>
#include <stdexcept>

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

std::vector<size_t> read_heads(const Heads& heads, const Forms& forms, const Facts& facts) {
  const auto& [buffer, starts, sizes, packs] = heads;
  const auto require = [](bool holds) {
    if (!holds) throw std::invalid_argument("a head does not fit its form, or the arguments do not fit each other");
  };
  require(starts.size == facts.rows && sizes.size == facts.rows && packs.size == facts.rows);
  require(forms.slots.size == forms.count * facts.fields);
  std::vector<size_t> others;
  for (size_t row = 0; row < facts.rows; ++row) {
    uint32_t number = UINT32_MAX;
    if (packs[row] >= 0) {
      require(size_t(packs[row]) < forms.lists.size && sizes[row] >= 4 && buffer.has(starts[row], sizes[row]));
      std::memcpy(&number, buffer.data + starts[row], sizeof number);
    }
    if (number == UINT32_MAX) {
      others.push_back(row);
      continue;
    }
    const size_t entry = size_t(forms.lists[packs[row]]) + number;
    require(entry < forms.listed.size && size_t(forms.listed[entry]) < forms.count);
    const Slot* const form = forms.slots.data + forms.listed[entry] * facts.fields;
    require(read_head(buffer.data + starts[row], sizes[row], form, facts, row));
  }
  return others;
}

}  // namespace feedline
