#include "guest/rdmacm/cm/transitions.hpp"

#include <array>
#include <cstddef>

namespace madtun::rdmacm {
namespace {

constexpr Transition kTransitions[] = {
    {State::req_sent, Input::rep, State::rep_rcvd, Reply::none, CmEvent::rep_received},
    {State::req_sent, Input::rej, State::idle, Reply::none, CmEvent::rejected},
    {State::req_sent, Input::destroy, State::idle, Reply::rej_timeout},
    {State::req_sent, Input::timeout, State::idle, Reply::rej_timeout, CmEvent::unreachable},

    // The MRA is deferred until the REQ is retransmitted, so a prompt accept sends none.
    {State::req_rcvd, Input::repeated_request, State::req_rcvd, Reply::mra},
    {State::req_rcvd, Input::rej, State::timewait, Reply::none, CmEvent::rejected},
    {State::req_rcvd, Input::accept, State::rep_sent, Reply::caller_message},
    {State::req_rcvd, Input::reject, State::response_sent, Reply::caller_message},
    {State::req_rcvd, Input::destroy, State::response_sent, Reply::rej_consumer},

    {State::rep_sent, Input::rtu, State::established, Reply::none, CmEvent::established},
    {State::rep_sent, Input::rej, State::timewait, Reply::none, CmEvent::rejected},
    {State::rep_sent, Input::reject, State::timewait, Reply::caller_message},
    {State::rep_sent, Input::disconnect, State::dreq_sent, Reply::dreq},
    {State::rep_sent, Input::destroy, State::timewait, Reply::rej_consumer},
    {State::rep_sent, Input::timeout, State::timewait, Reply::rej_timeout, CmEvent::unreachable},

    {State::rep_rcvd, Input::rep, State::rep_rcvd, Reply::mra},
    {State::rep_rcvd, Input::rej, State::timewait, Reply::none, CmEvent::rejected},
    {State::rep_rcvd, Input::dreq, State::dreq_rcvd, Reply::none, CmEvent::disconnected},
    {State::rep_rcvd, Input::confirm, State::established, Reply::rtu},
    {State::rep_rcvd, Input::reject, State::response_sent, Reply::caller_message},
    {State::rep_rcvd, Input::destroy, State::response_sent, Reply::rej_consumer},

    {State::established, Input::rep, State::established, Reply::rtu},
    {State::established, Input::rej, State::timewait, Reply::none, CmEvent::rejected},
    {State::established, Input::dreq, State::dreq_rcvd, Reply::none, CmEvent::disconnected},
    {State::established, Input::disconnect, State::dreq_sent, Reply::dreq},
    {State::established, Input::destroy, State::dreq_sent, Reply::dreq},

    // A simultaneous DREQ or a REJ from the peer is equivalent to a DREP.
    {State::dreq_sent, Input::drep, State::timewait, Reply::none, CmEvent::disconnected},
    {State::dreq_sent, Input::dreq, State::timewait, Reply::drep, CmEvent::disconnected},
    {State::dreq_sent, Input::rej, State::timewait, Reply::none, CmEvent::disconnected},
    {State::dreq_sent, Input::timeout, State::timewait, Reply::none, CmEvent::dreq_timed_out},

    {State::dreq_rcvd, Input::disconnect, State::timewait, Reply::drep},
    {State::dreq_rcvd, Input::destroy, State::timewait, Reply::drep},

    {State::timewait, Input::repeated_request, State::timewait, Reply::rej_stale},
    {State::timewait, Input::rep, State::timewait, Reply::rej_stale},
    {State::timewait, Input::dreq, State::timewait, Reply::drep},
    {State::timewait, Input::timeout, State::idle, Reply::none, CmEvent::timewait_exit},

    {State::sidr_req_sent, Input::sidr_rep, State::idle, Reply::none, CmEvent::sidr_rep_received},
    {State::sidr_req_sent, Input::destroy, State::idle},
    {State::sidr_req_sent, Input::timeout, State::idle, Reply::none, CmEvent::unreachable},

    {State::sidr_req_rcvd, Input::accept, State::response_sent, Reply::caller_message},
    {State::sidr_req_rcvd, Input::reject, State::response_sent, Reply::caller_message},
    {State::sidr_req_rcvd, Input::destroy, State::response_sent, Reply::sidr_reject},

    {State::response_sent, Input::repeated_request, State::response_sent, Reply::last_message},
    {State::response_sent, Input::rep, State::response_sent, Reply::last_message},
    {State::response_sent, Input::dreq, State::response_sent, Reply::drep},
    {State::response_sent, Input::timeout, State::idle},
};

constexpr auto kTransitionTable = [] {
  constexpr size_t kStateCount = static_cast<size_t>(State::response_sent) + 1;
  constexpr size_t kInputCount = static_cast<size_t>(Input::timeout) + 1;
  std::array<std::array<const Transition*, kInputCount>, kStateCount> table{};
  for (const Transition& row : kTransitions) {
    table[static_cast<size_t>(row.from)][static_cast<size_t>(row.input)] = &row;
  }
  return table;
}();

}  // namespace

const Transition* find_transition(State state, Input input) {
  return kTransitionTable[static_cast<size_t>(state)][static_cast<size_t>(input)];
}

}  // namespace madtun::rdmacm
