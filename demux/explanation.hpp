// The predicted verdict of a MAD from a guest, with the result of each admission check.
#pragma once

#include <string>
#include <vector>

#include "demux/verdict.hpp"

namespace madtun {

struct Explanation {
  struct Step {
    std::string_view check;
    bool passed;
    std::string detail;
  };

  std::vector<Step> steps;
  Verdict verdict;
  std::vector<std::string> later_decisions;  // Decisions that are made only after the MAD is sent.
};

}  // namespace madtun
