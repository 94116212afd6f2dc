#pragma once

#include <stdexcept>

namespace rollout {

// Checks run before threads start, and reach Python as ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace rollout
