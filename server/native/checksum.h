// Tells files apart at about the speed of reading them from memory. It is no defence against forgery.
#pragma once

#include "picture.h"

namespace feedline {

// Stored seek indexes hold these numbers, so a change here needs a new format version there.
uint64_t checksum(Bytes bytes, uint64_t seed);

}  // namespace feedline
