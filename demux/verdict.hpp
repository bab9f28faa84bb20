// The result of routing a MAD. Every MAD gets exactly one verdict, and verdicts are the only source
// of counters and traces.
#pragma once

#include <optional>

#include "mad/cm.hpp"
#include "mad/packet.hpp"
#include "mad/port.hpp"
#include "policy/reason.hpp"

namespace madtun {

enum class Action : uint8_t {
  forward,
  merge,    // Merged with an outstanding request.
  answer,   // The service generated the response.
  consume,  // Addressed to the service.
  refuse,   // The sender received an error status.
  drop,
  queue,  // Only in an Event: the MAD waits for its VF's rate or window, and has no verdict yet.
  defer,  // The function that returns this must record the final verdict later.
};

struct [[nodiscard]] Verdict {
  Action action = Action::forward;
  Reason reason = Reason::none;
  Status status = Status::ok;

  bool is_failure() const { return reason != Reason::none; }
};

constexpr Verdict allow(Action action = Action::forward) { return {action}; }
constexpr Verdict refuse(Reason reason, Status status) { return {Action::refuse, reason, status}; }
constexpr Verdict drop(Reason reason) { return {Action::drop, reason}; }

// These two convert the result of a step that returns Reason::none on success.
constexpr Verdict drop_if(Reason failure, Action action = Action::forward) {
  return failure == Reason::none ? allow(action) : drop(failure);
}
constexpr Verdict refuse_busy_if(Reason failure, Action action = Action::forward) {
  return failure == Reason::none ? allow(action) : refuse(failure, Status::busy);
}

// Whether an admission verdict requires a call of ClassRules::send().
constexpr bool should_send(Verdict verdict) {
  return verdict.action == Action::forward || verdict.action == Action::answer;
}

enum class Direction : uint8_t { out, in };  // To the wire, and from the wire.

struct Vf;
enum class AttachmentId : uint64_t;

struct Event {
  struct Side {
    Tid tid;
    Pkey pkey;
  };

  Direction direction{};
  const Mad* mad = nullptr;
  Vf* vf = nullptr;  // Null for internal traffic, and for a MAD that matches no VF.
  Peer peer{};
  GidEntry local{};
  std::optional<Side> guest;  // Each side is empty if the MAD did not reach it.
  std::optional<Side> wire;
  std::optional<Duration> response_time;
  size_t hidden_record_count = 0;  // Records that the filter removed from an SA table.
  bool is_internal = false;
  bool is_queued = false;      // If the verdict is `forward`, the MAD has yet to be sent.
  bool is_unfiltered = false;  // An SA response from which the guest's is derived later.
  Verdict verdict;
  AttachmentId attachment{};  // The guest process that sent the MAD or its request, if any.
  AttachmentId recipient{};   // The guest process that an inbound MAD is for, if it is known.
  CommId guest_id, wire_id;   // Of the CM connection, if it is known.
  std::optional<Duration> queue_time;  // Set when a queued MAD is sent or dropped.
};

constexpr std::string_view get_name(Action action) {
  constexpr std::string_view kNames[] = {"forward", "merge", "answer", "consume",
                                         "refuse",  "drop",  "queue",  "defer"};
  static_assert(std::size(kNames) == static_cast<size_t>(Action::defer) + 1);
  return kNames[static_cast<size_t>(action)];
}

constexpr std::string_view get_name(Direction direction) {
  return direction == Direction::out ? "out" : "in";
}

}  // namespace madtun
