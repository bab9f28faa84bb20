// How and why a CM connection has ended.
#pragma once

#include <cstdint>
#include <string_view>

namespace madtun {

enum class CmState : uint8_t;

// The names are public: add, never rename.
enum class EndCause : uint8_t {
  disconnected,
  rejected,
  resolved,  // A SIDR exchange has succeeded.
  timed_out,
  process_exited,
  vf_changed,
  vf_removed,
  adapter_removed,
  send_failed,
  replaced,  // The guest has reused its ID, or the entry was evicted.
};

enum class EndedBy : uint8_t { service, guest, peer };

struct ConnectionEnding {
  EndCause cause{};
  CmState last_state{};
  EndedBy ended_by{};
  uint16_t reject_code = 0;  // The reason in a REJ, or the status in a SIDR_REP.
};

constexpr std::string_view get_name(EndCause cause) {
  constexpr std::string_view kNames[] = {
      "disconnected", "rejected",   "resolved",        "timed_out",   "process_exited",
      "vf_changed",   "vf_removed", "adapter_removed", "send_failed", "replaced"};
  static_assert(std::size(kNames) == static_cast<size_t>(EndCause::replaced) + 1);
  return kNames[static_cast<size_t>(cause)];
}

constexpr std::string_view get_name(EndedBy side) {
  return side == EndedBy::service ? "service" : side == EndedBy::guest ? "guest" : "peer";
}

}  // namespace madtun
