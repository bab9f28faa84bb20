// This host's SR-IOV virtual functions. Both calls can block, so neither is for the routing thread.
#pragma once

#include <map>
#include <string>

#include "sriov/plan.hpp"

namespace madtun {

// Caches the settings of each physical function at the first read, so use a new reader for each
// snapshot. It needs no privilege.
class FunctionReader {
 public:
  // Errors are returned in the result's `fault`, and are not thrown.
  FunctionState read(const std::string& address);

 private:
  std::map<std::string, FunctionState> settings_;  // By address, for the adapters already read.
};

// It needs root. Its exceptions name the function and the step.
void execute_step(const FunctionState& function, const FunctionStep& step);

}  // namespace madtun
