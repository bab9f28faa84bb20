// Notifies the guest of one tunnel of the reasons for which its MADs and requests are refused.
#pragma once

#include <bitset>

#include "policy/reason.hpp"
#include "tunnel/service_end.hpp"

namespace madtun {

class Notices {
 public:
  // Sends a notice and returns true, if the guest has enabled notices, `reason` may be disclosed to
  // it, and it has not been sent before.
  bool send_once(ServiceEnd& end, Reason reason, Tid tid);

 private:
  // The processes of a VM share one tunnel. sent_reasons_ applies only to the last process
  // notified.
  uint16_t last_process_number_ = 0;
  std::bitset<static_cast<size_t>(Reason::count)> sent_reasons_;
};

}  // namespace madtun
