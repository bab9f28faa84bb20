#include "policy/reason.hpp"

namespace madtun {

const ReasonInfo& get_reason_info(Reason reason) {
  static constexpr ReasonInfo kTexts[] = {
      {},
#define REASON(name, meaning, remedy) {#name, meaning, remedy},
#include "policy/reasons.def"
#undef REASON
  };
  return kTexts[static_cast<size_t>(reason)];
}

}  // namespace madtun
