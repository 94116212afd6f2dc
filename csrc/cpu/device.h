// An instruction set and a team of threads.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernel_table.h"
#include "cpu/team.h"

namespace rollout {

// The instruction sets that this processor runs, best first.
std::vector<KernelTable> supported_kernels();

class Device {
 public:
  Device(const std::string& instruction_set, int threads);

  const KernelTable& kernels() const { return kernels_; }
  int threads() const { return team_.threads(); }
  Team& team() { return team_; }

 private:
  const KernelTable kernels_;
  Team team_;
};

}  // namespace rollout
