// The reasons for which a MAD is dropped or refused.
#pragma once

#include <cstdint>
#include <string_view>

namespace madtun {

enum class Reason : uint8_t {
  none,
#define REASON(name, meaning, remedy) name,
#include "policy/reasons.def"
#undef REASON
  count
};

struct ReasonInfo {
  std::string_view name;
  std::string_view meaning;
  std::string_view remedy;  // Empty where no setting helps.
};

const ReasonInfo& get_reason_info(Reason reason);

}  // namespace madtun
