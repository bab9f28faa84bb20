// The states of one end of a connection, and the transitions between them.
//
//   active:  req_sent --REP--> rep_rcvd --confirm--> established --DREQ--> dreq_rcvd
//   passive: req_rcvd --accept--> rep_sent --RTU--> established --disconnect--> dreq_sent
//   both:    dreq_rcvd or dreq_sent --> timewait --> idle
//   SIDR:    sidr_req_sent --SIDR_REP--> idle;  sidr_req_rcvd --accept--> response_sent --> idle
//
// The state names are the specification's, except `response_sent`. The MRA states are omitted,
// because an MRA changes only a timer. A message without a transition is ignored, and a call
// without one fails.
#pragma once

#include <cstdint>

namespace madtun::rdmacm {

enum class State : uint8_t {
  idle,
  req_sent,
  req_rcvd,
  rep_sent,
  rep_rcvd,
  established,
  dreq_sent,
  dreq_rcvd,
  timewait,
  sidr_req_sent,
  sidr_req_rcvd,
  response_sent,  // A REJ or a SIDR_REP was sent, and is retained for retransmission.
};

enum class Input : uint8_t {
  // Messages.
  repeated_request,
  rej,
  rep,
  rtu,
  dreq,
  drep,
  sidr_rep,
  // Calls.
  accept,
  confirm,
  reject,
  disconnect,
  destroy,
  // The last retry has timed out, or the state's timer has expired.
  timeout,
};

// The message that a transition sends.
enum class Reply : uint8_t {
  none,
  caller_message,  // The argument of the call.
  last_message,    // Connection::last_sent.
  mra,
  rtu,
  dreq,
  drep,
  rej_timeout,
  rej_consumer,
  rej_stale,
  sidr_reject,
};

// The event that a transition reports to the connection's owner.
enum class CmEvent : uint8_t {
  none,
  rep_received,
  sidr_rep_received,
  established,
  rejected,
  unreachable,
  disconnected,
  dreq_timed_out,
  timewait_exit,
};

struct Transition {
  State from;
  Input input;
  State to;
  Reply reply = Reply::none;
  CmEvent event = CmEvent::none;
};

// Returns null if `state` has no transition for `input`.
const Transition* find_transition(State state, Input input);

// In these states, the last message is retransmitted until a response arrives.
constexpr bool is_awaiting_response(State state) {
  return state == State::req_sent || state == State::rep_sent || state == State::dreq_sent ||
         state == State::sidr_req_sent;
}

// In these states, the remote QP is known and cannot belong to another connection.
constexpr bool has_remote_qp(State state) {
  return state == State::req_rcvd || state == State::rep_sent || state == State::rep_rcvd ||
         state == State::established;
}

}  // namespace madtun::rdmacm
